//! Admission control: allocates pages to waiting prompts, and preempts running sequences to make
//! room for higher-ranked ones.

use wingbeat_device::Step;

use super::Scheduler;
use super::shares::Share;
use crate::sequence::Sequence;

/// A step admits no more sequences once this many are waiting for another to compute their prefix.
const MAX_FOLLOWERS: usize = 64;
/// A sequence that has started keeps its own copy of its tokens and an n-gram index of them, so
/// many sequences that share pages could exhaust host memory. No more sequences start once the
/// started ones total this many times the pool's tokens, or `LEAST_STARTED_TOKENS` if that is more.
const STARTED_TOKENS_PER_POOL_TOKEN: usize = 4;
const LEAST_STARTED_TOKENS: usize = 1 << 22;
/// A client's first sequence is exempt from that limit if it has at most this many tokens.
const ALWAYS_STARTED_TOKENS: usize = 1 << 14;

/// The state of admission while one step is being scheduled.
#[derive(Default)]
pub(super) struct Admission {
    /// Whether a sequence without pages may still be admitted. Once one sequence fails to get
    /// pages, none behind it is admitted, so that a large one does not starve.
    pub open: bool,
    /// How many sequences have pages.
    running: usize,
    /// How many sequences are waiting for another sequence to compute a shared prefix.
    followers: usize,
    /// The total length of the sequences that have ever had pages.
    started_tokens: usize,
    /// The indices of the sequences that have rows in flight. Others may wait for their prefixes.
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

    /// Whether another sequence is already computing the tokens that this one needs from `position`
    /// on. A sequence in a lower-priority tier is ignored, since waiting for it would slow this one
    /// down to that tier's rate.
    fn has_leader(&self, index: usize, position: usize) -> bool {
        let sequence = &self.sequences[index];
        self.admission.leaders.iter().map(|&leader| &self.sequences[leader]).any(|leader| {
            leader.scheduling.rank.tier <= sequence.scheduling.rank.tier
                && sequence.follows(leader, position)
        })
    }

    /// Allocates pages for all tokens of the sequence at `index`, preempting others if necessary.
    /// Its first `reused` tokens are cached.
    fn find_pages(&mut self, index: usize, reused: usize, step: &mut Step) -> bool {
        let (scheduling, had_pages) =
            (self.sequences[index].scheduling, self.sequences[index].has_pages());
        self.admission.running -= usize::from(had_pages);
        let is_victim =
            |other: &Sequence| other.has_pages() && scheduling.may_preempt(&other.scheduling);
        // Keep one page spare for each running sequence, or this admission would soon cause a
        // preemption.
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

    /// Preempts the lowest-ranked sequences until the one at `index` has room for its next token.
    /// If none is left, it preempts that sequence itself and returns false. It does nothing while a
    /// step is in flight, because that step may still free pages.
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
        sequence.release_pages(&mut self.pool, self.prefix_cache || sequence.is_beam());
        self.admission.running -= 1;
        self.meter.lock().preemptions += 1;
    }
}
