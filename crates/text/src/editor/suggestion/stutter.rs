//! Ends a suggestion that loops within one line.

use std::collections::VecDeque;

/// The longest repeated unit, or round, that is looked for, in characters.
const LONGEST_ROUND: usize = 64;
/// Text is held back once a whole round has come again, and at least this many characters.
const DOUBTFUL: usize = 8;
/// This many repeated characters are a loop. A line of dashes in a comment is shorter.
const LOOP: usize = 256;

#[derive(Clone, Default)]
pub struct Stutter {
    /// The line's last characters, the latest first.
    recent: VecDeque<char>,
    /// For each length of a round, how many of the last characters equal the one so far back.
    repeated: Vec<usize>,
    held: String,
}

impl Stutter {
    /// Adds to `out` what is no loop, and says whether the suggestion has ended.
    pub fn push(&mut self, character: char, out: &mut String) -> bool {
        if character == '\n' {
            self.recent.clear();
        }
        self.repeated.resize(self.recent.len(), 0);
        for (repeated, &earlier) in self.repeated.iter_mut().zip(&self.recent) {
            *repeated = if earlier == character { *repeated + 1 } else { 0 };
        }
        self.recent.push_front(character);
        self.recent.truncate(LONGEST_ROUND);
        self.held.push(character);
        if !(1..).zip(&self.repeated).any(|(round, &repeated)| repeated >= DOUBTFUL.max(round)) {
            self.finish(out);
        }
        self.repeated.iter().any(|&repeated| repeated >= LOOP)
    }

    /// The text is over before it was shown to loop.
    pub fn finish(&mut self, out: &mut String) -> bool {
        out.extend(self.held.drain(..));
        false
    }
}
