//! The pool of recurrent-layer states. Each running sequence has one, and the rest hold snapshots
//! for the prefix cache.
//!
//! A prompt can only resume from a position that a snapshot covers, so a sequence saves two kinds.
//! Checkpoints are saved at regular positions. End snapshots are saved after the prompt and after
//! the output, where the next request is most likely to differ.
//!
//! A snapshot is attached to the last full page of its settled tokens, and is evicted with that
//! page. [`States`] explains settled tokens and the journal.

use std::ops::Range;

use fnv::{FnvHashMap, FnvHashSet};
use wingbeat_device::{Recurrence, Save, States, Step};

use super::lru::Lru;
use super::{Prefix, common_length};

/// The snapshot after a prompt can resume from up to this many tokens before the prompt's end,
/// which allows for a word being typed or deleted.
const LOOKBACK: usize = 12;
/// Each request saves two end snapshots. They use at most `1 / END_SNAPSHOT_SHARE` of the slots.
const END_SNAPSHOT_SHARE: usize = 4;
/// A non-editor request starts only while more than `1 / SPARE_TO_START` of the slots are not held
/// by running sequences. `SPARE_TO_SAVE` is the same limit for saving a checkpoint, for non-editor
/// and editor requests. So a batch job always leaves slots for a keystroke's snapshots.
const SPARE_TO_START: usize = 4;
const SPARE_TO_SAVE: [usize; 2] = [3, 8];
/// A checkpoint that a prompt has resumed from is probably near a cursor. It is raised to at least
/// this level, which is that of every eighth checkpoint.
const SOURCE_LEVEL: u32 = 3;
const TOP_LEVEL: u32 = 16;

pub struct StatePool {
    shape: States,
    page_tokens: usize,
    /// This is false without the prefix cache, since nothing would read those snapshots.
    saves_snapshots: bool,
    free: Vec<u32>,
    snapshots: Vec<Option<Snapshot>>,
    /// The snapshots attached to each page. Those with no full page are under `None`.
    by_page: FnvHashMap<Option<u32>, Vec<u32>>,
    /// The eviction order of the snapshots, and which of them are protected.
    lru: Lru,
    /// A logical clock for `Snapshot::used_at`.
    clock: u64,
    /// The snapshots that the step being scheduled reads. They must not be evicted and overwritten.
    pinned: FnvHashSet<u32>,
}

struct Snapshot {
    page: Option<u32>,
    salt: Vec<u8>,
    /// The snapshot's tokens after `page`, up to the end of its journal.
    tail: Vec<u32>,
    settled: usize,
    is_checkpoint: bool,
    /// Eviction divides the snapshot's age by `2^level`, so higher levels are kept longer.
    level: u32,
    used_at: u64,
}

/// The state slot of a running sequence, and the snapshots that it is saving.
pub struct RunningState {
    state: u32,
    /// The slot that the sequence resumes from. This is `None` after its first step.
    source: Option<u32>,
    /// How many tokens will be settled once the steps in flight are done.
    settled: usize,
    next_checkpoint: usize,
    /// How many tokens came from the prefix cache.
    reused: usize,
    /// The snapshots that the steps in flight are writing.
    pending: Vec<Save>,
}

/// A sequence's rows in one step.
pub struct Rows {
    /// The position after the last row, not counting draft tokens.
    pub end: usize,
    pub draft_tokens: usize,
    /// The length of the prompt during prefill, and `None` afterwards.
    pub prompt: Option<usize>,
}

impl StatePool {
    pub fn new(shape: States, page_tokens: usize, saves_snapshots: bool) -> Self {
        Self {
            shape,
            page_tokens,
            saves_snapshots,
            free: (0..shape.count as u32).rev().collect(),
            snapshots: (0..shape.count).map(|_| None).collect(),
            by_page: FnvHashMap::default(),
            lru: Lru::new(shape.count, shape.count),
            clock: 0,
            pinned: FnvHashSet::default(),
        }
    }

    pub fn longest_draft(&self) -> usize {
        self.shape.journal
    }

    pub fn begin_step(&mut self) {
        self.pinned.clear();
    }

    /// The snapshot that covers the most tokens of `prefix`, and that number of tokens. `pages` are
    /// the prefix's pages.
    pub fn furthest(
        &self,
        pages: impl Iterator<Item = u32>,
        prefix: Prefix,
    ) -> Option<(u32, usize)> {
        self.matching_snapshots(pages, prefix)
            .filter(|&(_, reach)| reach > 0)
            .max_by_key(|&(state, reach)| (reach, self.get(state).settled))
    }

    /// Allocates a state for a sequence that resumes after `prefix`. A snapshot must cover the
    /// whole prefix.
    pub fn start(
        &mut self,
        pages: &[u32],
        prefix: Prefix,
        is_protected: bool,
    ) -> Option<RunningState> {
        if !is_protected && self.unheld() <= self.shape.count / SPARE_TO_START {
            return None;
        }
        let (source, reused) = (self.furthest(pages.iter().copied(), prefix), prefix.tokens.len());
        assert_eq!(
            source.map_or(0, |(_, reach)| reach),
            reused,
            "no state reaches the prefix's end"
        );
        let source = source.map(|(state, _)| state);
        let (settled, is_shared) = (
            source.map_or(0, |state| self.get(state).settled),
            source.is_some_and(|state| self.pinned.contains(&state)),
        );
        self.clock += 1;
        for (state, _) in Vec::from_iter(self.matching_snapshots(pages.iter().copied(), prefix)) {
            let snapshot = self.snapshots[state as usize].as_mut().expect("it was just found");
            if snapshot.is_checkpoint && Some(state) == source {
                snapshot.level = snapshot.level.max(SOURCE_LEVEL);
            }
            if snapshot.is_checkpoint || Some(state) == source {
                snapshot.used_at = self.clock;
                self.lru.remove(state);
                self.lru.set_protected(state, is_protected || self.lru.is_protected(state));
                self.lru.push(state);
            }
        }
        self.pinned.extend(source);
        // If no other slot is available, the sequence takes over the snapshot that it resumes from.
        let state = self.take(is_protected).or_else(|| {
            source.filter(|_| !is_shared).inspect(|&state| self.remove_snapshot(state))
        })?;
        let next_checkpoint = (reused + 1).next_multiple_of(self.shape.spacing);
        Some(RunningState {
            state,
            source: Some(source.unwrap_or(state)),
            settled,
            next_checkpoint,
            reused,
            pending: Vec::new(),
        })
    }

    /// Adds the recurrence of a sequence's segment to the step, with the snapshots that it saves.
    pub fn schedule(
        &mut self,
        own: &mut RunningState,
        rows: Rows,
        is_protected: bool,
        step: &mut Step,
    ) {
        let (first, spacing) = (step.saves.len(), self.shape.spacing);
        let lookback = |prompt: usize| {
            prompt.saturating_sub(LOOKBACK.min(self.shape.journal)).max(own.settled)
        };
        let prompt_end =
            rows.prompt.filter(|_| self.saves_snapshots).map(|prompt| lookback(prompt)..prompt);
        let settled = prompt_end
            .as_ref()
            .filter(|end| rows.end < end.end)
            .map_or(rows.end, |end| end.start.min(rows.end));
        // If only the prompt's last token had to be computed, the snapshot that it resumed from
        // already covers it, and no new one is needed.
        if let Some(tokens) =
            prompt_end.filter(|end| rows.end == end.end && own.reused + 1 < end.end)
        {
            step.saves.extend(self.take(is_protected).map(|state| Save { state, tokens }));
        }
        let checkpoints = own.next_checkpoint / spacing..settled / spacing + 1;
        for position in checkpoints.rev().map(|index| index * spacing) {
            if self.saves_snapshots
                && self.unheld() > self.shape.count / SPARE_TO_SAVE[usize::from(is_protected)]
            {
                step.saves.extend(
                    self.take(is_protected).map(|state| Save { state, tokens: position..position }),
                );
            }
        }
        step.saves[first..].sort_unstable_by_key(|save| save.tokens.start);
        own.pending.extend_from_slice(&step.saves[first..]);
        step.saves.push(Save { state: own.state, tokens: settled..rows.end + rows.draft_tokens });
        let state = own.source.take().unwrap_or(own.state);
        step.recurrences.push(Recurrence {
            state,
            settled: own.settled,
            saves: first..step.saves.len(),
        });
        own.settled = settled;
        own.next_checkpoint = own.next_checkpoint.max((settled + 1).next_multiple_of(spacing));
    }

    /// Adds the finished snapshots of `written` to the prefix cache. `pages` are its pages.
    pub fn publish(
        &mut self,
        own: &mut RunningState,
        pages: &[u32],
        written: Prefix,
        is_protected: bool,
    ) {
        for save in own.pending.extract_if(.., |save| save.tokens.end <= written.tokens.len()) {
            self.keep(save, pages, written, is_protected);
        }
    }

    /// Releases a sequence's state. If `written` is given, no step of the sequence is in flight,
    /// and its state is kept as a snapshot.
    pub fn release(
        &mut self,
        own: RunningState,
        pages: &[u32],
        written: Option<Prefix>,
        is_protected: bool,
    ) {
        self.free.extend(own.pending.iter().map(|save| save.state));
        match written.filter(|written| own.source.is_none() && own.settled <= written.tokens.len())
        {
            Some(written) => {
                let save = Save { state: own.state, tokens: own.settled..written.tokens.len() };
                self.keep(save, pages, written, is_protected);
            }
            None => self.free.push(own.state),
        }
    }

    /// Frees the snapshots attached to a page that is being removed from the tree.
    pub fn forget(&mut self, page: u32) {
        for state in self.by_page.remove(&Some(page)).unwrap_or_default() {
            self.snapshots[state as usize] = None;
            self.lru.remove(state);
            self.free.push(state);
        }
    }

    /// Returns whether any snapshot was protected.
    pub fn end_protection(&mut self) -> bool {
        self.lru.end_protection()
    }

    fn get(&self, state: u32) -> &Snapshot {
        self.snapshots[state as usize].as_ref().expect("the state is a snapshot")
    }

    /// The snapshots whose settled tokens are a prefix of `prefix`, each with the number of tokens
    /// that it covers.
    fn matching_snapshots(
        &self,
        pages: impl Iterator<Item = u32>,
        prefix: Prefix,
    ) -> impl Iterator<Item = (u32, usize)> {
        let starts = (0..=prefix.tokens.len()).step_by(self.page_tokens);
        [None].into_iter().chain(pages.map(Some)).zip(starts).flat_map(move |(page, start)| {
            self.by_page.get(&page).into_iter().flatten().filter_map(move |&state| {
                let snapshot = self.get(state);
                let reach = start + common_length(&snapshot.tail, &prefix.tokens[start..]);
                (reach >= snapshot.settled && (page.is_some() || snapshot.salt == prefix.salt))
                    .then_some((state, reach))
            })
        })
    }

    fn keep(
        &mut self,
        Save { state, tokens }: Save,
        pages: &[u32],
        written: Prefix,
        is_protected: bool,
    ) {
        let Range { start: settled, end } = tokens;
        let full_pages = settled / self.page_tokens;
        let page = full_pages.checked_sub(1).map(|last| pages[last]);
        let tail = &written.tokens[full_pages * self.page_tokens..end];
        let is_checkpoint = settled == end && settled.is_multiple_of(self.shape.spacing);
        let makes_redundant = |other: &Snapshot| {
            other.settled <= settled
                && other.tail.starts_with(tail)
                && other.salt == written.salt
                && (other.is_checkpoint || !is_checkpoint)
        };
        if self
            .by_page
            .get(&page)
            .is_some_and(|all| all.iter().any(|&other| makes_redundant(self.get(other))))
        {
            return self.free.push(state);
        }
        self.clock += 1;
        let level = if is_checkpoint {
            (settled / self.shape.spacing).trailing_zeros().min(TOP_LEVEL)
        } else {
            0
        };
        let (salt, tail, used_at) = (written.salt.into(), tail.into(), self.clock);
        self.snapshots[state as usize] =
            Some(Snapshot { page, salt, tail, settled, is_checkpoint, level, used_at });
        self.lru.set_protected(state, is_protected);
        self.lru.push(state);
        self.by_page.entry(page).or_default().push(state);
    }

    fn unheld(&self) -> usize {
        self.free.len() + self.lru.len()
    }

    /// Allocates a slot, evicting a snapshot if necessary. Up to half of the slots are protected
    /// for editor requests.
    ///
    /// Surplus end snapshots are evicted even while slots are free, so that typing touches as
    /// little memory as possible. Every second checkpoint ages half as fast, every fourth a quarter
    /// as fast, and so on. An old prompt's checkpoints therefore thin out gradually before they all
    /// go.
    fn take(&mut self, is_protected: bool) -> Option<u32> {
        let ends = self.snapshots.iter().flatten().filter(|snapshot| !snapshot.is_checkpoint);
        let too_many_ends = ends.count() > (self.shape.count / END_SNAPSHOT_SHARE).max(2);
        if !too_many_ends && !self.free.is_empty() {
            return self.free.pop();
        }
        // When the protected class is full, editors' snapshots overflow into the unprotected class,
        // so being unprotected is then no reason to evict a snapshot first.
        let prefers_unprotected = !self.lru.is_protected_class_full();
        let evictable = self.lru.in_eviction_order().take(self.lru.evictable(is_protected));
        let ranked = evictable.filter(|state| !self.pinned.contains(state)).map(|state| {
            let snapshot = self.get(state);
            let is_evicted_first = prefers_unprotected && !self.lru.is_protected(state);
            let age = (self.clock - snapshot.used_at + 1) << (TOP_LEVEL - snapshot.level);
            ((too_many_ends && !snapshot.is_checkpoint, is_evicted_first, age), state)
        });
        match ranked.max() {
            Some(((is_surplus, ..), state)) if is_surplus || self.free.is_empty() => {
                self.remove_snapshot(state);
                Some(state)
            }
            _ => self.free.pop(),
        }
    }

    fn remove_snapshot(&mut self, state: u32) {
        let snapshot = self.snapshots[state as usize].take().expect("the state is a snapshot");
        self.lru.remove(state);
        self.by_page.entry(snapshot.page).or_default().retain(|&other| other != state);
    }

    /// Panics unless every slot is either free, a snapshot, or held by one of these sequences.
    #[cfg(test)]
    pub fn check<'a>(&self, running: impl Iterator<Item = &'a RunningState>) {
        let held =
            running.flat_map(|own| own.pending.iter().map(|save| save.state).chain([own.state]));
        let snapshot = self.by_page.iter().flat_map(|(page, all)| {
            all.iter().inspect(move |&&state| assert_eq!(self.get(state).page, *page))
        });
        let mut all = Vec::from_iter(held.chain(snapshot.chain(&self.free).copied()));
        all.sort_unstable();
        assert!(all.into_iter().eq(0..self.shape.count as u32), "a state is lost or in two places");
    }
}
