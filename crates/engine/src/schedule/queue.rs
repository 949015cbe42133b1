//! Keeps the sequences sorted by rank, and promotes those that would otherwise starve.

use std::ops::Range;

use wingbeat_core::Finish;

use super::Scheduler;
use crate::cache::common_length;
use crate::rank::{Rank, Tier, after_rows};
use crate::sequence::Sequence;

/// A tier's first sequence is promoted after making no progress for this many steps.
pub(super) const STARVATION_STEPS: usize = 512;
/// It then stays promoted until it has this many more tokens.
const PROMOTED_TOKENS: usize = 32;

impl Scheduler {
    /// Queues a new sequence. It ranks behind the prompts and outputs of its client's earlier
    /// sequences, so that a request with many sequences gets no more of the device than the same
    /// sequences sent one after another.
    pub fn add(&mut self, mut sequence: Sequence) {
        if !self.prefix_cache {
            if Tier::of(sequence.priority()).is_idle() {
                return sequence.end(Ok(Finish::Length));
            }
            // A unique salt means that it shares pages only with its own beams.
            sequence.set_salt(&self.arrivals.to_le_bytes());
        }
        sequence.recall_continuation(&self.pool);
        let mut reused = sequence.look_up_prefix(&self.pool).reusable;
        let (tier, client) = (Tier::of(sequence.priority()), sequence.scheduling.client);
        let mut start = self.clocks.entry(tier).or_default().now();
        let is_sibling = |other: &&Sequence| {
            other.scheduling.client == client && other.scheduling.rank.tier == tier
        };
        if let Some(last) = self.sequences.iter().rfind(is_sibling) {
            start = start.max(after_rows(last.scheduling.rank.finish_time, last.most_output()));
            reused = reused.max(common_length(last.prompt(), sequence.prompt()));
            sequence.scheduling.is_sibling = true;
        }
        let finish_time = after_rows(start, sequence.rows_wanted() - reused);
        self.rank(sequence, tier, finish_time);
    }

    pub(super) fn insert(&mut self, sequence: Sequence) {
        let at = self
            .sequences
            .partition_point(|other| other.scheduling.rank <= sequence.scheduling.rank);
        self.sequences.insert(at, sequence);
    }

    /// How many sequences somebody is waiting for. They come before those of idle work.
    pub(super) fn awaited_count(&self) -> usize {
        self.sequences.partition_point(|sequence| !sequence.scheduling.rank.tier.is_idle())
    }

    /// The index range of the tier that begins at `start`, or `None` at the end of the queue.
    pub(super) fn tier_from(&self, start: usize) -> Option<Range<usize>> {
        let tier = self.sequences.get(start)?.scheduling.rank.tier;
        Some(start..self.sequences.partition_point(|other| other.scheduling.rank.tier <= tier))
    }

    /// This is called after each step. Fair queueing serves a whole tier as long as its first
    /// sequence advances, so only that sequence is checked. It moves up one tier at a time, so it
    /// reaches the editor tier only if editor requests are what is starving it.
    pub(super) fn promote_starving(&mut self) {
        let mut better = self.tier_from(0);
        while let Some(tier) = better.as_ref().and_then(|better| self.tier_from(better.end)) {
            let first = &mut self.sequences[tier.start];
            if first.scheduling.rank.tier.is_idle() {
                return;
            }
            let (progress, length) = (first.progress(), first.length());
            let scheduling = &mut first.scheduling;
            scheduling.stalled_steps =
                if progress > scheduling.progress { 0 } else { scheduling.stalled_steps + 1 };
            scheduling.progress = progress;
            if scheduling.stalled_steps >= self.starvation_steps {
                scheduling.promoted_until.get_or_insert(length + PROMOTED_TOKENS);
                scheduling.is_sibling = false;
                return self
                    .move_to(tier.start, self.sequences[tier.start - 1].scheduling.rank.tier);
            }
            better = Some(tier);
        }
    }

    /// Moves sequences to the tier of their current priority, when their promotion has ended or
    /// their output has grown too long for an editor request.
    pub(super) fn demote(&mut self) {
        let is_over = |each: &Sequence| match each.scheduling.promoted_until {
            Some(end) => each.length() >= end,
            None => each.scheduling.rank.tier != Tier::of(each.priority()),
        };
        while let Some(index) = self.sequences.iter().position(is_over) {
            self.sequences[index].scheduling.promoted_until = None;
            self.move_to(index, Tier::of(self.sequences[index].priority()));
        }
    }

    fn move_to(&mut self, index: usize, tier: Tier) {
        let sequence = self.sequences.remove(index);
        let now = self.clocks.entry(tier).or_default().now();
        let finish_time = after_rows(now, sequence.rows_to_go());
        self.rank(sequence, tier, finish_time);
    }

    fn rank(&mut self, mut sequence: Sequence, tier: Tier, finish_time: u64) {
        self.arrivals += 1;
        sequence.scheduling.rank = Rank { tier, finish_time, arrival: self.arrivals };
        sequence.scheduling.stalled_steps = 0;
        sequence.table.is_protected = tier == Tier::EDITORS || tier.is_idle();
        self.insert(sequence);
    }

    /// Clients can choose any priority value, so only the tiers in use keep a clock.
    pub(super) fn forget_idle_clocks(&mut self) {
        let sequences = &self.sequences;
        self.clocks.retain(|tier, _| {
            sequences.binary_search_by_key(tier, |s| s.scheduling.rank.tier).is_ok()
        });
    }

    /// How many clients have a sequence in `tier` that passes `test`.
    pub(super) fn count_clients(
        &mut self,
        tier: Range<usize>,
        test: impl Fn(&Sequence) -> bool,
    ) -> usize {
        let passing = self.sequences[tier].iter().filter(|&sequence| test(sequence));
        self.clients.clear();
        self.clients.extend(passing.map(|sequence| sequence.scheduling.client));
        self.clients.len()
    }
}
