//! Follows brackets and strings through code in any language, by the habits that most share.

use super::CLOSERS;

#[derive(Clone, Default)]
pub struct Nesting {
    /// How many brackets are open.
    pub depth: usize,
    /// The quote that began the present string. No string outlasts its line.
    pub quote: Option<char>,
    is_escaped: bool,
    /// The word or the sign before the next character.
    previous: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Closes {
    /// A bracket that was opened before the text began.
    OuterBracket,
    String,
}

impl Nesting {
    pub fn after(text: &str) -> Self {
        let mut nesting = Self::default();
        for character in text.chars() {
            nesting.push(character);
        }
        nesting
    }

    /// The same place as the start of another text, which has opened no bracket.
    pub fn afresh(self) -> Self {
        Self { depth: 0, ..self }
    }

    pub fn push(&mut self, character: char) -> Option<Closes> {
        let is_escaped = std::mem::take(&mut self.is_escaped);
        let mut closes = None;
        match (self.quote, character) {
            (_, '\n') => self.quote = None,
            _ if is_escaped => {}
            (_, '\\') => self.is_escaped = true,
            (Some(quote), _) if character == quote => {
                (self.quote, closes) = (None, Some(Closes::String));
            }
            (Some(_), _) => {}
            (None, '\'') if self.is_apostrophe_next() => {}
            (None, '"' | '\'' | '`') => self.quote = Some(character),
            (None, '(' | '[' | '{') => self.depth += 1,
            (None, _) if !CLOSERS.contains(&character) => {}
            (None, _) if self.depth == 0 => closes = Some(Closes::OuterBracket),
            (None, _) => self.depth -= 1,
        }
        if !(character.is_alphanumeric() && self.previous.ends_with(char::is_alphanumeric)) {
            self.previous.clear();
        }
        self.previous.push(character);
        closes
    }

    /// It is in `don't` and in `&'a`, but not in `f'{x}'`.
    fn is_apostrophe_next(&self) -> bool {
        let word = &self.previous;
        let is_string_prefix = word.len() <= 2 && word.chars().all(|c| "bfruBFRUL".contains(c));
        !is_string_prefix && word.ends_with(|c: char| c.is_alphanumeric() || c == '&' || c == '<')
    }
}
