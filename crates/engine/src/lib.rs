//! The inference engine: continuous batching, the prefix cache, speculative decoding and sampling
//! state. It turns requests into steps for a device, and one thread owns all of its state.

mod cache;
mod draft;
mod output;
mod rank;
mod sample;
mod schedule;
mod sequence;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
pub use output::metrics;
use output::reply::Reply;
use output::stats::Meter;
pub use output::stats::{Finished, Histogram, Stats};
pub use rank::IDLE_LEVEL;
use rank::Tier;
use sequence::Sequence;
use wingbeat_core::{Bounds, Error, Sink, ValidRequest};
use wingbeat_device::{DeviceShare, Runner};
use wingbeat_system::os;
use worker::Worker;
use worker::health::Health;

/// How often `Engine::drop` checks whether the engine's thread has ended.
const EXIT_POLL: Duration = Duration::from_millis(2);

#[derive(Clone, Debug)]
pub struct Settings {
    pub prefix_cache: bool,
    pub speculation: bool,
    /// The most requests that may be waiting or running. For a new editor request, only other
    /// editor requests count towards this limit.
    pub max_requests: usize,
    /// The KV cache is emptied and its memory released after this long with no request.
    pub idle_timeout: Option<Duration>,
    /// This must be the share that the runner was opened with.
    pub device_share: DeviceShare,
}

/// Dropping the engine ends every request with an error, stops its thread and frees the model.
pub struct Engine {
    bounds: Bounds,
    settings: Settings,
    meter: Meter,
    health: Arc<Health>,
    /// This is `None` only while the engine is being dropped.
    worker: Option<(Sender<Vec<Sequence>>, JoinHandle<()>)>,
}

impl Engine {
    pub fn start(runner: Box<dyn Runner>, model: Bounds, settings: Settings) -> Self {
        let capacity = runner.capacity();
        let context_length = model.context_length.min(capacity.pages * capacity.page_tokens);
        if context_length < model.context_length {
            log::warn!(
                "the KV cache limits a request to {context_length} of the model's {} tokens; \
                 raise kv-cache-size for more",
                model.context_length
            );
        }
        let (meter, health) = (Meter::default(), Arc::default());
        let mut worker =
            Worker::new(runner, settings.prefix_cache, Arc::clone(&health), meter.clone());
        worker.device_share = settings.device_share.clone();
        worker.idle_timeout = settings.idle_timeout;
        let (outbox, inbox) = crossbeam_channel::unbounded();
        let thread = thread::Builder::new()
            .name("wingbeat-engine".into())
            .spawn(move || {
                os::prefer_performance_cores();
                worker.run(&inbox)
            })
            .expect("the system can start a thread");
        let bounds = Bounds { context_length, ..model };
        Self { bounds, settings, meter, health, worker: Some((outbox, thread)) }
    }

    /// The model's bounds, with the context cut to what the KV cache can hold.
    pub fn bounds(&self) -> Bounds {
        self.bounds
    }

    /// Queues all of the requests or none. Each queued request gets exactly one final event. They
    /// must have been validated against [`Self::bounds`].
    pub fn submit(&self, requests: Vec<(ValidRequest, Box<dyn Sink>)>) -> Result<(), Error> {
        self.submit_by(requests, None)
    }

    /// As [`Self::submit`], but a request that has not started by `deadline` ends with an error.
    pub fn submit_by(
        &self,
        requests: Vec<(ValidRequest, Box<dyn Sink>)>,
        deadline: Option<Instant>,
    ) -> Result<(), Error> {
        let outbox = self.outbox()?;
        let tiers = Vec::from_iter(requests.iter().map(|(request, _)| Tier::of(request.priority)));
        self.reserve(&tiers)?;
        let device_priority = tiers.iter().map(|tier| tier.device_priority()).min();
        let sequences = requests.into_iter().map(|(request, sink)| {
            let mut reply = Reply::new(sink, self.meter.clone(), Tier::of(request.priority));
            reply.deadline = deadline;
            Sequence::new(request, reply, self.bounds.vocab_size, self.settings.speculation)
        });
        // If the thread has just exited, the sequences are dropped, which ends their requests.
        outbox.send(sequences.collect()).ok();
        device_priority
            .into_iter()
            .for_each(|device_priority| self.settings.device_share.raise_priority(device_priority));
        Ok(())
    }

    /// Returns an error if the engine cannot serve requests.
    pub fn health(&self) -> Result<(), Error> {
        self.outbox()?;
        if self.has_hung() {
            let problem =
                "the engine has requests and has stopped making steps; restart the server";
            return Err(Error::Unavailable(problem.into()));
        }
        Ok(())
    }

    /// This is cheap, and any thread may call it.
    pub fn stats(&self) -> Stats {
        self.meter.lock().clone()
    }

    fn has_hung(&self) -> bool {
        let stats = self.meter.lock();
        stats.queued + stats.running + stats.idle_work > 0 && self.health.is_overdue()
    }

    fn outbox(&self) -> Result<&Sender<Vec<Sequence>>, Error> {
        match (self.health.fault.get(), &self.worker) {
            (Some(fault), _) => Err(fault.clone()),
            (None, Some((outbox, thread))) if !thread.is_finished() => Ok(outbox),
            (None, _) => Err(Error::Unavailable("the engine has stopped".into())),
        }
    }

    fn reserve(&self, tiers: &[Tier]) -> Result<(), Error> {
        let (count, limit) = (tiers.len(), self.settings.max_requests);
        let from_editors = tiers.iter().filter(|&&tier| tier == Tier::EDITORS).count();
        let idle_work = tiers.iter().filter(|tier| tier.is_idle()).count();
        if count > limit {
            let problem =
                format!("{count} sequences at once exceed max-requests, which is {limit}");
            return Err(Error::invalid("prompt", problem));
        }
        let mut stats = self.meter.lock();
        let present = stats.queued + stats.running + stats.idle_work;
        // No request is refused because of those in a lower class.
        let counted = match count {
            _ if from_editors == count => stats.from_editors,
            _ if idle_work == 0 => present - stats.idle_work,
            _ => present,
        };
        if counted + count > limit {
            return Err(Error::QueueFull { limit });
        }
        if present == 0 {
            self.health.allow_time_for(0, &self.settings.device_share);
        }
        stats.queued += count - idle_work;
        stats.from_editors += from_editors;
        stats.idle_work += idle_work;
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let Some((outbox, thread)) = self.worker.take() else { return };
        drop(outbox);
        // A sink may hold the last reference to the engine, and a thread cannot join itself.
        if thread.thread().id() == thread::current().id() {
            return;
        }
        // A hung thread is abandoned, since joining it would keep the process from exiting.
        while !thread.is_finished() {
            if self.has_hung() {
                return log::error!("the engine's thread has hung");
            }
            thread::sleep(EXIT_POLL);
        }
        if thread.join().is_err() {
            log::error!("the engine's thread panicked");
        }
    }
}
