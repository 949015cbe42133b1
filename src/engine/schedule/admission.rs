//! Decides who gets pages: it admits waiting prompts, and preempts when a sequence cannot grow.

use super::Scheduler;
use crate::device::PageCopy;

/// After this many sequences have chosen to wait for another, a step looks at no more newcomers.
const MAX_FOLLOWERS: usize = 64;

/// What admission has found so far in one step.
pub(super) struct Admission {
    /// Whether a sequence without pages may still get some. Once one finds none, no sequence
    /// behind it may take any, so that a large one is not kept out for ever.
    open: bool,
    /// How many sequences have pages.
    running: usize,
    /// How many sequences are waiting for another to compute their tokens.
    followers: usize,
}

impl Scheduler {
    /// Starts a step's admissions. Unless `open`, only sequences that have pages get rows.
    pub(super) fn begin_admission(&mut self, open: bool) -> Admission {
        let in_flight = self.sequences.iter().enumerate().filter(|(_, each)| each.is_in_flight());
        self.leaders.clear();
        self.leaders.extend(in_flight.map(|(index, _)| index));
        let running = self.sequences.iter().filter(|sequence| sequence.has_pages()).count();
        Admission { open, running, followers: 0 }
    }

    /// Makes the sequence at `index` ready for prefill rows, or returns false if it must wait.
    pub(super) fn admit(
        &mut self,
        index: usize,
        admission: &mut Admission,
        copies: &mut Vec<PageCopy>,
    ) -> bool {
        let sequence = &mut self.sequences[index];
        let had_pages = sequence.has_pages();
        if !had_pages && !admission.open {
            return false;
        }
        if sequence.is_in_flight() {
            return true;
        }
        let reused = sequence.look_up_prefix(&self.pool).max(sequence.scheduled());
        if self.has_leader(index, reused) {
            admission.followers += 1;
            admission.open &= admission.followers < MAX_FOLLOWERS;
            return false;
        }
        let sequence = &mut self.sequences[index];
        let needs_new_pages = !had_pages || reused > sequence.scheduled();
        // A page is left for each running sequence, or admitting would soon mean preempting.
        let spare = if had_pages { 0 } else { admission.running };
        if needs_new_pages && !sequence.take_pages(&mut self.pool, reused, spare, copies) {
            admission.open = false;
            return false;
        }
        admission.running += usize::from(!had_pages);
        self.leaders.push(index);
        true
    }

    /// Whether another sequence is computing the tokens that this one needs from `position` on.
    fn has_leader(&self, index: usize, position: usize) -> bool {
        let sequence = &self.sequences[index];
        self.leaders.iter().any(|&leader| sequence.follows(&self.sequences[leader], position))
    }

    /// Gives the sequence at `index` room for its next token, if a page is available.
    pub(super) fn grow(&mut self, index: usize) -> bool {
        let sequence = &mut self.sequences[index];
        let length = sequence.scheduled() + 1;
        self.pool.grow(&mut sequence.table, length)
    }

    /// Takes pages from the sequences ranked last until the one at `index` has room, or is itself
    /// the last. Beside a step in flight it does nothing, because that step may yet free pages.
    pub(super) fn preempt_for(&mut self, index: usize) -> bool {
        if self.steps_in_flight() > 0 {
            return false;
        }
        for victim in (index..self.sequences.len()).rev() {
            if self.sequences[victim].has_pages() {
                self.sequences[victim].give_up_pages(&mut self.pool, self.prefix_cache);
                self.meter.lock().preemptions += 1;
                if victim != index && self.grow(index) {
                    return true;
                }
            }
        }
        false
    }
}
