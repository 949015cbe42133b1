//! A sequence's hold on the pool: taking pages and states, offering them to others, and giving them up.

use std::ops::Range;

use wingbeat_core::Logprobs;
use wingbeat_device::{PageCopy, Step};

use super::{PagePool, Prefix};
use crate::cache::states::{Rows, StatePool, Working};
use crate::cache::windows::WindowPool;

/// A page table lists one sequence's pages from position 0. It must be given back through
/// [`PagePool::release`].
#[derive(Default)]
pub struct PageTable {
    /// Whether it may take protected pages, and leaves its own protected.
    pub is_protected: bool,
    pages: Vec<u32>,
    /// How many tokens the tree knows to be in them.
    published: usize,
    /// The places in `pages` whose window pages it holds.
    pub(super) window: Range<usize>,
    pub(super) state: Option<Working>,
}

impl PageTable {
    pub fn pages(&self) -> &[u32] {
        &self.pages
    }
}

impl PagePool {
    /// Gives an empty table room for `length` tokens, unless fewer than `spare` pages would be
    /// left. It then starts with `prefix`, all of which must be reusable, and must have rows in `step`.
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
        // A page that nobody holds, and that ends where the prefix does, is simply continued.
        let source = pages.pop_if(|id| {
            let page = &self.pages[*id as usize];
            slots > 0 && (page.holders > 0 || page.tokens.len() > slots)
        });
        let is_available = |&&id: &&u32| {
            self.pages[id as usize].holders == 0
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
        self.reach(table, table.pages.len() * self.page_tokens);
        if let Some(from) = source {
            // The source becomes the last page to be evicted. If `allocate` takes it even so, it
            // already holds the right tokens and needs no copy.
            self.hold(from);
            self.let_go(from, true);
            let to = self.allocate();
            step.copies.extend((from != to).then_some(PageCopy { from, to, tokens: slots }));
            if let Some(windows) = &mut self.windows {
                let copy =
                    PageCopy { from: windows.hold(from), to: windows.hold(to), tokens: slots };
                step.window_copies.extend((from != to).then_some(copy));
                windows.let_go(from, table.is_protected);
                table.window.end += 1;
            }
            table.pages.push(to);
            table.published -= slots;
        }
        let fresh = length.div_ceil(self.page_tokens) - table.pages.len();
        table.pages.extend((0..fresh).map(|_| self.allocate()));
        assert!(self.reach(table, reused + 1) > reused);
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
            self.reach(table, length);
        }
        fits
    }

    /// Takes window pages for up to `length` tokens, which have pages, and returns for how many it has them.
    pub fn reach(&mut self, table: &mut PageTable, length: usize) -> usize {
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

    /// The most draft tokens that can follow a row.
    pub fn longest_draft(&self) -> usize {
        self.states.as_ref().map_or(usize::MAX, StatePool::longest_draft)
    }

    /// Adds to the step what a segment of these rows needs, and returns its place in the page table.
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

    /// Offers `written`, which the device has finished, to other sequences.
    /// `scores` are the log-probabilities known so far, which start at the second token.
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
        self.leave_behind(table, self.first_read(table.published));
        if let Some((states, own)) = self.states.as_mut().zip(table.state.as_mut()) {
            states.publish(own, &table.pages, written, table.is_protected);
        }
    }

    /// Empties the table. With `keep`, what it has published stays cached. `written` is all that has
    /// been computed in it, unless a step is in flight.
    pub fn release(&mut self, table: &mut PageTable, keep: bool, written: Option<Prefix>) {
        if let Some((states, own)) = self.states.as_mut().zip(table.state.take()) {
            let written = written.filter(|written| keep && written.tokens.len() == table.published);
            states.release(own, &table.pages, written, table.is_protected);
        }
        if let Some(windows) = &mut self.windows {
            // The next edit may be anywhere in it.
            table.pages[..table.window.start]
                .iter()
                .for_each(|&page| windows.touch(page, table.is_protected));
        }
        self.leave_behind(table, table.window.end);
        while let Some(id) = table.pages.pop() {
            self.cached.set_protected(id, table.is_protected || self.cached.is_protected(id));
            self.let_go(id, keep);
        }
        (table.published, table.window) = (0, 0..0);
    }

    /// The place of the first page whose window page a row at `position` reads.
    fn first_read(&self, position: usize) -> usize {
        self.windows
            .as_ref()
            .map_or(0, |windows| position.saturating_sub(windows.reach()) / self.page_tokens)
    }

    /// Gives up the window pages before this place.
    fn leave_behind(&mut self, table: &mut PageTable, place: usize) {
        let Some(windows) = &mut self.windows else { return };
        table.pages[table.window.start..place]
            .iter()
            .for_each(|&page| windows.let_go(page, table.is_protected));
        table.window.start = place;
    }
}
