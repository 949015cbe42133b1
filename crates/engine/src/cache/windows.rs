//! The pages of the layers with a sliding window. Each belongs to a page of the pool, and has the same
//! tokens. A sequence holds only those that its next rows can read. The others stay cached, so that a
//! keystroke can go on from anywhere, until their space is needed.

use wingbeat_device::Windows;

use super::lru::Lru;

pub struct WindowPool {
    shape: Windows,
    /// One for each page of the pool.
    entries: Vec<Entry>,
    free: Vec<u32>,
    /// The pages whose window pages no sequence is reading.
    idle: Lru,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    window_page: Option<u32>,
    readers: usize,
}

impl WindowPool {
    pub fn new(shape: Windows, pages: usize) -> Self {
        Self {
            shape,
            entries: vec![Entry::default(); pages],
            free: (0..shape.pages as u32).rev().collect(),
            idle: Lru::new(pages, shape.pages),
        }
    }

    pub fn reach(&self) -> usize {
        self.shape.reach
    }

    pub fn available(&self, to_editors: bool) -> usize {
        self.free.len() + self.idle.evictable(to_editors)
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
            let evicted = self.idle.evict().and_then(|page| self.clear(page).window_page);
            evicted.expect("a window page is available")
        });
        let entry = &mut self.entries[page as usize];
        (entry.window_page, entry.readers) = (Some(window_page), entry.readers + 1);
        window_page
    }

    pub fn let_go(&mut self, page: u32, is_protected: bool) {
        self.idle.set_protected(page, is_protected || self.idle.is_protected(page));
        self.entries[page as usize].readers -= 1;
        if !self.is_read(page) {
            self.idle.push(page);
        }
    }

    /// Makes the page's window page, if it has one, the last to be evicted.
    pub fn touch(&mut self, page: u32, is_protected: bool) {
        if self.of(page).is_some() {
            self.hold(page);
            self.let_go(page, is_protected);
        }
    }

    /// The only reader of `page` goes over to `twin`, which has the same tokens.
    pub fn move_reader(&mut self, page: u32, twin: u32) {
        if self.of(twin).is_some() {
            self.hold(twin);
            self.let_go(page, false);
        } else {
            self.idle.set_protected(twin, self.idle.is_protected(page));
            self.entries[twin as usize] = self.clear(page);
        }
    }

    /// Frees the window page of a page that nobody holds.
    pub fn forget(&mut self, page: u32) {
        self.leave_idle(page);
        let freed = self.clear(page).window_page;
        self.free.extend(freed);
    }

    /// Returns whether any were protected.
    pub fn end_protection(&mut self) -> bool {
        self.idle.end_protection()
    }

    fn clear(&mut self, page: u32) -> Entry {
        self.idle.set_protected(page, false);
        std::mem::take(&mut self.entries[page as usize])
    }

    fn leave_idle(&mut self, page: u32) {
        if let Entry { window_page: Some(_), readers: 0 } = self.entries[page as usize] {
            self.idle.remove(page);
        }
    }

    /// Panics unless every window page is exactly one of free, idle, or read for these pages.
    #[cfg(test)]
    pub fn check(&self, read: impl Iterator<Item = u32>) {
        let mut readers = vec![0; self.entries.len()];
        read.for_each(|page| readers[page as usize] += 1);
        assert!(self.entries.iter().map(|entry| entry.readers).eq(readers));
        let read = (0..self.entries.len() as u32).filter(|&page| self.is_read(page));
        let owners = read.chain(self.idle.in_eviction_order());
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
