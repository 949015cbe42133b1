//! The states of recurrent layers: one for each running sequence, and the rest for the prefix cache.
//!
//! A prompt can only go on from a position that some state reaches. So a sequence saves a checkpoint
//! at regular positions, and two ends, where the next request is likeliest to differ: its prompt's,
//! and its own. A saved state hangs on the last full page of its settled tokens, and goes with it.

use std::ops::Range;

use fnv::{FnvHashMap, FnvHashSet};
use wingbeat_device::{Recurrence, Save, States, Step};

use super::lru::Lru;
use super::{Prefix, common_length};

/// The state at a prompt's end reaches this many tokens back, for a word that is typed or deleted.
const LOOKBACK: usize = 12;
/// Each keystroke leaves two ends. They take at most one in this many states.
const ENDS_SHARE: usize = 4;
/// One in so many states must be unheld: for a request that is not an editor's to start, for it to save
/// a checkpoint, and for an editor's to save one. So a batch always leaves a keystroke some to save.
const SPARE_TO_START: usize = 4;
const SPARE_TO_SAVE: [usize; 2] = [3, 8];
/// A checkpoint that a prompt has gone on from is near a cursor, and ranks at least as every eighth does.
const SOURCE_LEVEL: u32 = 3;
const TOP_LEVEL: u32 = 16;

pub struct StatePool {
    shape: States,
    page_tokens: usize,
    /// Without the prefix cache, nothing would read what a running sequence saves.
    saves_on_the_way: bool,
    free: Vec<u32>,
    snapshots: Vec<Option<Snapshot>>,
    /// The saved states by the page that they hang on.
    by_page: FnvHashMap<Option<u32>, Vec<u32>>,
    /// The snapshots, and which of them are protected.
    lru: Lru,
    /// Counts the uses of states.
    clock: u64,
    /// The saved states that the step being scheduled reads, and so must not write.
    pinned: FnvHashSet<u32>,
}

struct Snapshot {
    page: Option<u32>,
    salt: Vec<u8>,
    /// Its tokens after that page, to the end of its journal.
    tail: Vec<u32>,
    settled: usize,
    is_checkpoint: bool,
    /// Each level halves its age.
    level: u32,
    used_at: u64,
}

/// What a running sequence holds.
pub struct Working {
    state: u32,
    /// Until its first step, the state that it starts from.
    source: Option<u32>,
    /// As it will be once the steps in flight are done.
    settled: usize,
    next_checkpoint: usize,
    /// How many tokens it started with.
    reused: usize,
    /// The saves of the steps in flight.
    pending: Vec<Save>,
}

/// A sequence's rows in one step.
pub struct Rows {
    /// The position after the last of them, draft tokens aside.
    pub end: usize,
    pub draft_tokens: usize,
    /// The length of its prompt, while that is being computed.
    pub prompt: Option<usize>,
}

impl StatePool {
    pub fn new(shape: States, page_tokens: usize, saves_on_the_way: bool) -> Self {
        Self {
            shape,
            page_tokens,
            saves_on_the_way,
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

    /// The state that reaches furthest into `prefix`, which lies in `pages`, and how far.
    pub fn furthest(
        &self,
        pages: impl Iterator<Item = u32>,
        prefix: Prefix,
    ) -> Option<(u32, usize)> {
        self.along(pages, prefix)
            .filter(|&(_, reach)| reach > 0)
            .max_by_key(|&(state, reach)| (reach, self.get(state).settled))
    }

    /// Gives a state to a sequence that goes on after `prefix`, which some state must reach.
    pub fn start(&mut self, pages: &[u32], prefix: Prefix, is_protected: bool) -> Option<Working> {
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
        for (state, _) in Vec::from_iter(self.along(pages.iter().copied(), prefix)) {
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
        // With no other state left, it takes over the one that it starts from.
        let state = self
            .take(is_protected)
            .or_else(|| source.filter(|_| !is_shared).inspect(|&state| self.unhook(state)))?;
        let next_checkpoint = (reused + 1).next_multiple_of(self.shape.spacing);
        Some(Working {
            state,
            source: Some(source.unwrap_or(state)),
            settled,
            next_checkpoint,
            reused,
            pending: Vec::new(),
        })
    }

    /// Adds the recurrence of a sequence's segment to the step.
    pub fn schedule(&mut self, own: &mut Working, rows: Rows, is_protected: bool, step: &mut Step) {
        let (first, spacing) = (step.saves.len(), self.shape.spacing);
        let lookback = |prompt: usize| {
            prompt.saturating_sub(LOOKBACK.min(self.shape.journal)).max(own.settled)
        };
        let prompt_end =
            rows.prompt.filter(|_| self.saves_on_the_way).map(|prompt| lookback(prompt)..prompt);
        let settled = prompt_end
            .as_ref()
            .filter(|end| rows.end < end.end)
            .map_or(rows.end, |end| end.start.min(rows.end));
        // The state that it started from already serves a prompt that had only its last token to compute.
        if let Some(tokens) =
            prompt_end.filter(|end| rows.end == end.end && own.reused + 1 < end.end)
        {
            step.saves.extend(self.take(is_protected).map(|state| Save { state, tokens }));
        }
        let checkpoints = own.next_checkpoint / spacing..settled / spacing + 1;
        for position in checkpoints.rev().map(|index| index * spacing) {
            if self.saves_on_the_way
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

    /// Offers to other sequences what has been saved of `written`, which lies in `pages`.
    pub fn publish(
        &mut self,
        own: &mut Working,
        pages: &[u32],
        written: Prefix,
        is_protected: bool,
    ) {
        for save in own.pending.extract_if(.., |save| save.tokens.end <= written.tokens.len()) {
            self.keep(save, pages, written, is_protected);
        }
    }

    /// With `written`, no step of the sequence is in flight, and its state stays cached.
    pub fn release(
        &mut self,
        own: Working,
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

    /// Frees the states that hang on a page that leaves the tree.
    pub fn forget(&mut self, page: u32) {
        for state in self.by_page.remove(&Some(page)).unwrap_or_default() {
            self.snapshots[state as usize] = None;
            self.lru.remove(state);
            self.free.push(state);
        }
    }

    /// Returns whether any state was an editor's.
    pub fn end_protection(&mut self) -> bool {
        self.lru.end_protection()
    }

    fn get(&self, state: u32) -> &Snapshot {
        self.snapshots[state as usize].as_ref().expect("the state is a snapshot")
    }

    /// The states whose settled tokens begin `prefix`, and how far into it each reaches.
    fn along(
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
        let serves_as_well = |other: &Snapshot| {
            other.settled <= settled
                && other.tail.starts_with(tail)
                && other.salt == written.salt
                && (other.is_checkpoint || !is_checkpoint)
        };
        if self
            .by_page
            .get(&page)
            .is_some_and(|all| all.iter().any(|&other| serves_as_well(self.get(other))))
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

    /// Takes a free state or evicts one. Up to half of all are kept for editors.
    ///
    /// Old ends go even before free states, so that typing touches no more memory than it must. Every
    /// second checkpoint counts as twice as recent, every fourth as four times, and so on. So an old
    /// prompt keeps fewer of them, before it has none.
    fn take(&mut self, is_protected: bool) -> Option<u32> {
        let ends = self.snapshots.iter().flatten().filter(|snapshot| !snapshot.is_checkpoint);
        let too_many_ends = ends.count() > (self.shape.count / ENDS_SHARE).max(2);
        if !too_many_ends && !self.free.is_empty() {
            return self.free.pop();
        }
        // A full protected class has overflowed, so the unprotected snapshots may be editors' too.
        let prefers_unprotected = !self.lru.is_protected_class_full();
        let evictable = self.lru.in_eviction_order().take(self.lru.evictable(is_protected));
        let ranked = evictable.filter(|state| !self.pinned.contains(state)).map(|state| {
            let snapshot = self.get(state);
            let goes_early = prefers_unprotected && !self.lru.is_protected(state);
            let age = (self.clock - snapshot.used_at + 1) << (TOP_LEVEL - snapshot.level);
            ((too_many_ends && !snapshot.is_checkpoint, goes_early, age), state)
        });
        match ranked.max() {
            Some(((is_surplus, ..), state)) if is_surplus || self.free.is_empty() => {
                self.unhook(state);
                Some(state)
            }
            _ => self.free.pop(),
        }
    }

    fn unhook(&mut self, state: u32) {
        let snapshot = self.snapshots[state as usize].take().expect("the state is a snapshot");
        self.lru.remove(state);
        self.by_page.entry(snapshot.page).or_default().retain(|&other| other != state);
    }

    /// Panics unless every state is exactly one of free, saved, or held by one of these sequences.
    #[cfg(test)]
    pub fn check<'a>(&self, running: impl Iterator<Item = &'a Working>) {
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
