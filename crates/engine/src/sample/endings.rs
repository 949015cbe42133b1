//! Finds which of a set of token sequences ("words") are suffixes of a text. Lookups use binary
//! search, so their time hardly grows with the number of words.

#[derive(Default)]
pub struct Endings<T> {
    /// Each word is stored reversed, with its value. The list is sorted by the reversed words.
    sorted: Vec<(Vec<u32>, T)>,
}

impl<T> Endings<T> {
    pub fn new<'a>(words: impl Iterator<Item = (&'a [u32], T)>) -> Self {
        let backwards = words.map(|(word, value)| (word.iter().rev().copied().collect(), value));
        let mut sorted: Vec<(Vec<u32>, T)> = backwards.collect();
        sorted.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        Self { sorted }
    }

    pub fn is_empty(&self) -> bool {
        self.sorted.is_empty()
    }

    /// The values of the words that `text` ends with. No word may be empty.
    pub fn of<'a>(&'a self, text: &'a [u32]) -> impl Iterator<Item = &'a T> {
        // These words agree with the text so far, and have more tokens to match.
        let mut open = &self.sorted[..];
        let by_length = text.iter().rev().enumerate().map_while(move |(depth, &token)| {
            let rest = &open[open.partition_point(|(word, _)| word[depth] < token)..];
            let alike = &rest[..rest.partition_point(|(word, _)| word[depth] == token)];
            let whole;
            (whole, open) =
                alike.split_at(alike.partition_point(|(word, _)| word.len() == depth + 1));
            (!alike.is_empty()).then_some(whole)
        });
        by_length.flatten().map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_a_scan_of_every_word_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut tokens = |least| (0..random.usize(least..7)).map(|_| random.u32(..3)).collect();
        let words: Vec<Vec<u32>> = (0..300).map(|_| tokens(1)).collect();
        let endings = Endings::new(words.iter().map(|word| &word[..]).zip(0..));
        for _ in 0..500 {
            let text: Vec<u32> = tokens(0);
            let mut found: Vec<usize> = endings.of(&text).copied().collect();
            found.sort_unstable();
            let scanned = (0..words.len()).filter(|&index| text.ends_with(&words[index]));
            assert_eq!(found, scanned.collect::<Vec<_>>(), "{text:?}");
        }
    }
}
