//! Sends a request's events to its client, and counts them.

use std::time::Instant;

use wingbeat_core::{Error, Event, Finish, Sink};

use super::stats::{Meter, Stats};
use crate::rank::Tier;

/// A reply counts towards `max_requests` from submission until its final event. It sends exactly
/// one final event, at the latest when it is dropped.
pub struct Reply {
    /// This is `None` once the request has ended.
    sink: Option<Box<dyn Sink>>,
    meter: Meter,
    tier: Tier,
    running: bool,
    submitted: Instant,
    started: bool,
    /// The request is refused if it has not started by then.
    pub deadline: Option<Instant>,
    last_token: Option<Instant>,
    cached_tokens: usize,
}

pub fn stopping() -> Error {
    Error::Unavailable("the engine is stopping".into())
}

impl Reply {
    /// The caller has already counted the request as queued, or as idle work.
    pub fn new(sink: Box<dyn Sink>, meter: Meter, tier: Tier) -> Self {
        Self {
            sink: Some(sink),
            meter,
            tier,
            running: false,
            submitted: Instant::now(),
            started: false,
            deadline: None,
            last_token: None,
            cached_tokens: 0,
        }
    }

    /// False once the request has ended or been cancelled.
    pub fn is_wanted(&self) -> bool {
        self.sink.as_ref().is_some_and(|sink| !sink.is_cancelled())
    }

    pub fn has_timed_out(&self) -> bool {
        !self.started && self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    pub fn set_running(&mut self, running: bool) {
        if self.sink.is_none() || self.running == running {
            return;
        }
        let mut stats = self.meter.lock();
        *self.gauge(&mut stats) -= 1;
        self.running = running;
        *self.gauge(&mut stats) += 1;
        if !std::mem::replace(&mut self.started, true) && !self.tier.is_idle() {
            stats.queue_time[usize::from(self.tier == Tier::EDITORS)]
                .observe(self.submitted.elapsed(), 1);
        }
    }

    pub fn prompt_done(&mut self, tokens: usize, cached: usize) {
        self.cached_tokens = cached;
        if self.tier.is_idle() {
            return;
        }
        let mut stats = self.meter.lock();
        stats.prompt_tokens += tokens as u64;
        stats.cached_tokens += cached as u64;
    }

    pub fn send(&mut self, mut event: Event) {
        if self.sink.is_none() {
            return;
        }
        // Count before sending, so that a client that has its answer also sees it in the metrics,
        // and finds its queue slot free.
        self.count(&event);
        event.cached_tokens = self.cached_tokens;
        let mut ended = self.sink.take_if(|_| event.end.is_some());
        if let Some(sink) = ended.as_mut().or(self.sink.as_mut()) {
            sink.send(event);
        }
    }

    pub fn end(&mut self, end: Result<Finish, Error>) {
        self.send(Event { end: Some(end), ..Event::default() });
    }

    fn count(&mut self, event: &Event) {
        let mut stats = self.meter.lock();
        let beam_tokens: usize = event.beams.iter().map(|beam| beam.tokens.len()).sum();
        stats.generated_tokens += (event.tokens.len() + beam_tokens) as u64;
        if !event.tokens.is_empty() {
            let (now, class) = (Instant::now(), usize::from(self.tier == Tier::EDITORS));
            match self.last_token.replace(now) {
                Some(last) => {
                    stats.inter_token_latency[class].observe(now - last, event.tokens.len())
                }
                None => stats.time_to_first_token[class].observe(now - self.submitted, 1),
            }
        }
        if let Some(end) = &event.end {
            if !self.tier.is_idle() {
                stats.finished.count(end);
            }
            stats.from_editors -= usize::from(self.tier == Tier::EDITORS);
            *self.gauge(&mut stats) -= 1;
        }
    }

    /// The count that includes this request now.
    fn gauge<'a>(&self, stats: &'a mut Stats) -> &'a mut usize {
        match self.running {
            _ if self.tier.is_idle() => &mut stats.idle_work,
            true => &mut stats.running,
            false => &mut stats.queued,
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if self.sink.is_some() {
            self.end(Err(stopping()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Nowhere;

    impl Sink for Nowhere {
        fn send(&mut self, _: Event) {}

        fn is_cancelled(&self) -> bool {
            false
        }
    }

    #[test]
    fn a_deadline_applies_only_until_the_request_first_runs() {
        let meter = Meter::default();
        meter.lock().queued = 1;
        let mut reply = Reply::new(Box::new(Nowhere), meter, Tier::of(Default::default()));
        assert!(!reply.has_timed_out());
        reply.deadline = Some(Instant::now());
        assert!(reply.has_timed_out());
        reply.set_running(true);
        // A preempted request is queued again, but its client may already have tokens.
        reply.set_running(false);
        assert!(!reply.has_timed_out());
    }
}
