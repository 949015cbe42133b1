//! Ends a suggestion where it writes again what follows the cursor on its line.

use super::nesting::Nesting;

#[derive(Clone)]
pub struct LineRest {
    /// The text after the cursor, which is not blank.
    rest: String,
    /// The first bracket or quote in `rest` that closes one from before the cursor.
    closer: Option<char>,
    /// How many of its kind the line has left open, which the suggestion may close.
    unclosed: usize,
    nesting: Nesting,
    /// What opens and closes a tag or a type's arguments, if `rest` begins by closing one.
    angles: Option<[String; 2]>,
    /// How many of those the suggestion has open.
    open_angles: usize,
    /// The suggestion so far, and how much of it is passed on.
    text: String,
    passed: usize,
    /// The places from which it spells the start of `rest`, with nothing of its own left open.
    starts: Vec<usize>,
}

impl LineRest {
    pub fn new(line: &str, rest: &str) -> Self {
        let nesting = Nesting::after(line);
        let closers_from =
            |mut nesting: Nesting| rest.chars().filter(|&c| nesting.push(c)).collect::<Vec<_>>();
        let mut closers = closers_from(nesting.clone());
        if closers.is_empty() {
            // If `rest` does not close the cursor's string, the suggestion will, and `rest` is code.
            let mut outside = nesting.clone();
            outside.leave_string();
            closers = closers_from(outside);
        }
        let closer = closers.first().copied();
        let closed = closers.iter().filter(|&&each| Some(each) == closer).count();
        let tag = rest.strip_prefix("</").and_then(|tag| tag.split_once('>')).map(|(name, _)| name);
        Self {
            rest: rest.into(),
            closer,
            unclosed: closer.map_or(0, |closer| nesting.count_open(closer).saturating_sub(closed)),
            nesting,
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
        if character == '\n' && self.finish(out) {
            return true;
        }
        let is_closed = !self.nesting.has_own_open() && self.open_angles == 0;
        let closes_same = self.nesting.push(character) && self.closer == Some(character);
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
    pub fn finish(&mut self, out: &mut String) -> bool {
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
