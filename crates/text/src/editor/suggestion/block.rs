//! Ends a suggestion where its block ends, judging by indentation alone.

use super::CLOSERS;

/// Words that carry on a statement at its own indentation.
const CONTINUATIONS: [&str; 7] = ["else", "elif", "elsif", "except", "finally", "catch", "end"];
const LONGEST_CONTINUATION: usize = "finally".len();

#[derive(Clone, Copy, Debug)]
pub enum BlockRule {
    /// Copilot's: the block at the cursor. The next line of the file has this indentation.
    AtCursor { next_indent: usize },
    /// llama.cpp's: lines that are indented at least this far.
    AtLeast(usize),
}

#[derive(Clone, Debug, Default)]
pub struct Block {
    /// The indentation of the suggestion's first line, once known. Any less ends the block.
    floor: Option<usize>,
    /// From this `floor` on, the file has more of the block below, so one statement is enough.
    next_indent: Option<usize>,
    /// Whether the file goes on with a closing bracket, which must not be suggested again.
    closed_below: bool,
    /// Whether the cursor's line has text, and the line after it has yet to be seen.
    on_header: bool,
    /// Whether the cursor's line has turned out to open a block.
    opened: bool,
    after_decorator: bool,
    /// The start of a line whose fate is open.
    line: Option<LineStart>,
    /// All that has come since the last text that is known to be in the block.
    held: String,
}

#[derive(Clone, Debug, Default)]
struct LineStart {
    indent: usize,
    /// Its first word, or its first character if that is a sign.
    word: String,
}

impl Block {
    /// `line` is the current line up to the cursor, and `after` the text from there on.
    pub fn new(rule: BlockRule, line: &str, after: &str) -> Self {
        let next_indent = match rule {
            BlockRule::AtLeast(floor) => return Self { floor: Some(floor), ..Self::default() },
            BlockRule::AtCursor { next_indent } => Some(next_indent),
        };
        let text = line.trim_start_matches([' ', '\t']);
        let indent = line.len() - text.len();
        let has_text = !text.is_empty();
        Self {
            floor: has_text.then_some(indent),
            next_indent,
            closed_below: after.trim_start().starts_with(CLOSERS),
            on_header: has_text,
            after_decorator: text.starts_with('@'),
            line: (!has_text).then(|| LineStart { indent, word: String::new() }),
            ..Self::default()
        }
    }

    /// Adds to `out` what is inside the block, and says whether the block has ended.
    pub fn push(&mut self, text: &str, out: &mut String) -> bool {
        for character in text.chars() {
            if let Some(line) = &mut self.line {
                let in_word = character.is_alphanumeric() || character == '_';
                let blank = matches!(character, ' ' | '\t' | '\n');
                if line.word.is_empty() && blank {
                    line.indent += 1;
                } else {
                    if in_word || line.word.is_empty() {
                        line.word.push(character);
                    }
                    let word_matters = self.floor == Some(line.indent);
                    let unfinished = in_word && line.word.len() <= LONGEST_CONTINUATION;
                    if !(word_matters && unfinished) && self.judge_line(out) {
                        return true;
                    }
                }
            }
            if character == '\n' {
                self.line = Some(LineStart::default());
            }
            if self.line.is_some() { &mut self.held } else { &mut *out }.push(character);
        }
        false
    }

    /// The text is over. Says whether its last, unfinished line was outside the block.
    pub fn finish(&mut self, out: &mut String) -> bool {
        let ended = self.line.as_ref().is_some_and(|l| !l.word.is_empty()) && self.judge_line(out);
        out.extend(self.held.drain(..));
        ended
    }

    /// Says whether the line ends the block. If it does not, releases what was held.
    fn judge_line(&mut self, out: &mut String) -> bool {
        let LineStart { indent, word } = self.line.take().unwrap_or_default();
        let ends = self.floor.is_some_and(|floor| {
            self.opened |= self.on_header && indent > floor;
            let one_statement = self.opened || self.next_indent.is_some_and(|next| next >= floor);
            let closes = word.starts_with(CLOSERS)
                && !(self.closed_below && self.next_indent == Some(indent));
            let continues =
                closes || self.after_decorator || word == "{" || CONTINUATIONS.contains(&&*word);
            indent < floor || (indent == floor && one_statement && !continues)
        });
        self.floor.get_or_insert(indent);
        self.on_header = false;
        self.after_decorator = word == "@";
        if ends {
            self.held.clear();
        }
        out.extend(self.held.drain(..));
        ends
    }
}
