//! Decides who gets pages: it admits waiting prompts, and preempts for those that rank higher.

use wingbeat_device::Step;

use super::Scheduler;
use super::shares::Share;
use crate::sequence::Sequence;

/// After this many sequences have chosen to wait for another, a step looks at no more newcomers.
const MAX_FOLLOWERS: usize = 64;
/// A sequence that has started keeps its own copy of its tokens, and indexes them. Sequences that
/// share pages could so fill the host's memory. No more start once they have this many tokens for
/// each one in the pool, or `LEAST_STARTED_TOKENS` if that is more.
const STARTED_TOKENS_PER_POOL_TOKEN: usize = 4;
const LEAST_STARTED_TOKENS: usize = 1 << 22;
/// A client's first sequence starts even so, if it has at most this many tokens.
const ALWAYS_STARTED_TOKENS: usize = 1 << 14;

/// What admission has found so far in one step.
#[derive(Default)]
pub(super) struct Admission {
    /// Whether a sequence without pages may still get some. Once one finds none, no sequence
    /// behind it may take any, so that a large one is not kept out for ever.
    pub open: bool,
    /// How many sequences have pages.
    running: usize,
    /// How many sequences are waiting for another to compute their tokens.
    followers: usize,
    /// The tokens of the sequences that have ever had pages.
    started_tokens: usize,
    /// The indices of the sequences that have rows in flight.
    pub leaders: Vec<usize>,
}

impl Scheduler {
    pub(super) fn begin_admission(&mut self) {
        let mut leaders = std::mem::take(&mut self.admission.leaders);
        leaders.clear();
        leaders.extend((0..self.sequences.len()).filter(|&at| self.sequences[at].is_in_flight()));
        let started = self.sequences.iter().filter(|sequence| sequence.has_started());
        self.admission = Admission {
            open: true,
            running: self.sequences.iter().filter(|sequence| sequence.has_pages()).count(),
            followers: 0,
            started_tokens: started.map(Sequence::length).sum(),
            leaders,
        };
    }

    /// Makes the sequence at `index` ready for prefill rows, or returns false if it must wait.
    pub(super) fn admit(&mut self, index: usize, share: &Share, step: &mut Step) -> bool {
        let had_pages = self.sequences[index].has_pages();
        if !had_pages && !self.may_take_pages(&self.sequences[index]) {
            return false;
        }
        let sequence = &mut self.sequences[index];
        if sequence.is_in_flight() {
            return share.rows_for(sequence, step.rows()) > 0;
        }
        let found = sequence.look_up_prefix(&self.pool);
        let [computed, reused] =
            [found.computed, found.reusable].map(|count| count.max(sequence.scheduled()));
        if self.has_leader(index, computed) {
            self.admission.followers += 1;
            self.admission.open &= self.admission.followers < MAX_FOLLOWERS;
            return false;
        }
        let sequence = &self.sequences[index];
        if share.rows_for(sequence, step.rows()) == 0 {
            return false;
        }
        if !had_pages || reused > sequence.scheduled() {
            let newly_started = if sequence.has_started() { 0 } else { sequence.length() };
            if !self.find_pages(index, reused, step) {
                self.admission.open = false;
                return false;
            }
            self.admission.started_tokens += newly_started;
        }
        self.admission.leaders.push(index);
        true
    }

    fn may_take_pages(&self, sequence: &Sequence) -> bool {
        let pool_tokens = self.capacity.pages * self.capacity.page_tokens;
        let most = LEAST_STARTED_TOKENS.max(STARTED_TOKENS_PER_POOL_TOKEN * pool_tokens);
        let is_small =
            !sequence.scheduling.is_sibling && sequence.length() <= ALWAYS_STARTED_TOKENS;
        self.admission.open
            && (is_small
                || self.admission.started_tokens < most
                || sequence.has_started()
                || sequence.table.is_protected)
    }

    /// Whether another sequence is computing the tokens that this one needs from `position` on.
    /// One of a later tier does not count, since it would set the pace.
    fn has_leader(&self, index: usize, position: usize) -> bool {
        let sequence = &self.sequences[index];
        self.admission.leaders.iter().map(|&leader| &self.sequences[leader]).any(|leader| {
            leader.scheduling.rank.tier <= sequence.scheduling.rank.tier
                && sequence.follows(leader, position)
        })
    }

    /// Gives the sequence at `index` pages for all of its tokens, from those that it displaces if
    /// need be. The first `reused` tokens are cached.
    fn find_pages(&mut self, index: usize, reused: usize, step: &mut Step) -> bool {
        let (scheduling, had_pages) =
            (self.sequences[index].scheduling, self.sequences[index].has_pages());
        self.admission.running -= usize::from(had_pages);
        let is_victim =
            |other: &Sequence| other.has_pages() && scheduling.displaces(&other.scheduling);
        // A page is left for each running sequence, or admitting would soon mean preempting.
        let spare = match had_pages {
            true => 0,
            false => {
                let victims = self.sequences[index..].iter().filter(|other| is_victim(other));
                self.admission.running - victims.count()
            }
        };
        let mut candidates = index..self.sequences.len();
        while !self.sequences[index].take_pages(&mut self.pool, reused, spare, step) {
            match candidates.rfind(|&other| is_victim(&self.sequences[other])) {
                Some(victim) if self.sequences[victim].is_in_flight() => {
                    self.sequences[index].scheduling.claims_pages = true;
                    self.short_of_pages = true;
                    self.claim.get_or_insert(scheduling);
                    return false;
                }
                Some(victim) => self.preempt(victim),
                None if self.admission.running == 0 && self.pool.end_protection() => {}
                None => return false,
            }
        }
        self.admission.running += 1;
        true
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
        for victim in (index + 1..self.sequences.len()).rev() {
            if self.sequences[victim].has_pages() {
                self.preempt(victim);
                if self.grow(index) {
                    return true;
                }
            }
        }
        if self.admission.running == 1 && self.pool.end_protection() && self.grow(index) {
            return true;
        }
        self.preempt(index);
        false
    }

    fn preempt(&mut self, victim: usize) {
        let sequence = &mut self.sequences[victim];
        sequence.give_up_pages(&mut self.pool, self.prefix_cache || sequence.is_beam());
        self.admission.running -= 1;
        self.meter.lock().preemptions += 1;
    }
}
