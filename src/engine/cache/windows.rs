//! The pages of the layers with a sliding window. Each belongs to a page of the pool, and has the same
//! tokens. A sequence holds only those that its next rows can read. The others stay cached, so that a
//! keystroke can go on from anywhere, until their space is needed.

use super::recency::Recency;
use crate::device::Windows;

pub struct WindowPool {
    shape: Windows,
    /// One for each page of the pool.
    entries: Vec<Entry>,
    free: Vec<u32>,
    /// The pages whose window pages nobody reads: others', and editors'. As with pages, only
    /// editors may evict the latter, which are at most half of all.
    idle: [Recency; 2],
}

#[derive(Clone, Copy, Default)]
struct Entry {
    window_page: Option<u32>,
    readers: usize,
    is_editors: bool,
}

impl WindowPool {
    pub fn new(shape: Windows, pages: usize) -> Self {
        Self {
            shape,
            entries: vec![Entry::default(); pages],
            free: (0..shape.pages as u32).rev().collect(),
            idle: [Recency::new(pages), Recency::new(pages)],
        }
    }

    pub fn reach(&self) -> usize {
        self.shape.reach
    }

    pub fn available(&self, to_editors: bool) -> usize {
        self.free.len() + self.idle[0].len() + if to_editors { self.idle[1].len() } else { 0 }
    }

    pub fn of(&self, page: u32) -> Option<u32> {
        self.entries[page as usize].window_page
    }

    pub fn is_read(&self, page: u32) -> bool {
        self.entries[page as usize].readers > 0
    }

    /// Gives the page a window page if it has none. One must be available unless it is read already.
    pub fn hold(&mut self, page: u32) -> u32 {
        self.leave_idle(page);
        let window_page = self.of(page).or_else(|| self.free.pop()).unwrap_or_else(|| {
            let oldest = self.idle.iter_mut().find_map(Recency::pop_oldest);
            let evicted = oldest
                .and_then(|page| std::mem::take(&mut self.entries[page as usize]).window_page);
            evicted.expect("a window page is available")
        });
        let entry = &mut self.entries[page as usize];
        (entry.window_page, entry.readers) = (Some(window_page), entry.readers + 1);
        window_page
    }

    pub fn let_go(&mut self, page: u32, is_editors: bool) {
        let entry = &mut self.entries[page as usize];
        (entry.readers, entry.is_editors) = (entry.readers - 1, entry.is_editors || is_editors);
        if entry.readers == 0 {
            self.idle[usize::from(entry.is_editors)].push_newest(page);
            self.protect_at_most(self.shape.pages / 2);
        }
    }

    /// Makes the page's window page, if it has one, the last to be evicted.
    pub fn touch(&mut self, page: u32, is_editors: bool) {
        if self.of(page).is_some() {
            self.hold(page);
            self.let_go(page, is_editors);
        }
    }

    /// The only reader of `page` goes over to `twin`, which has the same tokens.
    pub fn move_reader(&mut self, page: u32, twin: u32) {
        if self.of(twin).is_some() {
            self.hold(twin);
            self.let_go(page, false);
        } else {
            self.entries[twin as usize] = std::mem::take(&mut self.entries[page as usize]);
        }
    }

    /// Frees the window page of a page that nobody holds.
    pub fn forget(&mut self, page: u32) {
        self.leave_idle(page);
        self.free.extend(std::mem::take(&mut self.entries[page as usize]).window_page);
    }

    /// Returns whether any were protected.
    pub fn end_protection(&mut self) -> bool {
        let had_any = self.idle[1].len() > 0;
        self.protect_at_most(0);
        had_any
    }

    fn protect_at_most(&mut self, count: usize) {
        while self.idle[1].len() > count
            && let Some(page) = self.idle[1].pop_oldest()
        {
            self.entries[page as usize].is_editors = false;
            self.idle[0].push_newest(page);
        }
    }

    fn leave_idle(&mut self, page: u32) {
        if let Entry { window_page: Some(_), readers: 0, is_editors } = self.entries[page as usize]
        {
            self.idle[usize::from(is_editors)].remove(page);
        }
    }

    /// Panics unless every window page is exactly one of free, idle, or read for these pages.
    #[cfg(test)]
    pub fn check(&self, read: impl Iterator<Item = u32>) {
        let mut readers = vec![0; self.entries.len()];
        read.for_each(|page| readers[page as usize] += 1);
        assert!(self.entries.iter().map(|entry| entry.readers).eq(readers));
        let read = (0..self.entries.len() as u32).filter(|&page| self.is_read(page));
        let owners = read.chain(self.idle.iter().flat_map(Recency::oldest_first));
        let mut all = Vec::from_iter(
            owners.map(|page| self.of(page).unwrap()).chain(self.free.iter().copied()),
        );
        all.sort_unstable();
        assert!(
            all.into_iter().eq(0..self.shape.pages as u32),
            "a window page is lost or in two places"
        );
    }
}
