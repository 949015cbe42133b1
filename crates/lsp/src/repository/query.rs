//! What to search for: the words near the cursor, and the names that the file imports.

use super::words::{Word, hash, identifiers, words};

/// A set of a query's words, with one bit for each.
pub type Matches = u64;

const LINES_ABOVE: usize = 12;
const LINES_BELOW: usize = 3;
/// Each line further from the cursor counts this much less.
const DECAY: f32 = 0.85;
const NEARBY_WORDS: usize = 44;
/// The rest of the query is filled with imported names, which count this much.
const IMPORT_WEIGHT: f32 = 0.15;
const IMPORT_KEYWORDS: [&str; 6] = ["import", "from", "use", "using", "include", "require"];
const IMPORT_LINES: usize = 200;

pub struct Query {
    /// There are at most as many as `Matches` has bits.
    pub terms: Vec<Term>,
    /// Every word of the file's import statements, sorted.
    imported: Vec<Word>,
}

pub struct Term {
    pub word: Word,
    pub weight: f32,
}

impl Query {
    /// `file` is the whole text, and the other two are what surrounds the cursor.
    pub fn new(file: &str, before: &str, after: &str) -> Self {
        let imported: Vec<Word> = import_lines(file).flat_map(identifiers).map(hash).collect();
        let mut query = Self { terms: Vec::new(), imported: imported.clone() };
        query.imported.sort_unstable();

        let has_text = |line: &&str| !line.trim().is_empty();
        let above = before.lines().rev().filter(has_text).take(LINES_ABOVE);
        for (distance, line) in (0..).zip(above) {
            query.add(words(line).rev(), DECAY.powi(distance), NEARBY_WORDS);
        }
        for (distance, line) in (4..).zip(after.lines().filter(has_text).take(LINES_BELOW)) {
            query.add(words(line), DECAY.powi(distance), NEARBY_WORDS);
        }
        // Imports of the project's own names usually come last.
        query.add(imported.into_iter().rev(), IMPORT_WEIGHT, Matches::BITS as usize);
        query
    }

    pub fn imports(&self, word: Word) -> bool {
        self.imported.binary_search(&word).is_ok()
    }

    pub fn matches(&self, has_word: impl Fn(Word) -> bool) -> Matches {
        let terms = self.terms.iter().enumerate();
        terms.fold(0, |matches, (bit, term)| matches | Matches::from(has_word(term.word)) << bit)
    }

    pub fn score(&self, matches: Matches) -> f32 {
        bits(matches).map(|bit| self.terms[bit].weight).sum()
    }

    fn add(&mut self, words: impl Iterator<Item = Word>, weight: f32, limit: usize) {
        for word in words {
            if self.terms.len() >= limit {
                return;
            }
            if self.terms.iter().all(|term| term.word != word) {
                self.terms.push(Term { word, weight });
            }
        }
    }
}

/// The index of each word in the set.
pub fn bits(mut matches: Matches) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (matches != 0).then(|| matches.trailing_zeros() as usize)?;
        matches &= matches - 1;
        Some(bit)
    })
}

/// The lines near the top that import something, with the lists in brackets that they open.
fn import_lines(file: &str) -> impl Iterator<Item = &str> {
    let mut is_in_list = false;
    file.lines().take(IMPORT_LINES).filter(|line| line.len() < 1000).filter(move |line| {
        let is_import = is_in_list
            || identifiers(line).take(1).any(|word| IMPORT_KEYWORDS.contains(&word))
            || line.contains("require(");
        is_in_list = is_import && line.trim_end().ends_with(['(', '{', ',']);
        is_import
    })
}
