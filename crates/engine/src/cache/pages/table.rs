//! A sequence's page table: allocating its pages and recurrent state, publishing them to the prefix
//! cache, and releasing them.

use std::ops::Range;

use wingbeat_core::Logprobs;
use wingbeat_device::{PageCopy, Step};

use super::{PagePool, Prefix};
use crate::cache::states::{Rows, RunningState, StatePool};
use crate::cache::windows::WindowPool;

/// A page table lists one sequence's pages from position 0. It must be released with
/// [`PagePool::release`].
#[derive(Default)]
pub struct PageTable {
    /// Whether the sequence may evict protected entries. If so, its own entries become protected.
    pub is_protected: bool,
    pages: Vec<u32>,
    /// How many of its tokens have been published to the prefix cache.
    published: usize,
    /// The range of `pages` for which the sequence holds window pages.
    pub(super) window: Range<usize>,
    pub(super) state: Option<RunningState>,
}

impl PageTable {
    pub fn pages(&self) -> &[u32] {
        &self.pages
    }
}

impl PagePool {
    /// Allocates room for `length` tokens in an empty table, or returns false if fewer than `spare`
    /// pages would remain. The table starts with the cached `prefix`, all of which must be
    /// reusable. On success, the caller must give the sequence rows in `step`.
    pub fn acquire(
        &mut self,
        table: &mut PageTable,
        prefix: Prefix,
        length: usize,
        spare: usize,
        step: &mut Step,
    ) -> bool {
        let mut pages: Vec<u32> = self.path(prefix).map(|(id, _)| id).collect();
        let (reused, slots) = (prefix.tokens.len(), prefix.tokens.len() % self.page_tokens);
        // A partly matching last page must be copied, unless it is unreferenced and ends exactly
        // where the prefix does. In that case the sequence appends to it.
        let source = pages.pop_if(|id| {
            let page = &self.pages[*id as usize];
            slots > 0 && (page.references > 0 || page.tokens.len() > slots)
        });
        let is_available = |&&id: &&u32| {
            self.pages[id as usize].references == 0
                && (table.is_protected || !self.cached.is_protected(id))
        };
        let unheld = pages.iter().filter(is_available).count();
        let fresh = length.div_ceil(self.page_tokens) - pages.len();
        let first_read = self.first_read(reused);
        let has_window = self.windows.as_ref().is_none_or(|windows| {
            let most = windows.reach().div_ceil(self.page_tokens) + 2;
            let wanted = most.min(length.div_ceil(self.page_tokens) - first_read);
            let shared = pages[first_read..].iter().filter(|&&id| windows.is_read(id)).count();
            wanted + usize::from(source.is_some()) + spare
                <= windows.available(table.is_protected) + shared
        });
        if !has_window || unheld + fresh + spare > self.available(table.is_protected) {
            return false;
        }
        if let Some(states) = &mut self.states {
            table.state = states.start(&pages, prefix, table.is_protected);
            if table.state.is_none() {
                return false;
            }
        }
        pages.iter().for_each(|&id| self.hold(id));
        (table.pages, table.published, table.window) = (pages, reused, first_read..first_read);
        self.allocate_windows(table, table.pages.len() * self.page_tokens);
        if let Some(from) = source {
            // Make the source page the last to be evicted. If `allocate` still returns it, it
            // already holds the right tokens and needs no copy.
            self.hold(from);
            self.unreference(from, true);
            let to = self.allocate();
            step.copies.extend((from != to).then_some(PageCopy { from, to, tokens: slots }));
            if let Some(windows) = &mut self.windows {
                let copy =
                    PageCopy { from: windows.hold(from), to: windows.hold(to), tokens: slots };
                step.window_copies.extend((from != to).then_some(copy));
                windows.unreference(from, table.is_protected);
                table.window.end += 1;
            }
            table.pages.push(to);
            table.published -= slots;
        }
        let fresh = length.div_ceil(self.page_tokens) - table.pages.len();
        table.pages.extend((0..fresh).map(|_| self.allocate()));
        assert!(self.allocate_windows(table, reused + 1) > reused);
        true
    }

    /// Makes room for `length` tokens, or returns false and changes nothing.
    pub fn grow(&mut self, table: &mut PageTable, length: usize) -> bool {
        let pages = length.div_ceil(self.page_tokens);
        let fresh = pages.saturating_sub(table.pages.len());
        let has_window = |windows: &WindowPool| {
            pages <= table.window.end + windows.available(table.is_protected)
        };
        let fits = fresh <= self.available(table.is_protected)
            && self.windows.as_ref().is_none_or(has_window);
        if fits {
            table.pages.extend((0..fresh).map(|_| self.allocate()));
            self.allocate_windows(table, length);
        }
        fits
    }

    /// Allocates window pages for the first `length` tokens, which must already have KV pages.
    /// Returns how many tokens are covered, which is less than `length` if window pages run out.
    pub fn allocate_windows(&mut self, table: &mut PageTable, length: usize) -> usize {
        let Some(windows) = &mut self.windows else { return length };
        for &page in
            table.pages.iter().take(length.div_ceil(self.page_tokens)).skip(table.window.end)
        {
            if windows.available(table.is_protected) == 0 && !windows.is_read(page) {
                break;
            }
            windows.hold(page);
            table.window.end += 1;
        }
        length.min(table.window.end * self.page_tokens)
    }

    /// The most draft tokens that a sequence may have in one step.
    pub fn longest_draft(&self) -> usize {
        self.states.as_ref().map_or(usize::MAX, StatePool::longest_draft)
    }

    /// Adds a segment's page table, window table and recurrence to the step. Returns the segment's
    /// range in `step.page_table`.
    pub fn schedule(&mut self, table: &mut PageTable, rows: Rows, step: &mut Step) -> Range<usize> {
        let (first, pages) = (
            step.page_table.len(),
            &table.pages[..(rows.end + rows.draft_tokens).div_ceil(self.page_tokens)],
        );
        step.page_table.extend_from_slice(pages);
        if let Some(windows) = &self.windows {
            step.window_table.extend(pages.iter().map(|&page| windows.of(page).unwrap_or(0)));
        }
        if let Some((states, own)) = self.states.as_mut().zip(table.state.as_mut()) {
            states.schedule(own, rows, table.is_protected, step);
        }
        first..step.page_table.len()
    }

    /// Adds `written`, which the device has finished computing, to the prefix cache. `scores` are
    /// the prompt log-probabilities known so far, which start at the second token.
    pub fn publish(&mut self, table: &mut PageTable, written: Prefix, scores: &[Logprobs]) {
        while table.published < written.tokens.len() {
            let index = table.published / self.page_tokens;
            let start = index * self.page_tokens;
            let end = written.tokens.len().min(start + self.page_tokens);
            let parent = index.checked_sub(1).map(|before| table.pages[before]);
            let salt = parent.is_none().then_some(written.salt);
            let id = self.link(table.pages[index], parent, (salt, &written.tokens[start..end]));
            table.pages[index] = id;
            table.published = end;
            self.clock += 1;
            self.pages[id as usize].written_at = self.clock;
            if !scores.is_empty() {
                let blank = Logprobs::default();
                let positions = start..end.min(scores.len() + 1);
                let scores = positions.map(|at| at.checked_sub(1).map_or(&blank, |i| &scores[i]));
                self.pages[id as usize].keep_best(scores);
            }
        }
        self.release_windows_before(table, self.first_read(table.published));
        if let Some((states, own)) = self.states.as_mut().zip(table.state.as_mut()) {
            states.publish(own, &table.pages, written, table.is_protected);
        }
    }

    /// Empties the table. With `keep`, its published pages stay cached. `written` is the sequence's
    /// computed tokens, or `None` while it has a step in flight.
    pub fn release(&mut self, table: &mut PageTable, keep: bool, written: Option<Prefix>) {
        if let Some((states, own)) = self.states.as_mut().zip(table.state.take()) {
            let written = written.filter(|written| keep && written.tokens.len() == table.published);
            states.release(own, &table.pages, written, table.is_protected);
        }
        if let Some(windows) = &mut self.windows {
            // Mark its earlier window pages as recently used, since the next edit may be anywhere
            // in the prompt.
            table.pages[..table.window.start]
                .iter()
                .for_each(|&page| windows.touch(page, table.is_protected));
        }
        self.release_windows_before(table, table.window.end);
        while let Some(id) = table.pages.pop() {
            self.cached.set_protected(id, table.is_protected || self.cached.is_protected(id));
            self.unreference(id, keep);
        }
        (table.published, table.window) = (0, 0..0);
    }

    /// The index of the first page whose window page is read by a row at `position`.
    fn first_read(&self, position: usize) -> usize {
        self.windows
            .as_ref()
            .map_or(0, |windows| position.saturating_sub(windows.reach()) / self.page_tokens)
    }

    /// Releases the window pages of `table.pages[..index]`.
    fn release_windows_before(&mut self, table: &mut PageTable, index: usize) {
        let Some(windows) = &mut self.windows else { return };
        table.pages[table.window.start..index]
            .iter()
            .for_each(|&page| windows.unreference(page, table.is_protected));
        table.window.start = index;
    }
}
