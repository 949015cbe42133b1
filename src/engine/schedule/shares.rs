//! Divides a step's rows among the tiers, and keeps steps short for editors.
//!
//! A step takes about as long as `cheap_rows` rows, for reading the weights, plus its own rows. So
//! `cheap_rows` rows of someone else's at most double it, and give both an equal share of the time.

use std::ops::Range;

use super::Scheduler;
use super::rank::Tier;
use crate::engine::sequence::Sequence;

/// An editor's prompt with at most this many rows to go is a keystroke's, and is not held back.
const KEYSTROKE_ROWS: usize = 32;
/// A tier leaves up to one in this many of its rows to the tiers behind it.
const LATER_TIERS_SHARE: usize = 8;
/// Another keystroke is expected for this many steps after an editor's request.
const TYPING_STEPS: u64 = 64;
/// It will have to wait for the step under way, which therefore has one in this many of its rows.
const TYPING_SHARE: usize = 4;

/// What one tier may add to a step.
pub(super) struct Share {
    /// The step may grow to this many rows.
    pub limit: usize,
    /// The prompts that are longer than a keystroke's may together have this many more rows.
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
    /// The most rows that the step may have, if editors' requests have taken `taken`.
    pub(super) fn background_limit(&self, taken: usize) -> usize {
        let (max_rows, cheap_rows) = (self.capacity.max_rows, self.capacity.cheap_rows);
        let rows = match self.steps_since_editor() {
            0 => cheap_rows,
            1..=TYPING_STEPS => cheap_rows.max(max_rows / TYPING_SHARE),
            _ => max_rows,
        };
        max_rows.min(taken + rows)
    }

    /// The share of `tier`, when the step has `taken` rows and may have `limit`.
    pub(super) fn share(&mut self, tier: Range<usize>, taken: usize, limit: usize) -> Share {
        let cheap_rows = self.capacity.cheap_rows;
        let most_left = cheap_rows.min((limit - taken) / LATER_TIERS_SHARE);
        let later = self.sequences[tier.end..].iter().take(most_left);
        let left = later.map(Sequence::rows_to_go).sum::<usize>().min(most_left);

        let is_answering = |each: &Sequence| each.standing().is_editor && !is_long(each);
        let long_prompt_rows = match self.sequences[tier.start].place.rank.tier == Tier::EDITORS
            && self.sequences[tier.clone()].iter().any(is_answering)
        {
            true => cheap_rows * self.count_clients(tier, is_long).max(1),
            false => limit,
        };
        Share { limit: limit - left, long_prompt_rows }
    }

    pub(super) fn steps_since_editor(&self) -> u64 {
        self.last_editor_step.map_or(u64::MAX, |step| self.scheduled_steps.saturating_sub(step))
    }
}

fn is_long(sequence: &Sequence) -> bool {
    sequence.rows_to_go() > KEYSTROKE_ROWS
}
