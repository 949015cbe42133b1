//! Follows brackets and strings through code in any language, by the habits that most share.

use super::CLOSERS;

const QUOTES: [char; 3] = ['"', '\'', '`'];

#[derive(Clone, Default)]
pub struct Nesting {
    /// What is open, outermost first.
    frames: Vec<Frame>,
    /// How many of those were open before the text began.
    outer: usize,
    /// The brackets that the text has opened, less those that it has closed.
    pub balance: isize,
    is_escaped: bool,
    /// The word or the sign before the next character.
    previous: String,
    /// How many times in a row that sign has come.
    run: usize,
}

#[derive(Clone, Copy, Default)]
struct Frame {
    closer: char,
    is_triple: bool,
    /// Whether a bare `{` begins code in it, as in Python's `f"{x}"`.
    is_format: bool,
}

impl Frame {
    fn is_string(self) -> bool {
        QUOTES.contains(&self.closer)
    }
}

impl Nesting {
    /// The state of a text that begins after `line`.
    pub fn after(line: &str) -> Self {
        let mut nesting = Self::default();
        for character in line.chars() {
            nesting.push(character);
        }
        Self { outer: nesting.frames.len(), balance: 0, run: 0, ..nesting }
    }

    /// How many of the open brackets and strings `closer` would close.
    pub fn count_open(&self, closer: char) -> usize {
        self.frames.iter().filter(|frame| frame.closer == closer).count()
    }

    /// Whether the text has opened anything that it has yet to close.
    pub fn has_own_open(&self) -> bool {
        self.frames.len() > self.outer
    }

    pub fn leave_string(&mut self) {
        if self.frames.last().is_some_and(|frame| frame.is_string()) {
            self.close();
        }
    }

    /// Says whether `character` closes something that was opened before the text began.
    pub fn push(&mut self, character: char) -> bool {
        let is_escaped = std::mem::take(&mut self.is_escaped);
        self.run = if self.previous.ends_with(character) { self.run + 1 } else { 1 };
        let string = self.frames.last().copied().filter(|frame| frame.is_string());
        let mut closes_outer = false;
        match (string, character) {
            (_, '\n') => self.end_line(),
            _ if is_escaped => self.run = 0,
            (_, '\\') => self.is_escaped = true,
            (Some(string), _) if character == string.closer => {
                closes_outer = (!string.is_triple || self.run == 3) && self.close();
            }
            (Some(string), '{') if string.is_format || self.previous == "#" => self.open('}'),
            (Some(_), _) if self.previous != "$" || !"({".contains(character) => {}
            (_, '(') => self.open(')'),
            (_, '[') => self.open(']'),
            (_, '{') => self.open('}'),
            (_, '\'') if self.is_apostrophe_next() => {}
            _ if QUOTES.contains(&character) => self.open_string(character),
            _ if CLOSERS.contains(&character) => {
                self.balance -= 1;
                closes_outer = self.close();
            }
            _ => {}
        }
        if !(character.is_alphanumeric() && self.previous.ends_with(char::is_alphanumeric)) {
            self.previous.clear();
        }
        self.previous.push(character);
        closes_outer
    }

    fn open(&mut self, closer: char) {
        self.balance += 1;
        self.frames.push(Frame { closer, ..Frame::default() });
    }

    fn open_string(&mut self, quote: char) {
        let is_format = self.is_string_prefix() && self.previous.contains(['f', 'F']);
        let is_triple = self.run == 3;
        self.run *= usize::from(!is_triple);
        self.frames.push(Frame { closer: quote, is_triple, is_format });
    }

    fn close(&mut self) -> bool {
        let is_outer = !self.has_own_open();
        self.frames.pop();
        self.outer = self.outer.min(self.frames.len());
        is_outer
    }

    /// Only a string in triple quotes outlasts its line.
    fn end_line(&mut self) {
        while self.frames.last().is_some_and(|frame| frame.is_string() && !frame.is_triple) {
            self.close();
        }
    }

    fn is_string_prefix(&self) -> bool {
        self.previous.len() <= 2 && self.previous.chars().all(|c| "bfruBFRUL".contains(c))
    }

    /// It is in `don't` and in `&'a`, but not in `f'{x}'`.
    fn is_apostrophe_next(&self) -> bool {
        let follows_word =
            self.previous.ends_with(|c: char| c.is_alphanumeric() || "&<".contains(c));
        follows_word && !self.is_string_prefix()
    }
}
