//! A cache of compiled grammars, since an agent sends the same tools on every turn.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ring::digest::{Context, SHA256};
use wingbeat_core::{CompiledGrammar, Error};

/// A cached grammar also counts against the working memory.
const CACHE_BYTES: usize = 48 << 20;
const ENTRY_BYTES: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

impl Key {
    pub fn new(salt: &[u8], source: &str) -> Self {
        let mut hash = Context::new(&SHA256);
        for part in [&salt.len().to_le_bytes(), salt, source.as_bytes()] {
            hash.update(part);
        }
        Self(hash.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }
}

/// `Ok(None)` means that the source is known to compile, but the result was not kept.
type Outcome = Result<Option<Arc<CompiledGrammar>>, Error>;

/// The least recently used entries are evicted first.
#[derive(Default)]
pub struct Cache {
    /// Each entry has the logical time of its last use.
    entries: HashMap<Key, (Outcome, u64)>,
    by_use: BTreeMap<u64, Key>,
    uses: u64,
    bytes: usize,
}

impl Cache {
    pub fn grammar(&mut self, key: Key) -> Option<Result<Arc<CompiledGrammar>, Error>> {
        self.get(key)?.transpose()
    }

    pub fn refusal(&mut self, key: Key) -> Option<Option<Error>> {
        self.get(key).map(Result::err)
    }

    pub fn keep_grammar(&mut self, key: Key, result: Result<Arc<CompiledGrammar>, Error>) {
        self.insert(key, result.map(Some));
    }

    pub fn keep_refusal(&mut self, key: Key, refusal: Option<Error>) {
        self.insert(key, refusal.map_or(Ok(None), Err));
    }

    fn get(&mut self, key: Key) -> Option<Outcome> {
        let outcome = self.remove(key)?;
        self.insert(key, outcome.clone());
        Some(outcome)
    }

    fn insert(&mut self, key: Key, outcome: Outcome) {
        self.remove(key);
        if bytes(&outcome) > CACHE_BYTES {
            return;
        }
        self.uses += 1;
        self.bytes += bytes(&outcome);
        self.entries.insert(key, (outcome, self.uses));
        self.by_use.insert(self.uses, key);
        while self.bytes > CACHE_BYTES
            && let Some((_, oldest)) = self.by_use.pop_first()
        {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, key: Key) -> Option<Outcome> {
        let (outcome, last_use) = self.entries.remove(&key)?;
        self.by_use.remove(&last_use);
        self.bytes -= bytes(&outcome);
        Some(outcome)
    }
}

fn bytes(outcome: &Outcome) -> usize {
    ENTRY_BYTES + outcome.iter().flatten().map(|grammar| grammar.bytes()).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_entry_is_evicted() {
        let (mut cache, key) = (Cache::default(), |index: usize| Key::new(b"", &index.to_string()));
        for index in 0..=CACHE_BYTES / ENTRY_BYTES {
            cache.keep_refusal(key(index), None);
            assert_eq!(cache.refusal(key(0)), Some(None));
        }
        assert_eq!([1, 2].map(|index| cache.refusal(key(index)).is_some()), [false, true]);
    }
}
