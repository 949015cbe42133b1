//! The KV pages of sliding-window layers. Each window page belongs to a page of the main pool, and
//! covers the same tokens. A sequence holds only the window pages that its next rows can read. The
//! others stay cached until their space is needed, so that a keystroke can resume from any
//! position.

use wingbeat_device::Windows;

use super::lru::Lru;

pub struct WindowPool {
    shape: Windows,
    /// One entry for each page of the main pool.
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

    /// Adds a reader to the page's window page, which is allocated if there is none. Unless the
    /// page already has a reader, a window page must be available.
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

    pub fn unreference(&mut self, page: u32, is_protected: bool) {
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
            self.unreference(page, is_protected);
        }
    }

    /// Moves the only reader of `page` to `duplicate`, which has the same tokens.
    pub fn move_reader(&mut self, page: u32, duplicate: u32) {
        if self.of(duplicate).is_some() {
            self.hold(duplicate);
            self.unreference(page, false);
        } else {
            self.idle.set_protected(duplicate, self.idle.is_protected(page));
            self.entries[duplicate as usize] = self.clear(page);
        }
    }

    /// Frees the window page of a page that no sequence references.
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

    /// Panics unless every window page is either free, idle, or held for one of the `read` pages.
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
