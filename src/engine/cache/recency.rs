//! A least-recently-used (LRU) list of pages. Every operation takes constant time.

/// The list is a ring. Each page has a link, and one more link stands for both ends.
pub struct Recency {
    links: Vec<Link>,
    len: usize,
}

#[derive(Clone, Copy)]
struct Link {
    older: u32,
    newer: u32,
}

impl Recency {
    pub fn new(pages: usize) -> Self {
        let ends = pages as u32;
        Self { links: vec![Link { older: ends, newer: ends }; pages + 1], len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push_newest(&mut self, id: u32) {
        let ends = self.ends();
        let older = std::mem::replace(&mut self.links[ends as usize].older, id);
        self.links[older as usize].newer = id;
        self.links[id as usize] = Link { older, newer: ends };
        self.len += 1;
    }

    /// The page must be in the list.
    pub fn remove(&mut self, id: u32) {
        let Link { older, newer } = self.links[id as usize];
        self.links[older as usize].newer = newer;
        self.links[newer as usize].older = older;
        self.len -= 1;
    }

    pub fn pop_oldest(&mut self) -> Option<u32> {
        let oldest = self.oldest_first().next()?;
        self.remove(oldest);
        Some(oldest)
    }

    pub fn oldest_first(&self) -> impl Iterator<Item = u32> {
        let newer = |&id: &u32| Some(self.links[id as usize].newer);
        std::iter::successors(Some(self.ends()), newer).skip(1).take(self.len)
    }

    fn ends(&self) -> u32 {
        self.links.len() as u32 - 1
    }
}
