//! Ends a suggestion before it closes a bracket that the file closes on the next line.
//!
//! The suggestion may close that bracket if it opens another on the same line, as `} else {` does.

use super::lines_below::{Line, rest_of_statement};
use super::nesting::{Effect, Nesting, Scanner, opener_of};

#[derive(Clone)]
pub struct CloserBelow {
    /// The bracket with which the file's next line begins.
    closer: char,
    /// How many more brackets of that kind the suggestion may close. Below 0, one is doubled.
    spare: isize,
    scanner: Scanner,
    /// White space, and any text from a doubled bracket on.
    held: String,
}

impl CloserBelow {
    /// `before` ends at the cursor, and `below` begins on the next line. Returns `None` unless the
    /// first text in `below`, which is indented by `level`, is a closing bracket.
    pub fn new(before: &str, below: &str, mut level: usize) -> Option<Self> {
        let below = below.trim_start();
        let closer = below.chars().next()?;
        let opener = opener_of(closer)?;
        // The bracket was opened on a line that is indented no further than the one that closes it.
        let opening = from_last_line(before, |line| {
            line.contains(opener) && Line::read(line).indent <= level
        });
        // In Lisp a closer's indentation says nothing, so the whole top-level form is counted.
        let is_lisp = opening.is_some_and(|text| text.trim_start().starts_with('('));
        let form = from_last_line(before, |line| line.starts_with('(')).filter(|_| is_lisp);
        level = if form.is_some() { 0 } else { level };

        let above = form.or(opening).unwrap_or(before);
        let open =
            Nesting::default().read(above).fold(0, |open, read| 0.max(open + change(closer, read)));
        // A statement that is too long to read is taken to close all that it opens.
        let statement = rest_of_statement(below, level);
        let (mut depth, mut closed) = (0, if statement.is_some() { 0 } else { open });
        for read in Nesting::default().read(statement.unwrap_or_default()) {
            depth += change(closer, read);
            closed = closed.max(-depth);
        }
        let line = before.rsplit('\n').next().unwrap_or_default();
        Some(Self {
            closer,
            spare: if opening.is_some() { 0.max(open - closed) } else { open },
            scanner: Scanner::new(Nesting::at_cursor(line, "")),
            held: String::new(),
        })
    }

    /// Adds to `out` the text that can stay, and says whether the suggestion has ended.
    pub fn push(&mut self, character: char, out: &mut String) -> bool {
        self.scanner.push(character);
        self.scan(false, out)
    }

    /// The text is over. Says whether it ended with a doubled bracket.
    pub fn finish(&mut self, out: &mut String) -> bool {
        let is_doubled = self.scan(true, out) || self.spare < 0;
        out.extend(self.held.drain(..).filter(|_| !is_doubled));
        is_doubled
    }

    fn scan(&mut self, is_final: bool, out: &mut String) -> bool {
        while let Some(read @ (character, _)) = self.scanner.next(is_final) {
            self.spare += change(self.closer, read);
            self.held.push(character);
            if self.spare < 0 && character == '\n' {
                return true;
            }
            if self.spare >= 0 && !character.is_whitespace() {
                out.extend(self.held.drain(..));
            }
        }
        false
    }
}

/// `text` from the start of its last line that passes `test`.
fn from_last_line(text: &str, test: impl Fn(&str) -> bool) -> Option<&str> {
    let mut start = text.len();
    let is_found = text.split_inclusive('\n').rev().any(|line| {
        start -= line.len();
        test(line)
    });
    is_found.then(|| &text[start..])
}

/// How a character changes the number of open brackets of `closer`'s kind.
fn change(closer: char, (character, effect): (char, Effect)) -> isize {
    match effect {
        Effect::Opens(kind) => (kind == closer).into(),
        Effect::ClosesOwn | Effect::ClosesOuter => -isize::from(character == closer),
        Effect::None => 0,
    }
}
