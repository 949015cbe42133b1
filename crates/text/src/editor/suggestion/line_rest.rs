//! Ends a suggestion where it writes again what follows the cursor on its line.

use super::lines_below::{Line, rest_of_statement};
use super::nesting::{Effect, Nesting, Scanner};

#[derive(Clone)]
pub struct LineRest {
    /// The text after the cursor, which is not blank.
    rest: String,
    /// The first bracket or quote in `rest` that closes one from before the cursor.
    closer: Option<char>,
    /// How many of its kind the line opens and the file never closes, which the suggestion may close.
    unclosed: usize,
    scanner: Scanner,
    /// What opens and closes a tag or a type's arguments, if `rest` begins by closing one.
    angles: Option<[String; 2]>,
    /// How many of those the suggestion has open.
    open_angles: usize,
    /// The suggestion so far.
    text: String,
    /// How many bytes of `text` have been passed on.
    passed: usize,
    /// The places in `text` from which it equals the start of `rest`, and at which none of its own
    /// brackets was open.
    starts: Vec<usize>,
}

impl LineRest {
    /// `after` is all the text after the cursor, and begins with `rest`.
    pub fn new(line: &str, rest: &str, after: &str) -> Self {
        let nesting = Nesting::at_cursor(line, rest);
        let closers_in = |text: &str, mut nesting: Nesting| {
            let closing = nesting.read(text).filter(|&(_, effect)| effect == Effect::ClosesOuter);
            closing.map(|(character, _)| character).collect::<Vec<_>>()
        };
        let mut at_rest = nesting.clone();
        if closers_in(rest, nesting.clone()).is_empty() {
            // If `rest` does not close the cursor's string, the suggestion will, and `rest` is code.
            at_rest.leave_string();
        }
        let closer = closers_in(rest, at_rest.clone()).first().copied();
        let unclosed = closer.zip(rest_of_statement(after, Line::read(line).indent)).map(
            |(closer, statement)| {
                let closed =
                    closers_in(statement, at_rest).into_iter().filter(|&each| each == closer);
                nesting.count_open(closer).saturating_sub(closed.count())
            },
        );
        let tag = rest.strip_prefix("</").and_then(|tag| tag.split_once('>')).map(|(name, _)| name);
        Self {
            rest: rest.into(),
            closer,
            unclosed: unclosed.unwrap_or(0),
            scanner: Scanner::new(nesting),
            angles: (tag.map(|name| [format!("<{name}"), format!("</{name}")]))
                .or(rest.starts_with('>').then(|| ["<".into(), ">".into()])),
            open_angles: 0,
            text: String::new(),
            passed: 0,
            starts: Vec::new(),
        }
    }

    /// Adds to `out` what is no part of the rest, and says whether the suggestion has ended.
    pub fn push(&mut self, character: char, out: &mut String) -> bool {
        self.scanner.push(character);
        self.scan(false, out)
    }

    /// The text is over. Says whether it ended with a part of the rest.
    pub fn finish(&mut self, out: &mut String) -> bool {
        self.scan(true, out) || self.end_line(out)
    }

    fn scan(&mut self, is_final: bool, out: &mut String) -> bool {
        loop {
            let is_closed = !self.scanner.nesting.has_own_open() && self.open_angles == 0;
            let Some((character, effect)) = self.scanner.next(is_final) else { return false };
            if (character == '\n' && self.end_line(out))
                || self.read(character, effect, is_closed, out)
            {
                return true;
            }
        }
    }

    /// `is_closed` says that none of the suggestion's own brackets was open before `character`.
    fn read(&mut self, character: char, effect: Effect, is_closed: bool, out: &mut String) -> bool {
        let closes_same = effect == Effect::ClosesOuter && self.closer == Some(character);
        let is_doubled = closes_same && self.unclosed == 0;
        let is_needed = closes_same && !is_doubled;
        self.unclosed -= usize::from(is_needed);

        let at = self.text.len();
        self.text.push(character);
        if let Some([opening, closing]) = &self.angles {
            self.open_angles += usize::from(self.text.ends_with(opening));
            self.open_angles = self.open_angles.saturating_sub(self.text.ends_with(closing).into());
        }
        self.starts.extend((is_closed && !is_needed).then_some(at));
        self.starts.retain(|&start| self.rest.starts_with(&self.text[start..]));
        let unmatched = if is_doubled { at } else { self.text.len() };
        self.pass(self.starts.first().copied().unwrap_or(unmatched), out);
        is_doubled
    }

    /// A line of the suggestion is over. Says whether it ended with all of the rest.
    fn end_line(&mut self, out: &mut String) -> bool {
        let is_rest = self.text[self.passed..] == self.rest;
        if !is_rest {
            self.pass(self.text.len(), out);
        }
        self.starts.clear();
        is_rest
    }

    fn pass(&mut self, end: usize, out: &mut String) {
        *out += &self.text[self.passed..end];
        self.passed = end;
    }
}
