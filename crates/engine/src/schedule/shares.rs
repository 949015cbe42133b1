//! Divides a step's rows among the tiers, and keeps steps short for editor requests.
//!
//! A step's time is about `cheap_rows` (for reading the weights) plus its number of rows. So adding
//! `cheap_rows` rows of other work at most doubles an editor's step, and splits the time equally.

use std::ops::Range;

use super::Scheduler;
use crate::rank::Tier;
use crate::sequence::Sequence;

/// An editor prompt with at most this many rows left counts as a keystroke, and is not throttled.
const KEYSTROKE_ROWS: usize = 32;
/// A tier leaves up to `1 / LATER_TIERS_SHARE` of its rows to lower-priority tiers.
const LATER_TIERS_SHARE: usize = 8;
/// Another keystroke is expected for this many steps after an editor request.
const TYPING_STEPS: u64 = 64;
/// That keystroke will have to wait for the running step, so other work gets only
/// `1 / TYPING_SHARE` of the maximum rows meanwhile.
const TYPING_SHARE: usize = 4;
/// A step of idle work may have this many times `cheap_rows`. A request that arrives must wait for it.
const IDLE_STEP_FACTOR: usize = 2;

/// The rows that one tier may add to a step.
pub(super) struct Share {
    /// The step may grow to this many rows.
    pub limit: usize,
    /// How many more rows the prompts longer than `KEYSTROKE_ROWS` may have in total.
    long_prompt_rows: usize,
}

impl Share {
    /// How many rows `sequence` may have in a step that has `taken` already.
    pub fn rows_for(&self, sequence: &Sequence, taken: usize) -> usize {
        let left = self.limit - taken;
        if is_long(sequence) { left.min(self.long_prompt_rows) } else { left }
    }

    pub fn spend(&mut self, sequence: &Sequence, rows: usize) {
        self.long_prompt_rows -= if is_long(sequence) { rows } else { 0 };
    }
}

impl Scheduler {
    /// The step's row limit for non-editor tiers, after editor requests have used `taken` rows.
    pub(super) fn background_limit(&self, taken: usize) -> usize {
        let (max_rows, cheap_rows) = (self.capacity.max_rows, self.capacity.cheap_rows);
        let rows = match self.steps_since_editor() {
            0 => cheap_rows,
            1..=TYPING_STEPS => self.typing_rows(),
            _ => max_rows,
        };
        max_rows.min(taken + rows)
    }

    /// The most rows in a step that only computes ahead.
    pub(super) fn idle_rows(&self) -> usize {
        self.capacity.max_rows.min(IDLE_STEP_FACTOR * self.capacity.cheap_rows)
    }

    /// The share of `tier`, when the step has `taken` rows and may have `limit`.
    pub(super) fn share(&mut self, tier: Range<usize>, taken: usize, limit: usize) -> Share {
        let cheap_rows = self.capacity.cheap_rows;
        let most_left = cheap_rows.min((limit - taken) / LATER_TIERS_SHARE);
        let later = self.sequences[..self.awaited_count()].iter().skip(tier.end).take(most_left);
        let left = later.map(Sequence::rows_to_go).sum::<usize>().min(most_left);

        let is_editors_tier = self.sequences[tier.start].scheduling.rank.tier == Tier::EDITORS;
        let long_prompt_rows = if is_editors_tier { self.long_prompt_rows(tier) } else { limit };
        Share { limit: limit - left, long_prompt_rows }
    }

    /// The total rows that long prompts in the editor tier may have.
    fn long_prompt_rows(&mut self, tier: Range<usize>) -> usize {
        let editors = &self.sequences[tier.clone()];
        if editors.iter().any(|each| each.priority().is_editor && !is_long(each)) {
            self.last_keystroke = Some((self.scheduled_steps, self.arrivals));
            return self.capacity.cheap_rows * self.count_clients(tier, is_long).max(1);
        }
        // Throttle only if some sequence was already here at the last keystroke. A prompt that
        // arrived later may come from the same user.
        let is_someone_typing = self.last_keystroke.is_some_and(|(step, arrivals)| {
            self.scheduled_steps <= step + TYPING_STEPS
                && editors.iter().any(|each| each.scheduling.rank.arrival <= arrivals)
        });
        if is_someone_typing { self.typing_rows() } else { self.capacity.max_rows }
    }

    fn typing_rows(&self) -> usize {
        self.capacity.cheap_rows.max(self.capacity.max_rows / TYPING_SHARE)
    }

    pub(super) fn steps_since_editor(&self) -> u64 {
        self.last_editor_step.map_or(u64::MAX, |step| self.scheduled_steps.saturating_sub(step))
    }
}

fn is_long(sequence: &Sequence) -> bool {
    sequence.rows_to_go() > KEYSTROKE_ROWS
}
