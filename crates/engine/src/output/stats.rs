//! The engine's statistics, for the log and for whoever exports metrics.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use wingbeat_core::{Error, Finish};
use wingbeat_system::sync::lock;

/// The state of the engine at one moment, and its totals since it started.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stats {
    pub running: usize,
    /// The requests that have not started, or were preempted.
    pub queued: usize,
    /// How many of the running and queued requests are in the editor tier.
    pub from_editors: usize,
    /// The requests that only compute a prompt ahead. Nobody waits for them, so they count neither
    /// as running nor as queued, which autoscalers read as load, and not in `finished`.
    pub idle_work: usize,
    pub page_tokens: usize,
    pub pages: usize,
    /// The pages that running requests hold.
    pub pages_held: usize,
    /// The pages that no request holds, which are kept for reuse. The remaining pages are free.
    pub pages_cached: usize,

    pub steps: u64,
    /// The steps that were scheduled while the editor tier had a sequence.
    pub editor_steps: u64,
    /// All rows given to the device: prefill, decode and draft tokens.
    pub computed_tokens: u64,
    /// The part of those that was computed ahead while the device was idle. The prompts of such
    /// requests do not count in `prompt_tokens`.
    pub precomputed_tokens: u64,
    /// The tokens of the prompts whose prefill has finished. They count as prefix cache queries.
    pub prompt_tokens: u64,
    /// The part of `prompt_tokens` that came from the prefix cache. They count as hits.
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    pub preemptions: u64,
    pub finished: Finished,

    // In each of these pairs, the second histogram counts editors' requests and the first all others.
    /// The time from a request's submission to its first step.
    pub queue_time: [Histogram; 2],
    pub time_to_first_token: [Histogram; 2],
    /// When one step yields several tokens, the time since the previous token is divided among
    /// them.
    pub inter_token_latency: [Histogram; 2],
}

/// How many requests have ended for each reason.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Finished([u64; 5]);

impl Finished {
    pub const REASONS: [&str; 5] = ["end_token", "stop_word", "length", "cancelled", "error"];

    pub fn by_reason(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Self::REASONS.into_iter().zip(self.0)
    }

    pub(crate) fn count(&mut self, end: &Result<Finish, Error>) {
        self.0[match end {
            Ok(Finish::EndToken) => 0,
            Ok(Finish::StopWord) => 1,
            Ok(Finish::Length) => 2,
            Ok(Finish::Cancelled) => 3,
            Err(_) => 4,
        }] += 1;
    }
}

/// A histogram of durations, in seconds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    /// Each bucket's own count and sum (not cumulative). The last bucket has no upper bound.
    buckets: [(u64, f64); Histogram::BOUNDS.len() + 1],
}

impl Histogram {
    /// Each bucket's inclusive upper bound.
    pub const BOUNDS: [f64; 17] = [
        0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
        30.0, 120.0,
    ];

    /// Each bucket's upper bound (the last is infinite) and its own count, not a running total.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        let bounds = Self::BOUNDS.into_iter().chain([f64::INFINITY]);
        bounds.zip(self.buckets.map(|(count, _)| count))
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().map(|(count, _)| count).sum()
    }

    pub fn sum(&self) -> f64 {
        self.buckets.iter().map(|(_, sum)| sum).sum()
    }

    /// The observations added since `earlier`, as (value, count) pairs. Replaying them into another
    /// histogram with the same bounds gives it the same counts and sum.
    pub fn since(&self, earlier: &Self) -> impl Iterator<Item = (f64, u64)> + use<> {
        let pairs = self.buckets.into_iter().zip(earlier.buckets);
        pairs.filter(|(now, then)| now.0 > then.0).map(|(now, then)| {
            let count = now.0 - then.0;
            ((now.1 - then.1) / count as f64, count)
        })
    }

    /// Records `count` observations of `total / count` each.
    pub(crate) fn observe(&mut self, total: Duration, count: usize) {
        let each = total.as_secs_f64() / count as f64;
        let bucket = &mut self.buckets[Self::BOUNDS.partition_point(|&bound| bound < each)];
        bucket.0 += count as u64;
        bucket.1 += total.as_secs_f64();
    }
}

/// A shared handle to the statistics. The lock is held only to update or copy them.
#[derive(Clone, Default)]
pub(crate) struct Meter(Arc<Mutex<Stats>>);

impl Meter {
    pub fn lock(&self) -> MutexGuard<'_, Stats> {
        lock(&self.0)
    }
}

impl Stats {
    /// The periodic log line. Its rates and percentages cover the time since `earlier`.
    pub(crate) fn summary(&self, earlier: &Self, elapsed: Duration) -> String {
        let added = |total: fn(&Self) -> u64| (total(self) - total(earlier)) as f64;
        let share = |part: f64, whole: f64| match whole > 0.0 {
            true => format!("{:.0}%", 100.0 * part / whole),
            false => "n/a".to_owned(),
        };
        format!(
            "{} running, {} queued; {} tokens held, {} of the cache; cache hits {}; \
             drafts accepted {}; {} preempted; {:.0} tokens/s computed, {:.0} generated",
            self.running,
            self.queued,
            self.pages_held * self.page_tokens,
            share(self.pages_held as f64, self.pages as f64),
            share(added(|s| s.cached_tokens), added(|s| s.prompt_tokens)),
            share(added(|s| s.accepted_tokens), added(|s| s.drafted_tokens)),
            added(|s| s.preemptions),
            added(|s| s.computed_tokens) / elapsed.as_secs_f64(),
            added(|s| s.generated_tokens) / elapsed.as_secs_f64(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replaying_the_differences_rebuilds_a_histogram() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut source, mut copy) = (Histogram::default(), Histogram::default());
        for _ in 0..20 {
            let earlier = source.clone();
            for _ in 0..30 {
                let seconds = 10f64.powf(random.f64() * 7.0 - 4.0);
                source.observe(Duration::from_secs_f64(seconds), random.usize(1..4));
            }
            for (value, count) in source.since(&earlier) {
                (0..count).for_each(|_| copy.observe(Duration::from_secs_f64(value), 1));
            }
        }
        assert!(source.buckets().all(|(_, count)| count > 0));
        assert!(source.buckets().eq(copy.buckets()));
        assert!((source.sum() - copy.sum()).abs() < 1e-5);
    }

    #[test]
    fn the_log_line_gives_rates_since_the_last_one() {
        let earlier = Stats { prompt_tokens: 50, generated_tokens: 7, ..Stats::default() };
        let now = Stats {
            running: 2,
            queued: 1,
            page_tokens: 16,
            pages: 40,
            pages_held: 10,
            computed_tokens: 400,
            prompt_tokens: 450,
            cached_tokens: 300,
            generated_tokens: 107,
            ..Stats::default()
        };
        assert_eq!(
            now.summary(&earlier, Duration::from_secs(2)),
            "2 running, 1 queued; 160 tokens held, 25% of the cache; cache hits 75%; \
             drafts accepted n/a; 0 preempted; 200 tokens/s computed, 50 generated"
        );
    }
}
