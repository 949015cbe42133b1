//! The pool of KV pages, which is also the prefix cache.
//!
//! Pages whose keys and values have been written form a tree, in which each path from a root is a
//! cached prefix. Full pages are shared. A partly matching page is copied, so no sequence ever
//! writes to a slot that another one reads. A device runs steps in order, so a page can be
//! reallocated while an earlier step still uses it.

mod table;

pub use table::PageTable;
use wingbeat_core::Logprobs;
use wingbeat_device::Capacity;

use super::lru::Lru;
use super::states::StatePool;
use super::windows::WindowPool;

/// The most tokens in a cached continuation.
const CONTINUATION_TOKENS: usize = 96;
/// The most sibling pages that are compared to find the newest one.
const CONTINUATION_BRANCHES: usize = 256;

pub struct PagePool {
    page_tokens: usize,
    /// A logical clock that counts the writes to pages.
    clock: u64,
    pages: Vec<Page>,
    /// The first pages of the cached prefixes, sorted in the same way as `Page::children`.
    roots: Vec<u32>,
    /// This is used as a stack, so that the device touches as little memory as possible.
    free: Vec<u32>,
    /// The pages in the tree that no page table references. Children are evicted before their
    /// parents, so the parent of a protected page is protected too.
    cached: Lru,
    states: Option<StatePool>,
    windows: Option<WindowPool>,
}

#[derive(Default)]
struct Page {
    references: usize,
    /// The tokens whose keys and values are written. The page is in the tree if there are any.
    tokens: Vec<u32>,
    written_at: u64,
    /// The cache salt, which only a root page has. Other pages could have an empty salt instead of
    /// `None`, but with AVX-512 `memcmp` is slow on empty slices, and a walk down the tree would
    /// compare several for each page.
    salt: Option<Vec<u8>>,
    parent: Option<u32>,
    /// These are sorted by [`Page::key`], so a binary search ends next to the longest match.
    children: Vec<u32>,
    /// The prompt log-probabilities of `tokens`. They may be known for only the first few.
    scores: Vec<Logprobs>,
}

/// A page's salt and tokens.
type Key<'a> = (Option<&'a [u8]>, &'a [u32]);

impl Page {
    fn key(&self) -> Key<'_> {
        (self.salt.as_deref(), &self.tokens)
    }

    /// Stores `scores`, but keeps an existing score that has at least as many top alternatives.
    fn keep_best<'a>(&mut self, scores: impl Iterator<Item = &'a Logprobs>) {
        for (slot, score) in scores.enumerate() {
            match self.scores.get_mut(slot) {
                Some(kept) if kept.top.len() < score.top.len() => kept.clone_from(score),
                Some(_) => {}
                None => self.scores.push(score.clone()),
            }
        }
    }
}

/// Tokens from position 0, and the salt under which they are cached.
#[derive(Clone, Copy)]
pub struct Prefix<'a> {
    pub salt: &'a [u8],
    pub tokens: &'a [u32],
}

/// The result of a prefix cache lookup. `computed` tokens of the prompt have cached keys and
/// values, and prefill can skip `reusable` tokens. The second number is smaller if a snapshot or a
/// window page is missing.
pub struct Match {
    pub computed: usize,
    pub reusable: usize,
}

/// The tokens that followed a prompt's cached prefix when that prefix was last computed. They are a
/// source of draft tokens.
#[derive(Default)]
pub struct CachedContinuation {
    /// How many of the prompt's tokens came before `tokens`.
    pub after: usize,
    pub tokens: Vec<u32>,
}

pub fn common_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl PagePool {
    pub fn new(
        Capacity { pages, page_tokens, states, windows, .. }: Capacity,
        prefix_cache: bool,
    ) -> Self {
        assert!(states.is_none() || windows.is_none(), "no model has both");
        Self {
            page_tokens,
            clock: 0,
            pages: (0..pages).map(|_| Page::default()).collect(),
            roots: Vec::new(),
            free: (0..pages as u32).rev().collect(),
            cached: Lru::new(pages, pages),
            states: states.map(|states| StatePool::new(states, page_tokens, prefix_cache)),
            windows: windows.map(|windows| WindowPool::new(windows, pages)),
        }
    }

    pub fn held_pages(&self) -> usize {
        self.pages.len() - self.available(true)
    }

    pub fn cached_pages(&self) -> usize {
        self.cached.len()
    }

    pub fn begin_step(&mut self) {
        self.states.iter_mut().for_each(StatePool::begin_step);
    }

    pub fn matched(&self, prefix: Prefix) -> Match {
        let computed = self.path(prefix).map(|(_, common)| common).sum();
        // Several pages may match equally far. Cutting the prefix here selects the same page as
        // `acquire` will.
        let prefix = Prefix { tokens: &prefix.tokens[..computed], ..prefix };
        let reusable = match (&self.states, &self.windows) {
            (Some(states), _) => states
                .furthest(self.path(prefix).map(|(id, _)| id), prefix)
                .map_or(0, |(_, reach)| reach),
            (_, Some(windows)) => {
                // Every token from `cached_from` to `end` has its window page.
                let (mut cached_from, mut end, mut reusable) = (0, 0, 0);
                for (id, common) in self.path(prefix) {
                    end += common;
                    cached_from = if windows.of(id).is_some() { cached_from } else { end };
                    reusable = if cached_from <= end.saturating_sub(windows.reach()) {
                        end
                    } else {
                        reusable
                    };
                }
                reusable
            }
            (None, None) => computed,
        };
        Match { computed, reusable }
    }

    /// The cached log-probabilities of `prefix`, up to the first token that has none. The token at
    /// position 0 has an empty placeholder.
    pub fn scores<'a>(&'a self, prefix: Prefix<'a>) -> impl Iterator<Item = &'a Logprobs> {
        let slots = self.path(prefix).flat_map(move |(id, common)| {
            (0..common).map(move |slot| self.pages[id as usize].scores.get(slot))
        });
        slots.map_while(|score| score)
    }

    /// The tokens that most recently followed the longest cached part of `prefix`.
    pub fn continuation(&self, prefix: Prefix) -> CachedContinuation {
        let Some((depth, (id, common))) = self.path(prefix).enumerate().last() else {
            return CachedContinuation::default();
        };
        let Page { salt, tokens, parent, .. } = &self.pages[id as usize];
        let (siblings, shared) = (self.children(*parent), &tokens[..common]);
        let rest = &siblings[self.sibling_index(siblings, (salt.as_deref(), shared))..];
        let alike = rest.partition_point(|&id| {
            let page = &self.pages[id as usize];
            page.salt == *salt && page.tokens.starts_with(shared)
        });
        let newest = |ids: &[u32]| {
            let pages = ids.iter().take(CONTINUATION_BRANCHES).map(|&id| &self.pages[id as usize]);
            pages.max_by_key(|page| page.written_at)
        };
        let pages = std::iter::successors(newest(&rest[..alike]), |page| newest(&page.children));
        let tokens = pages.flat_map(|page| &page.tokens).skip(common).take(CONTINUATION_TOKENS);
        CachedContinuation {
            after: depth * self.page_tokens + common,
            tokens: tokens.copied().collect(),
        }
    }

    /// Lets any request evict the entries that are now protected, and returns whether there were
    /// any.
    pub fn end_protection(&mut self) -> bool {
        self.cached.end_protection()
            | self.states.as_mut().is_some_and(StatePool::end_protection)
            | self.windows.as_mut().is_some_and(WindowPool::end_protection)
    }

    fn available(&self, to_editors: bool) -> usize {
        self.free.len() + self.cached.evictable(to_editors)
    }

    /// The pages that hold the longest cached part of `prefix`, each with its number of matching
    /// tokens.
    fn path<'a>(&'a self, prefix: Prefix<'a>) -> impl Iterator<Item = (u32, usize)> {
        let mut level = Some((&self.roots, Some(prefix.salt)));
        prefix.tokens.chunks(self.page_tokens).map_while(move |tokens| {
            let (siblings, salt) = level.take()?;
            let at = self.sibling_index(siblings, (salt, tokens));
            let beside = &siblings[at.saturating_sub(1)..siblings.len().min(at + 1)];
            let (id, page, common) = beside
                .iter()
                .map(|&id| (id, &self.pages[id as usize]))
                .filter(|(_, page)| page.salt.as_deref() == salt)
                .map(|(id, page)| (id, page, common_length(&page.tokens, tokens)))
                .max_by_key(|&(_, _, common)| common)?;
            level = (common == self.page_tokens).then_some((&page.children, None));
            (common > 0).then_some((id, common))
        })
    }

    /// The index of the first sibling whose key is not less than `key`.
    fn sibling_index(&self, siblings: &[u32], key: Key) -> usize {
        siblings.partition_point(|&id| self.pages[id as usize].key() < key)
    }

    fn children(&self, parent: Option<u32>) -> &[u32] {
        parent.map_or(&self.roots, |id| &self.pages[id as usize].children)
    }

    fn children_mut(&mut self, parent: Option<u32>) -> &mut Vec<u32> {
        parent.map_or(&mut self.roots, |id| &mut self.pages[id as usize].children)
    }

    /// Inserts a referenced page into the tree with these contents, and returns the page that the
    /// caller must use from now on. The same tokens always give the same keys and values, so a full
    /// page is replaced by its duplicate if the tree has one.
    fn link(&mut self, id: u32, parent: Option<u32>, key: Key) -> u32 {
        self.unlink(id);
        let at = self.sibling_index(self.children(parent), key);
        let (salt, tokens) = key;
        if let Some(&duplicate) = self.children(parent).get(at)
            && tokens.len() == self.page_tokens
            && self.pages[duplicate as usize].key() == key
        {
            self.windows.iter_mut().for_each(|windows| windows.move_reader(id, duplicate));
            self.hold(duplicate);
            self.unreference(id, false);
            return duplicate;
        }
        let page = &mut self.pages[id as usize];
        page.parent = parent;
        page.salt = salt.map(<[u8]>::to_vec);
        page.tokens.reserve_exact(self.page_tokens);
        page.tokens.extend_from_slice(tokens);
        self.children_mut(parent).insert(at, id);
        id
    }

    /// Takes a page out of the tree, if it is there.
    fn unlink(&mut self, id: u32) {
        let page = &self.pages[id as usize];
        if page.tokens.is_empty() {
            return;
        }
        assert!(page.children.is_empty(), "page {id} leaves the tree before its children");
        let (parent, siblings) = (page.parent, self.children(page.parent));
        let equals = self.sibling_index(siblings, page.key());
        let offset = siblings[equals..].iter().position(|&sibling| sibling == id);
        self.children_mut(parent).remove(equals + offset.expect("a page is under its parent"));
        let page = &mut self.pages[id as usize];
        page.tokens.clear();
        page.salt = None;
        self.states.iter_mut().for_each(|states| states.forget(id));
    }

    fn allocate(&mut self) -> u32 {
        let id = self.free.pop().or_else(|| self.cached.evict()).expect("a page is available");
        self.unlink(id);
        let page = &mut self.pages[id as usize];
        page.scores.clear();
        page.references = 1;
        self.cached.set_protected(id, false);
        id
    }

    fn hold(&mut self, id: u32) {
        if self.pages[id as usize].references == 0 {
            self.cached.remove(id);
        }
        self.pages[id as usize].references += 1;
    }

    fn unreference(&mut self, id: u32, keep: bool) {
        let page = &mut self.pages[id as usize];
        page.references -= 1;
        if page.references > 0 {
            return;
        }
        if !page.children.is_empty() || (keep && !page.tokens.is_empty()) {
            self.cached.push(id);
        } else {
            self.unlink(id);
            self.windows.iter_mut().for_each(|windows| windows.forget(id));
            self.free.push(id);
        }
    }

    /// Panics unless every page is either free, cached, or referenced by exactly these tables.
    #[cfg(test)]
    pub fn check<'a>(&self, tables: impl Iterator<Item = &'a PageTable> + Clone) {
        if let Some(states) = &self.states {
            states.check(tables.clone().filter_map(|table| table.state.as_ref()));
        }
        if let Some(windows) = &self.windows {
            windows.check(
                tables.clone().flat_map(|table| &table.pages()[table.window.clone()]).copied(),
            );
        }
        let mut references = vec![0; self.pages.len()];
        tables.flat_map(PageTable::pages).for_each(|&id| references[id as usize] += 1);
        let mut places: Vec<usize> = references.iter().map(|&count| count.min(1)).collect();
        for &id in &self.free {
            assert!(self.pages[id as usize].tokens.is_empty(), "free page {id} is in the tree");
            places[id as usize] += 1;
        }
        for id in self.cached.in_eviction_order() {
            let page = &self.pages[id as usize];
            let gone = |&child: &u32| places[child as usize] > references[child as usize];
            assert!(page.children.iter().all(gone), "page {id} would go before its children");
            assert!(!page.tokens.is_empty(), "cached page {id} is empty");
            places[id as usize] += 1;
        }
        for (id, page) in self.pages.iter().enumerate() {
            assert_eq!((page.references, places[id]), (references[id], 1), "page {id}");
            assert!(page.children.is_sorted_by_key(|&child| self.pages[child as usize].key()));
            assert!(page.tokens.is_empty() || self.children(page.parent).contains(&(id as u32)));
        }
    }
}
