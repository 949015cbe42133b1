//! Identifiers, as the search sees them: each is known by its hash.

use std::hash::Hasher;

use fnv::FnvHasher;

pub type Word = u64;

const SHORTEST_WORD: usize = 3;
/// With these, a filter wrongly claims about one word in 200.
const BITS_PER_WORD: usize = 16;
const BITS_SET_PER_WORD: u64 = 4;

pub fn identifiers(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

pub fn words(text: &str) -> impl DoubleEndedIterator<Item = Word> {
    identifiers(text).filter(|word| word.len() >= SHORTEST_WORD).map(hash)
}

pub fn hash(word: &str) -> Word {
    let mut hasher = FnvHasher::default();
    hasher.write(word.as_bytes());
    hasher.finish()
}

/// A Bloom filter of a file's words. It takes two bytes for each different word.
pub struct WordFilter(Box<[u64]>);

impl WordFilter {
    pub fn new(text: &str) -> Self {
        let mut all: Vec<Word> = words(text).collect();
        all.sort_unstable();
        all.dedup();
        let mut filter = Self(vec![0; (all.len() * BITS_PER_WORD).div_ceil(64).max(1)].into());
        for word in all {
            let (index, bits) = filter.place_of(word);
            filter.0[index] |= bits;
        }
        filter
    }

    pub fn contains(&self, word: Word) -> bool {
        let (index, bits) = self.place_of(word);
        self.0[index] & bits == bits
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.0)
    }

    /// All of a word's bits lie in one integer, so that a look-up reads memory once.
    fn place_of(&self, word: Word) -> (usize, u64) {
        let mixed = (word ^ word >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits =
            (0..BITS_SET_PER_WORD).fold(0, |bits, n| bits | 1 << (mixed >> (8 + 6 * n) & 63));
        ((((mixed >> 32) * self.0.len() as u64) >> 32) as usize, bits)
    }
}
