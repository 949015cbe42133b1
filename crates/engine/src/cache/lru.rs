//! The eviction order of cached pages, window pages and snapshots: least recently used (LRU) first,
//! with a protected class for the entries that editor requests have used.
//!
//! Only an editor request may evict a protected entry, so a batch job cannot make every keystroke
//! miss the cache. At most half of the capacity is protected. Beyond that, the oldest protected
//! entry becomes the newest unprotected one.

/// Entries are small integers. Using or evicting one takes constant time.
pub struct Lru {
    /// Two circular lists. Each entry has a link, and the last two links are the lists' heads.
    links: Vec<Link>,
    /// The lengths of the unprotected list and the protected one.
    lengths: [usize; 2],
    /// An entry that is in use is in neither list, but keeps its class here.
    is_protected: Vec<bool>,
    protected_limit: usize,
}

#[derive(Clone, Copy)]
struct Link {
    older: u32,
    newer: u32,
}

impl Lru {
    /// Entries are numbered below `ids`, and at most `capacity` of them are cached at once.
    pub fn new(ids: usize, capacity: usize) -> Self {
        Self {
            links: (0..ids as u32 + 2).map(|id| Link { older: id, newer: id }).collect(),
            lengths: [0; 2],
            is_protected: vec![false; ids],
            protected_limit: capacity / 2,
        }
    }

    pub fn len(&self) -> usize {
        self.evictable(true)
    }

    /// How many entries a request may evict.
    pub fn evictable(&self, by_editor: bool) -> usize {
        self.lengths[0] + if by_editor { self.lengths[1] } else { 0 }
    }

    pub fn is_protected(&self, id: u32) -> bool {
        self.is_protected[id as usize]
    }

    pub fn is_protected_class_full(&self) -> bool {
        self.lengths[1] >= self.protected_limit
    }

    /// Sets the class of an entry that is not in the list.
    pub fn set_protected(&mut self, id: u32, is_protected: bool) {
        self.is_protected[id as usize] = is_protected;
    }

    /// Adds an entry as the newest of its class.
    pub fn push(&mut self, id: u32) {
        self.link(id);
        self.protect_at_most(self.protected_limit);
    }

    /// Takes an entry out of the list. It keeps its class.
    pub fn remove(&mut self, id: u32) {
        let Link { older, newer } = self.links[id as usize];
        self.links[older as usize].newer = newer;
        self.links[newer as usize].older = older;
        self.lengths[usize::from(self.is_protected(id))] -= 1;
    }

    /// Removes the oldest unprotected entry, or else the oldest protected one.
    pub fn evict(&mut self) -> Option<u32> {
        let id = self.in_eviction_order().next()?;
        self.remove(id);
        Some(id)
    }

    pub fn in_eviction_order(&self) -> impl Iterator<Item = u32> {
        self.oldest_first(false).chain(self.oldest_first(true))
    }

    /// Lets any request evict the entries now protected, and returns whether there were any.
    pub fn end_protection(&mut self) -> bool {
        let had_any = self.lengths[1] > 0;
        self.protect_at_most(0);
        had_any
    }

    fn protect_at_most(&mut self, count: usize) {
        while self.lengths[1] > count {
            let oldest = self.links[self.head(true) as usize].newer;
            self.remove(oldest);
            self.set_protected(oldest, false);
            self.link(oldest);
        }
    }

    fn link(&mut self, id: u32) {
        let is_protected = self.is_protected(id);
        let head = self.head(is_protected);
        let older = std::mem::replace(&mut self.links[head as usize].older, id);
        self.links[older as usize].newer = id;
        self.links[id as usize] = Link { older, newer: head };
        self.lengths[usize::from(is_protected)] += 1;
    }

    fn oldest_first(&self, is_protected: bool) -> impl Iterator<Item = u32> {
        let newer = |&id: &u32| Some(self.links[id as usize].newer);
        let all = std::iter::successors(Some(self.head(is_protected)), newer);
        all.skip(1).take(self.lengths[usize::from(is_protected)])
    }

    fn head(&self, is_protected: bool) -> u32 {
        self.is_protected.len() as u32 + u32::from(is_protected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protected_entries_go_last_and_fill_at_most_half() {
        let mut lru = Lru::new(6, 4);
        for (id, is_protected) in [(5, true), (1, false), (2, true), (3, true)] {
            lru.set_protected(id, is_protected);
            lru.push(id);
        }
        assert_eq!(Vec::from_iter(lru.in_eviction_order()), [1, 5, 2, 3]);
        assert_eq!([false, true].map(|by_editor| lru.evictable(by_editor)), [2, 4]);
        lru.remove(2);
        lru.push(2);
        assert!(lru.end_protection() && !lru.end_protection());
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| lru.evict())), [1, 5, 3, 2]);
    }
}
