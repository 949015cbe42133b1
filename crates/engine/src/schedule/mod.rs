//! The scheduler decides what each step computes. It depends on neither the device nor wall time.
//!
//! Priority tiers are served in order. Within a tier, every decoding sequence gets its row first,
//! and chunked prefill fills the rest. `rank` defines the order of sequences and `queue` maintains
//! it. `shares` decides how many rows each tier gets, and `admission` which sequences get pages.

mod admission;
mod grammars;
mod queue;
mod shares;

use std::collections::BTreeMap;
use std::ops::Range;

use admission::Admission;
use fnv::FnvHashSet;
use shares::Share;
use wingbeat_core::Error;
use wingbeat_device::{Capacity, Outcome, Step};

use crate::cache::PagePool;
use crate::draft::DraftBudget;
use crate::output::stats::Meter;
use crate::rank::{FairClock, SchedulingState, Tier};
use crate::sequence::{CommitResult, Sequence};
use crate::worker::masks::MaskThreads;

/// While prompts are waiting, draft tokens get only `1 / DRAFT_SHARE_BESIDE_PREFILL` of the spare
/// rows.
const DRAFT_SHARE_BESIDE_PREFILL: usize = 8;
/// A prompt gets at least `1 / PREFILL_SHARE` of a step's rows, however many lower-ranked sequences
/// are decoding.
const PREFILL_SHARE: usize = 8;
/// Protected cache entries lose their protection this many steps after the last editor request.
const PROTECTION_STEPS: u64 = 4096;

pub struct Scheduler {
    capacity: Capacity,
    prefix_cache: bool,
    pool: PagePool,
    /// The queued and the running sequences, sorted by rank.
    sequences: Vec<Sequence>,
    /// This must be declared after `sequences`. Dropping the sequences interrupts their mask
    /// computations, and dropping the threads then waits for them.
    pub mask_threads: MaskThreads,
    clocks: BTreeMap<Tier, FairClock>,
    arrivals: u64,
    /// Steps are numbered from 0. These are the next step to schedule and the next to commit.
    scheduled_steps: u64,
    committed_steps: u64,
    /// The latest step that was scheduled while an editor request was present.
    last_editor_step: Option<u64>,
    /// The latest step that was kept short for a keystroke, and the value of `arrivals` at that
    /// time.
    last_keystroke: Option<(u64, u64)>,
    /// Whether the last step left a sequence short of pages that it may get by preempting others.
    short_of_pages: bool,
    /// The first sequence that is waiting to preempt others. The sequences that it may preempt are
    /// not scheduled in this step.
    claim: Option<SchedulingState>,
    admission: Admission,
    /// This is scratch space for counting clients.
    clients: FnvHashSet<u64>,
    /// How many steps a tier may go without progress before its first sequence is promoted.
    pub starvation_steps: usize,
    meter: Meter,
}

impl Scheduler {
    pub fn new(capacity: Capacity, prefix_cache: bool, meter: Meter) -> Self {
        let mut scheduler = Self {
            capacity,
            prefix_cache,
            pool: PagePool::new(capacity, prefix_cache),
            sequences: Vec::new(),
            mask_threads: MaskThreads::default(),
            clocks: BTreeMap::new(),
            arrivals: 0,
            scheduled_steps: 0,
            committed_steps: 0,
            last_editor_step: None,
            last_keystroke: None,
            short_of_pages: false,
            claim: None,
            admission: Admission::default(),
            clients: FnvHashSet::default(),
            starvation_steps: queue::STARVATION_STEPS,
            meter,
        };
        scheduler.sweep();
        scheduler
    }

    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    /// Whether sequences were left out of the last step so that another could preempt them.
    pub fn has_claim(&self) -> bool {
        self.claim.is_some()
    }

    pub fn best_tier(&self) -> Option<Tier> {
        Some(self.sequences.first()?.scheduling.rank.tier)
    }

    /// Keeps the next steps as short as if this model had just served an editor request.
    pub fn expect_keystrokes(&mut self) {
        self.last_editor_step = Some(self.scheduled_steps);
    }

    pub fn steps_in_flight(&self) -> usize {
        (self.scheduled_steps - self.committed_steps) as usize
    }

    pub fn drop_cancelled(&mut self) {
        self.sequences.iter_mut().for_each(Sequence::check_wanted);
        self.sweep();
    }

    /// Whether the next step can be scheduled before the result of the one in flight is read.
    ///
    /// A sequence that needs its last token on the host would miss every other step and run at half
    /// speed, so it normally prevents this. A sequence with a grammar does not: it skips steps
    /// instead, so that the other sequences keep their overlap.
    pub fn can_run_ahead(&self) -> bool {
        let mut tiers = std::iter::successors(self.tier_from(0), |tier| self.tier_from(tier.end));
        // A sequence can only be preempted while it has no step in flight.
        !self.short_of_pages
            && !self.sequences.iter().all(Sequence::has_grammar)
            && !tiers.any(|tier| {
                let budget = self.draft_budget(tier.clone(), self.capacity.max_rows);
                self.sequences[tier].iter().any(|each| each.needs_outcome(&budget))
            })
    }

    /// Fills `step`. Unless it has no rows, it is then in flight until committed or failed.
    pub fn schedule(&mut self, step: &mut Step) {
        step.clear();
        (self.short_of_pages, self.claim) = (false, None);
        self.pool.begin_step();
        self.begin_admission();
        let editors = self.sequences.partition_point(|s| s.scheduling.rank.tier == Tier::EDITORS);
        if editors > 0 {
            self.last_editor_step = Some(self.scheduled_steps);
            self.schedule_tier(0..editors, self.capacity.max_rows, step);
        } else if self.steps_since_editor() > PROTECTION_STEPS {
            self.pool.end_protection();
        }
        let (limit, mut next) = (self.background_limit(step.rows()), editors);
        let awaited = self.awaited_count();
        while let Some(tier) =
            self.tier_from(next).filter(|_| next < awaited && step.rows() < limit)
        {
            next = tier.end;
            self.schedule_tier(tier, limit, step);
        }
        if let (0, Some(idle)) = (awaited, self.tier_from(0)) {
            self.schedule_tier(idle, self.idle_rows(), step);
        }
        if step.rows() > 0 {
            self.scheduled_steps += 1;
            self.promote_starving();
            let mut stats = self.meter.lock();
            stats.steps += 1;
            stats.editor_steps += u64::from(editors > 0);
            stats.computed_tokens += step.rows() as u64;
            stats.precomputed_tokens += if awaited == 0 { step.rows() as u64 } else { 0 };
        }
        self.measure_pool();
    }

    /// Applies the outcome of the oldest step in flight.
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
        result.beams.into_iter().for_each(|beam| self.insert(beam));
        self.sweep();
        self.demote();
    }

    /// Fails the requests in the step that was just scheduled, because it could not be launched.
    pub fn fail_newest_step(&mut self, error: &Error) {
        self.scheduled_steps -= 1;
        let number = self.scheduled_steps;
        self.fail(error, |sequence| sequence.is_in_step(number));
    }

    /// Fails the requests in the oldest step in flight, because it produced no outcome. Only
    /// committed rows are cached, so the step leaves nothing in the prefix cache.
    pub fn fail_oldest_step(&mut self, error: &Error) {
        let number = self.committed_steps;
        self.committed_steps += 1;
        self.fail(error, |sequence| sequence.is_in_step(number));
    }

    /// Fails every request and empties the cache. This works even if a panic has left the
    /// scheduler's state inconsistent.
    pub fn reset(&mut self, error: &Error) {
        let fresh = Self::new(self.capacity, self.prefix_cache, self.meter.clone());
        for mut sequence in std::mem::replace(self, fresh).sequences {
            sequence.end(Err(error.clone()));
        }
    }

    /// Adds the rows of one tier to a step that may have `limit` rows.
    fn schedule_tier(&mut self, tier: Range<usize>, limit: usize, step: &mut Step) {
        let (taken, number) = (step.rows(), self.scheduled_steps);
        let mut share = self.share(tier.clone(), taken, limit);
        self.schedule_decode(tier.clone(), share.limit, step);
        let waiting = self.count_clients(tier.clone(), |each| !each.is_in_step(number));
        self.schedule_prefill(tier.clone(), &mut share, step);
        // Decode rows advance the clock too. Otherwise a stream of fully cached keystrokes could
        // overtake a waiting prompt almost indefinitely.
        let clock = self.clocks.entry(self.sequences[tier.start].scheduling.rank.tier).or_default();
        clock.advance(step.rows() - taken, waiting);
    }

    /// Gives each decoding sequence its row and its draft tokens. If pages run out, no new sequence
    /// is admitted in this step.
    fn schedule_decode(&mut self, tier: Range<usize>, limit: usize, step: &mut Step) {
        let rows = limit - step.rows();
        let mut budget = self.draft_budget(tier.clone(), rows);
        let mut most_rows = limit;
        for index in tier {
            let sequence = &mut self.sequences[index];
            if std::mem::take(&mut sequence.scheduling.claims_pages) {
                self.claim.get_or_insert(sequence.scheduling);
            }
            let decoding = sequence.is_decoding();
            if !decoding && sequence.rows_wanted() > 0 {
                most_rows = limit - rows.div_ceil(PREFILL_SHARE).min(rows - 1);
            }
            // A prompt gets all its KV pages on admission, but allocates window pages as it
            // advances, so it may need to preempt too.
            let is_prompt = !decoding && sequence.has_pages() && sequence.rows_wanted() > 0;
            if !(is_prompt || decoding && step.rows() < most_rows) || self.is_held_back(index) {
                continue;
            }
            if !self.grow(index) {
                (self.short_of_pages, self.admission.open) = (true, false);
                if !self.preempt_for(index) {
                    continue;
                }
            }
            if decoding {
                let sequence = &mut self.sequences[index];
                sequence.draft(&mut self.pool, &mut budget);
                sequence.schedule(1, &mut self.pool, self.scheduled_steps, step);
                self.admission.leaders.push(index);
            }
        }
    }

    /// Fills the rest of a tier's share with prompt rows.
    fn schedule_prefill(&mut self, tier: Range<usize>, share: &mut Share, step: &mut Step) {
        let number = self.scheduled_steps;
        for index in tier {
            if step.rows() == share.limit {
                break;
            }
            if !self.sequences[index].wants_prefill(number)
                || self.is_held_back(index)
                || !self.admit(index, share, step)
            {
                continue;
            }
            let sequence = &mut self.sequences[index];
            let most = share.rows_for(sequence, step.rows());
            let (start, wanted) = (sequence.scheduled(), sequence.rows_wanted().min(most));
            let rows = self.pool.allocate_windows(&mut sequence.table, start + wanted) - start;
            if rows == 0 {
                continue;
            }
            share.spend(sequence, rows);
            sequence.draft_opening(&mut self.pool, if rows < wanted { 0 } else { most - rows });
            sequence.schedule(rows, &mut self.pool, number, step);
        }
    }

    fn is_held_back(&self, index: usize) -> bool {
        let sequence = &self.sequences[index];
        sequence.awaits_masks()
            || self.claim.is_some_and(|claim| claim.may_preempt(&sequence.scheduling))
    }

    /// The budget for the draft tokens of a tier that may have `rows` rows.
    fn draft_budget(&self, tier: Range<usize>, rows: usize) -> DraftBudget {
        let decoding = self.sequences[tier.clone()].iter().filter(|s| s.is_decoding()).count();
        let mut spare_rows = rows.saturating_sub(decoding);
        if decoding < tier.len() {
            spare_rows /= DRAFT_SHARE_BESIDE_PREFILL;
        }
        let mut budget =
            DraftBudget::new(decoding, tier.len() == 1, spare_rows, self.capacity.cheap_rows);
        // Lower tiers do not count, so that an editor's request keeps its drafts beside a batch.
        let ahead = self.sequences[..tier.start].iter().filter(|s| s.is_decoding()).count();
        budget.is_crowded = ahead + decoding > self.capacity.draft_sequences;
        budget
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
            sequence.release_pages(&mut self.pool, keep_cached);
        }
        self.forget_idle_clocks();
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
