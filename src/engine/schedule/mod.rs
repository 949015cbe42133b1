//! Decides what each step computes. It knows no device and no clock.
//!
//! Every sequence in decode gets its row first, and prefill takes the rest of the step in chunks.
//! Both go in the order of `rank`, and `admission` decides who has pages.

mod admission;
mod rank;

pub use rank::Rank;

use super::cache::PagePool;
use super::draft::DraftBudget;
use super::sequence::{CommitResult, Sequence};
use super::stats::Meter;
use crate::device::{Capacity, Outcome, Step};
use crate::generation::Error;
use rank::FairClock;

/// While prompts wait, guesses get only one in this many of the spare rows.
const DRAFT_SHARE_BESIDE_PREFILL: usize = 8;
/// However many are decoding, a prompt that outranks them gets one in this many of a step's rows.
const PREFILL_SHARE: usize = 8;

pub struct Scheduler {
    capacity: Capacity,
    prefix_cache: bool,
    pool: PagePool,
    /// The queued and the running sequences, sorted by rank.
    sequences: Vec<Sequence>,
    fair_clock: FairClock,
    arrivals: u64,
    /// Steps are numbered from 0: these are the next to schedule, and the next to commit.
    scheduled_steps: u64,
    committed_steps: u64,
    /// Whether the last step left a decoding sequence without a page.
    short_of_pages: bool,
    /// The indices of the sequences that have rows in flight. Each step refills it.
    leaders: Vec<usize>,
    meter: Meter,
}

impl Scheduler {
    pub fn new(capacity: Capacity, prefix_cache: bool, meter: Meter) -> Self {
        let mut scheduler = Self {
            capacity,
            prefix_cache,
            pool: PagePool::new(capacity.pages, capacity.page_tokens),
            sequences: Vec::new(),
            fair_clock: FairClock::default(),
            arrivals: 0,
            scheduled_steps: 0,
            committed_steps: 0,
            short_of_pages: false,
            leaders: Vec::new(),
            meter,
        };
        scheduler.sweep();
        scheduler
    }

    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    pub fn steps_in_flight(&self) -> usize {
        (self.scheduled_steps - self.committed_steps) as usize
    }

    /// Each of one submission's sequences ranks behind the output of those before it, so that a
    /// wide request has no more claim on the device than its parts sent in turn.
    pub fn add(&mut self, submission: Vec<Sequence>) {
        let mut output_before = 0;
        for mut sequence in submission {
            self.arrivals += 1;
            if !self.prefix_cache {
                // With a salt of its own, it shares pages only among its beams.
                sequence.set_salt(&self.arrivals.to_le_bytes());
            }
            sequence.recall_continuation(&self.pool);
            let rows = output_before + sequence.rows_wanted() - sequence.look_up_prefix(&self.pool);
            output_before += sequence.most_output();
            sequence.rank =
                Rank { finish_time: self.fair_clock.finish_time(rows), arrival: self.arrivals };
            self.insert(sequence);
        }
    }

    pub fn drop_cancelled(&mut self) {
        self.sequences.iter_mut().for_each(Sequence::check_wanted);
        self.sweep();
    }

    /// Whether the next step can be chosen before the one in flight is read. It is all or none,
    /// because a sequence that sat out every other step would run at half speed.
    pub fn can_run_ahead(&self) -> bool {
        let budget = self.draft_budget();
        // Pages are only taken from a sequence while no step is in flight.
        !self.short_of_pages && !self.sequences.iter().any(|each| each.needs_outcome(&budget))
    }

    /// Fills `step`. Unless it has no rows, it is then in flight until committed or failed.
    pub fn schedule(&mut self, step: &mut Step) {
        step.clear();
        let has_room = self.schedule_decode(step);
        self.short_of_pages = !has_room;
        self.schedule_prefill(step, has_room);
        if step.rows() > 0 {
            self.scheduled_steps += 1;
            let mut stats = self.meter.lock();
            stats.steps += 1;
            stats.computed_tokens += step.rows() as u64;
        }
        self.measure_pool();
    }

    /// Takes the outcome of the oldest step in flight.
    pub fn commit(&mut self, outcome: &Outcome) {
        let number = self.committed_steps;
        self.committed_steps += 1;
        let mut result = CommitResult::default();
        for sequence in &mut self.sequences {
            sequence.commit(number, outcome, &mut self.pool, &mut result);
        }
        {
            let mut stats = self.meter.lock();
            stats.drafted_tokens += result.drafted as u64;
            stats.accepted_tokens += result.accepted as u64;
        }
        self.sweep();
        result.beams.into_iter().for_each(|beam| self.insert(beam));
    }

    /// Ends the requests of the step just scheduled, which never started.
    pub fn fail_newest_step(&mut self, error: &Error) {
        self.scheduled_steps -= 1;
        let number = self.scheduled_steps;
        self.fail(error, |sequence| sequence.is_in_step(number));
    }

    /// Ends the requests of the oldest step in flight, which has no outcome to commit. Only
    /// committed rows are cached, so nothing of the step remains.
    pub fn fail_oldest_step(&mut self, error: &Error) {
        let number = self.committed_steps;
        self.committed_steps += 1;
        self.fail(error, |sequence| sequence.is_in_step(number));
    }

    /// Ends every request and forgets the cache. It relies on none of the scheduler's state.
    pub fn start_over(&mut self, error: &Error) {
        let fresh = Self::new(self.capacity, self.prefix_cache, self.meter.clone());
        for mut sequence in std::mem::replace(self, fresh).sequences {
            sequence.end(Err(error.clone()));
        }
    }

    /// Gives each decoding sequence its row and its guesses. Returns false if pages ran out.
    fn schedule_decode(&mut self, step: &mut Step) -> bool {
        let mut budget = self.draft_budget();
        let (mut has_room, mut most_rows) = (true, self.capacity.max_rows);
        for index in 0..self.sequences.len() {
            let decoding = self.sequences[index].is_decoding();
            if !decoding && self.sequences[index].rows_wanted() > 0 {
                most_rows = self.capacity.max_rows - self.capacity.max_rows / PREFILL_SHARE;
            }
            if !decoding || step.rows() >= most_rows {
                continue;
            }
            if !self.grow(index) {
                has_room = false;
                if !self.preempt_for(index) {
                    continue;
                }
            }
            let sequence = &mut self.sequences[index];
            sequence.draft(&mut self.pool, &mut budget);
            sequence.schedule(1, self.capacity.page_tokens, self.scheduled_steps, step);
        }
        has_room
    }

    /// Fills the rest of the step with prompt rows. Unless `has_room`, it admits nobody new.
    fn schedule_prefill(&mut self, step: &mut Step, has_room: bool) {
        let number = self.scheduled_steps;
        let waiting = self.sequences.iter().filter(|each| !each.is_in_step(number)).count();
        let mut admission = self.begin_admission(has_room);
        for index in 0..self.sequences.len() {
            let rows_left = self.capacity.max_rows - step.rows();
            if rows_left == 0 {
                break;
            }
            if !self.sequences[index].wants_prefill(number)
                || !self.admit(index, &mut admission, &mut step.copies)
            {
                continue;
            }
            let sequence = &mut self.sequences[index];
            let rows = sequence.rows_wanted().min(rows_left);
            sequence.draft_opening(&mut self.pool, rows_left - rows);
            sequence.schedule(rows, self.capacity.page_tokens, number, step);
        }
        // Decode rows count too, or cached keystrokes could pass a waiting prompt almost for ever.
        self.fair_clock.advance(step.rows(), waiting);
    }

    fn draft_budget(&self) -> DraftBudget {
        let decoding = self.sequences.iter().filter(|sequence| sequence.is_decoding()).count();
        let mut spare_rows = self.capacity.max_rows.saturating_sub(decoding);
        if decoding < self.sequences.len() {
            spare_rows /= DRAFT_SHARE_BESIDE_PREFILL;
        }
        DraftBudget::new(decoding, spare_rows, self.capacity.cheap_rows)
    }

    fn insert(&mut self, sequence: Sequence) {
        let at = self.sequences.partition_point(|other| other.rank <= sequence.rank);
        self.sequences.insert(at, sequence);
    }

    fn fail(&mut self, error: &Error, affected: impl Fn(&Sequence) -> bool) {
        for sequence in self.sequences.iter_mut().filter(|sequence| affected(sequence)) {
            sequence.end(Err(error.clone()));
        }
        self.sweep();
    }

    /// Removes the sequences that are done.
    fn sweep(&mut self) {
        for mut sequence in self.sequences.extract_if(.., |sequence| sequence.done) {
            let keep_cached = self.prefix_cache || sequence.is_beam();
            sequence.give_up_pages(&mut self.pool, keep_cached);
        }
        self.measure_pool();
    }

    fn measure_pool(&self) {
        let mut stats = self.meter.lock();
        (stats.pages, stats.page_tokens) = (self.capacity.pages, self.capacity.page_tokens);
        (stats.pages_held, stats.pages_cached) = (self.pool.held_pages(), self.pool.cached_pages());
    }

    #[cfg(test)]
    pub fn check(&self) {
        self.pool.check(self.sequences.iter().map(|sequence| &sequence.table));
    }
}
