//! Ends a suggestion where it writes again what follows the cursor on its line.

use super::nesting::{Closes, Nesting};

#[derive(Clone)]
pub struct LineRest {
    /// The text after the cursor, which is not blank.
    rest: String,
    /// The first bracket in `rest` that closes one from before the cursor.
    closer: Option<char>,
    /// How many brackets the line has left open, which the suggestion may close.
    unclosed: usize,
    /// Whether the suggestion is still in the string that the cursor is in, and `rest` closes it.
    in_closed_string: bool,
    nesting: Nesting,
    /// The end of the suggestion, for as long as it may be the start of `rest`.
    held: String,
    /// The offsets in `held` at which the suggestion had nothing left to close.
    starts: Vec<usize>,
}

impl LineRest {
    pub fn new(line: &str, rest: &str) -> Self {
        let before = Nesting::after(line);
        let (opened, nesting) = (before.depth, before.afresh());
        let mut trial = nesting.clone();
        let in_closed_string = nesting.quote.is_some()
            && rest.chars().any(|character| trial.push(character) == Some(Closes::String));
        // If `rest` does not close the cursor's string, the suggestion will, and `rest` is code.
        let mut after = if in_closed_string { nesting.clone() } else { Nesting::default() };
        let closes = |&character: &char| after.push(character) == Some(Closes::OuterBracket);
        let closers: Vec<char> = rest.chars().filter(closes).collect();
        Self {
            rest: rest.into(),
            closer: closers.first().copied(),
            unclosed: opened.saturating_sub(closers.len()),
            in_closed_string,
            nesting,
            held: String::new(),
            starts: Vec::new(),
        }
    }

    /// Adds to `out` what is no part of the rest, and says whether the suggestion has ended.
    pub fn push(&mut self, character: char, out: &mut String) -> bool {
        if character == '\n' && self.finish(out) {
            return true;
        }
        let in_own_string = self.nesting.quote.is_some() && !self.in_closed_string;
        let mut may_start = self.nesting.depth == 0 && !in_own_string;
        let is_doubled = match self.nesting.push(character) {
            Some(Closes::OuterBracket) if self.unclosed > 0 => {
                (self.unclosed, may_start) = (self.unclosed - 1, false);
                false
            }
            Some(Closes::OuterBracket) => self.closer == Some(character),
            Some(Closes::String) => self.in_closed_string,
            None => false,
        };
        self.in_closed_string &= character != '\n';

        self.starts.extend(may_start.then_some(self.held.len()));
        self.held.push(character);
        self.starts.retain(|&start| self.rest.starts_with(&self.held[start..]));
        let unmatched = self.held.len() - if is_doubled { character.len_utf8() } else { 0 };
        let certain = self.starts.first().copied().unwrap_or(unmatched);
        out.extend(self.held.drain(..certain));
        self.starts.iter_mut().for_each(|start| *start -= certain);
        is_doubled
    }

    /// A line of the suggestion is over. Says whether it ended with all of the rest.
    pub fn finish(&mut self, out: &mut String) -> bool {
        let is_rest = self.held == self.rest;
        out.extend(self.held.drain(..).filter(|_| !is_rest));
        self.starts.clear();
        is_rest
    }
}
