//! Decides what each step computes. It knows no device and no clock.
//!
//! Tier by tier, every sequence in decode gets its row first, and prefill takes the rest in chunks.
//! Both go in the order of `rank`, which `queue` keeps. `shares` decides how many rows a tier has,
//! and `admission` who has pages.

mod admission;
mod grammars;
mod queue;
mod rank;
mod shares;

use std::collections::BTreeMap;
use std::ops::Range;

use admission::Admission;
use fnv::FnvHashSet;
use rank::FairClock;
pub use rank::{SchedulingState, Tier};
use shares::Share;
use wingbeat_core::Error;
use wingbeat_device::{Capacity, Outcome, Step};

use crate::cache::PagePool;
use crate::draft::DraftBudget;
use crate::output::stats::Meter;
use crate::sequence::{CommitResult, Sequence};
use crate::worker::masks::MaskThreads;

/// While prompts wait, draft tokens get only one in this many of the spare rows.
const DRAFT_SHARE_BESIDE_PREFILL: usize = 8;
/// However many are decoding, a prompt that outranks them gets one in this many of a step's rows.
const PREFILL_SHARE: usize = 8;
/// The pages that editors have left in the cache are kept from others for this many steps.
const PROTECTION_STEPS: u64 = 4096;

pub struct Scheduler {
    capacity: Capacity,
    prefix_cache: bool,
    pool: PagePool,
    /// The queued and the running sequences, sorted by rank.
    sequences: Vec<Sequence>,
    /// These come after the sequences, whose work must be interrupted before it is waited for.
    pub mask_threads: MaskThreads,
    clocks: BTreeMap<Tier, FairClock>,
    arrivals: u64,
    /// Steps are numbered from 0: these are the next to schedule, and the next to commit.
    scheduled_steps: u64,
    committed_steps: u64,
    /// The latest step that was scheduled while an editor's request was there.
    last_editor_step: Option<u64>,
    /// The latest step that was kept short for a suggestion, and the count of `arrivals` then.
    last_keystroke: Option<(u64, u64)>,
    /// Whether the last step left a sequence without pages that it may take from others.
    short_of_pages: bool,
    /// The first sequence that claims pages. Those that it displaces sit the step out.
    claim: Option<SchedulingState>,
    admission: Admission,
    /// This is scratch space for counting clients.
    clients: FnvHashSet<u64>,
    /// How many steps a tier may be passed over.
    pub patience: usize,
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
            patience: queue::PATIENCE_STEPS,
            meter,
        };
        scheduler.sweep();
        scheduler
    }

    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    /// Whether sequences sat out the last step so that another could take their pages.
    pub fn has_claim(&self) -> bool {
        self.claim.is_some()
    }

    pub fn best_tier(&self) -> Option<Tier> {
        Some(self.sequences.first()?.scheduling.rank.tier)
    }

    /// Keeps the next steps as short as if an editor were waiting here.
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

    /// Whether the next step can be chosen before the one in flight is read. A sequence that
    /// sits out every other step runs at half speed, so only one with a grammar does, for others' sake.
    pub fn can_run_ahead(&self) -> bool {
        let mut tiers = std::iter::successors(self.tier_from(0), |tier| self.tier_from(tier.end));
        // Pages are only taken from a sequence while it is in no step.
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
        while let Some(tier) = self.tier_from(next).filter(|_| step.rows() < limit) {
            next = tier.end;
            self.schedule_tier(tier, limit, step);
        }
        if step.rows() > 0 {
            self.scheduled_steps += 1;
            self.promote_starving();
            let mut stats = self.meter.lock();
            stats.steps += 1;
            stats.editor_steps += u64::from(editors > 0);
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
        result.beams.into_iter().for_each(|beam| self.insert(beam));
        self.sweep();
        self.demote();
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

    /// Adds the rows of one tier to a step that may have `limit` rows.
    fn schedule_tier(&mut self, tier: Range<usize>, limit: usize, step: &mut Step) {
        let (taken, number) = (step.rows(), self.scheduled_steps);
        let mut share = self.share(tier.clone(), taken, limit);
        self.schedule_decode(tier.clone(), share.limit, step);
        let waiting = self.count_clients(tier.clone(), |each| !each.is_in_step(number));
        self.schedule_prefill(tier.clone(), &mut share, step);
        // Decode rows count too, or cached keystrokes could pass a waiting prompt almost for ever.
        let clock = self.clocks.entry(self.sequences[tier.start].scheduling.rank.tier).or_default();
        clock.advance(step.rows() - taken, waiting);
    }

    /// Gives each decoding sequence its row and its draft tokens. If pages run out, nobody is admitted.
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
            // A prompt has its pages, but takes window pages as it goes, so it may have to preempt too.
            let is_prompt = !decoding && sequence.has_pages() && sequence.rows_wanted() > 0;
            if !(is_prompt || decoding && step.rows() < most_rows) || self.sits_out(index) {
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
                || self.sits_out(index)
                || !self.admit(index, share, step)
            {
                continue;
            }
            let sequence = &mut self.sequences[index];
            let most = share.rows_for(sequence, step.rows());
            let (start, wanted) = (sequence.scheduled(), sequence.rows_wanted().min(most));
            let rows = self.pool.reach(&mut sequence.table, start + wanted) - start;
            if rows == 0 {
                continue;
            }
            share.spend(sequence, rows);
            sequence.draft_opening(&mut self.pool, if rows < wanted { 0 } else { most - rows });
            sequence.schedule(rows, &mut self.pool, number, step);
        }
    }

    fn sits_out(&self, index: usize) -> bool {
        let sequence = &self.sequences[index];
        sequence.awaits_masks()
            || self.claim.is_some_and(|claim| claim.displaces(&sequence.scheduling))
    }

    /// The budget for the draft tokens of a tier that may have `rows` rows.
    fn draft_budget(&self, tier: Range<usize>, rows: usize) -> DraftBudget {
        let decoding = self.sequences[tier.clone()].iter().filter(|s| s.is_decoding()).count();
        let mut spare_rows = rows.saturating_sub(decoding);
        if decoding < tier.len() {
            spare_rows /= DRAFT_SHARE_BESIDE_PREFILL;
        }
        DraftBudget::new(decoding, tier.len() == 1, spare_rows, self.capacity.cheap_rows)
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
