//! Follows brackets and strings through code in any language, by the conventions that most share.
//!
//! What a quote means can depend on the text after it. `'a'` is a string, but Lisp's `'a` and Rust's
//! `'a` are not, and SQL's `''` stands for one apostrophe. So a [`Scanner`] may wait for more text.

use super::{CLOSERS, LINE_BYTES};

const OPENERS: [char; 3] = ['(', '[', '{'];
pub const QUOTES: [char; 3] = ['"', '\'', '`'];

/// The brackets and strings that are open at a place in a text.
#[derive(Clone, Default)]
pub struct Nesting {
    /// Outermost first.
    frames: Vec<Frame>,
    /// How many of the frames were open at the cursor.
    outer: usize,
    /// The brackets that have been opened since the cursor, less those that have been closed.
    pub balance: isize,
    /// How many of the next characters mean nothing, because they are escaped or part of a quote.
    skipped: usize,
    /// The word or the symbol before the next character.
    previous: String,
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

/// What one character did.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    None,
    /// It opened a bracket or a string, which this character will close.
    Opens(char),
    /// It closed something that was opened after the cursor.
    ClosesOwn,
    /// It closed something that was open at the cursor, or that was never seen to open.
    ClosesOuter,
}

/// The text that is known to follow a character.
#[derive(Clone, Copy)]
struct Ahead<'a> {
    text: &'a str,
    /// Whether no more text will come.
    is_final: bool,
}

impl Ahead<'_> {
    /// Whether the character at `index` passes `test`, or `None` if it has not come yet.
    fn has(self, index: usize, test: impl Fn(char) -> bool) -> Option<bool> {
        self.text.chars().nth(index).map(test).or(self.is_final.then_some(false))
    }

    fn starts_with_two(self, quote: char) -> Option<bool> {
        Some(self.has(0, |next| next == quote)? && self.has(1, |next| next == quote)?)
    }

    /// Whether the apostrophe before this text is no end of a string that holds `content`.
    fn follows_stray_apostrophe(self, content: &str) -> Option<bool> {
        // It is inside a string of a quoted Lisp list, as in `'("a'" b)`.
        let is_quoted = content.starts_with('(') && content.matches('"').count() % 2 == 1;
        // It begins something itself, as in `'a 'b`, `'(a) '(b)` and `'static, c = ')'`.
        let may_begin_character = content.starts_with(is_word) && content.ends_with(' ');
        Some(
            is_quoted
                || self.has(0, |next| is_word(next) || next == '(')?
                || (may_begin_character
                    && self.has(0, |next| next != '\n')?
                    && self.has(1, |next| next == '\'')?),
        )
    }

    /// Whether this line closes a string that `quote` would open.
    fn closes(self, quote: char) -> Option<bool> {
        let mut characters = self.text.char_indices();
        while let Some((at, character)) = characters.next() {
            if character == '\n' || at > LINE_BYTES {
                return Some(false);
            }
            let rest = Self { text: &self.text[at + character.len_utf8()..], ..self };
            let is_quote = character == quote;
            if character == '\\' || (is_quote && rest.has(0, |next| next == quote)?) {
                characters.next();
            } else if is_quote {
                return Some(quote == '`' || !rest.follows_stray_apostrophe(&self.text[..at])?);
            }
        }
        self.is_final.then_some(false)
    }
}

impl Nesting {
    /// The state at a cursor that stands between `line` and `rest`.
    pub fn at_cursor(line: &str, rest: &str) -> Self {
        let mut nesting = Self::default();
        // The space stands for the missing text, so that `"""¦"""` is not read as six quotes in a row.
        nesting.read(&[line, " ", rest].concat()).take(line.chars().count()).for_each(drop);
        Self { outer: nesting.frames.len(), balance: 0, ..nesting }
    }

    /// Reads a whole text, and gives each character with its effect.
    pub fn read(&mut self, text: &str) -> impl Iterator<Item = (char, Effect)> {
        text.char_indices().filter_map(|(at, character)| {
            let ahead = Ahead { text: &text[at + character.len_utf8()..], is_final: true };
            Some((character, self.push(character, ahead)?))
        })
    }

    /// How many of the open brackets and strings `closer` would close.
    pub fn count_open(&self, closer: char) -> usize {
        self.frames.iter().filter(|frame| frame.closer == closer).count()
    }

    /// Whether anything that was opened after the cursor is still open.
    pub fn has_own_open(&self) -> bool {
        self.frames.len() > self.outer
    }

    pub fn leave_string(&mut self) {
        if self.frames.last().is_some_and(|frame| frame.is_string()) {
            self.close();
        }
    }

    /// Returns `None`, and changes nothing, if the effect depends on text that has not come yet.
    fn push(&mut self, character: char, ahead: Ahead) -> Option<Effect> {
        let string = self.frames.last().copied().filter(|frame| frame.is_string());
        let effect = match (string, character) {
            (_, '\n') => self.end_line(),
            _ if self.skipped > 0 => self.skip(self.skipped - 1),
            (_, '\\') => self.skip(1),
            (Some(string), _) if character == string.closer => self.end_string(string, ahead)?,
            (Some(string), '{') if string.is_format || self.previous == "#" => self.open('{'),
            (Some(_), _) if self.previous != "$" || !"({".contains(character) => Effect::None,
            _ if OPENERS.contains(&character) => self.open(character),
            _ if QUOTES.contains(&character) => self.open_string(character, ahead)?,
            _ if CLOSERS.contains(&character) => {
                self.balance -= 1;
                self.close()
            }
            _ => Effect::None,
        };
        if !(character.is_alphanumeric() && self.previous.ends_with(char::is_alphanumeric)) {
            self.previous.clear();
        }
        self.previous.push(character);
        Some(effect)
    }

    fn skip(&mut self, count: usize) -> Effect {
        self.skipped = count;
        Effect::None
    }

    fn open(&mut self, opener: char) -> Effect {
        let closer = CLOSERS[OPENERS.iter().position(|&each| each == opener).unwrap_or(0)];
        self.balance += 1;
        self.frames.push(Frame { closer, ..Frame::default() });
        Effect::Opens(closer)
    }

    fn open_string(&mut self, quote: char, ahead: Ahead) -> Option<Effect> {
        // These letters may come directly before a string, as in `f'{x}'`. In `don't` they do not.
        let is_prefix =
            self.previous.len() <= 2 && self.previous.chars().all(|c| "bfruBEFLNRU".contains(c));
        if quote == '\'' && self.previous.ends_with(char::is_alphanumeric) && !is_prefix {
            return Some(Effect::None);
        }
        // Four in a row are SQL's string of one apostrophe.
        let is_triple = ahead.starts_with_two(quote)? && !ahead.has(2, |next| next == quote)?;
        if !(is_triple || quote == '"' || ahead.closes(quote)?) {
            return Some(Effect::None);
        }
        let is_format = is_prefix && self.previous.contains(['f', 'F']);
        self.skipped = if is_triple { 2 } else { 0 };
        self.frames.push(Frame { closer: quote, is_triple, is_format });
        Some(Effect::Opens(quote))
    }

    /// Reads the string's own kind of quote inside it.
    fn end_string(&mut self, string: Frame, ahead: Ahead) -> Option<Effect> {
        let quote = string.closer;
        if string.is_triple {
            if !ahead.starts_with_two(quote)? {
                return Some(Effect::None);
            }
            self.skipped = 2;
        } else if ahead.has(0, |next| next == quote)? {
            return Some(self.skip(1));
        } else if quote == '\'' && ahead.has(0, is_word)? {
            return Some(Effect::None);
        }
        Some(self.close())
    }

    fn close(&mut self) -> Effect {
        let effect = if self.has_own_open() { Effect::ClosesOwn } else { Effect::ClosesOuter };
        self.frames.pop();
        self.outer = self.outer.min(self.frames.len());
        effect
    }

    /// Only a string in triple quotes outlasts its line.
    fn end_line(&mut self) -> Effect {
        while self.frames.last().is_some_and(|frame| frame.is_string() && !frame.is_triple) {
            self.close();
        }
        self.skip(0)
    }
}

/// Follows the nesting of a text that arrives one character at a time.
#[derive(Clone)]
pub struct Scanner {
    pub nesting: Nesting,
    /// The characters whose effect is not known yet.
    unread: String,
}

impl Scanner {
    pub fn new(nesting: Nesting) -> Self {
        Self { nesting, unread: String::new() }
    }

    pub fn push(&mut self, character: char) {
        self.unread.push(character);
    }

    /// The next character whose effect is certain. `is_final` says that no more will be pushed.
    pub fn next(&mut self, is_final: bool) -> Option<(char, Effect)> {
        let mut characters = self.unread.chars();
        let character = characters.next()?;
        let effect = self.nesting.push(character, Ahead { text: characters.as_str(), is_final })?;
        Some((self.unread.remove(0), effect))
    }
}

pub fn opener_of(closer: char) -> Option<char> {
    CLOSERS.iter().position(|&each| each == closer).map(|index| OPENERS[index])
}

pub fn is_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}
