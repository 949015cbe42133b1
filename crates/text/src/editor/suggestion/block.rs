//! Ends a suggestion where its block ends, judging by indentation and by how each line begins.

use super::CLOSERS;
use super::keywords::carries_on;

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
    /// The indentation of the file's next line. If it is `floor` or more, the file has more of the
    /// block below, so one statement is enough.
    next_indent: Option<usize>,
    /// Whether the file goes on with a closing bracket, which must not be suggested again.
    closed_below: bool,
    /// Whether the cursor's line has text, and the line after it has yet to be seen.
    on_header: bool,
    /// Whether the cursor's line has turned out to open a block.
    opened: bool,
    after_decorator: bool,
    /// Whether the cursor's line is one branch of several, as Ruby's `when` is. The next is left out.
    on_branch: bool,
    /// The last character, other than white space, that is known to be in the block.
    last_character: Option<char>,
    /// Whether braces are open whose lines are not indented, as a Go `switch` has its cases.
    in_flat_braces: bool,
    /// The start of a line that may or may not be in the block.
    line: Option<LineStart>,
    /// All that has come since the last text that is known to be in the block.
    held: String,
}

#[derive(Clone, Debug, Default)]
struct LineStart {
    indent: usize,
    /// The text after the indentation, so far.
    text: String,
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
            on_branch: is_branch(text),
            last_character: text.trim_end().chars().next_back(),
            line: (!has_text).then(|| LineStart { indent, text: String::new() }),
            ..Self::default()
        }
    }

    /// Adds to `out` what is inside the block, and says whether the block has ended.
    pub fn push(&mut self, text: &str, out: &mut String) -> bool {
        for character in text.chars() {
            if let Some(line) = &mut self.line {
                if line.text.is_empty() && matches!(character, ' ' | '\t' | '\n') {
                    line.indent += 1;
                } else {
                    line.text.push(character);
                    let must_wait =
                        self.floor == Some(line.indent) && carries_on(&line.text).is_none();
                    if !must_wait && self.judge_line(out) {
                        return true;
                    }
                }
            }
            if character == '\n' {
                self.line = Some(LineStart::default());
            } else if self.line.is_none() && !character.is_whitespace() {
                self.last_character = Some(character);
            }
            if self.line.is_some() { &mut self.held } else { &mut *out }.push(character);
        }
        false
    }

    /// The text is over. Says whether its last, unfinished line was outside the block.
    pub fn finish(&mut self, out: &mut String) -> bool {
        let unfinished = self.line.as_mut().filter(|line| !line.text.is_empty());
        let ended = unfinished.map(|line| line.text.push('\n')).is_some() && self.judge_line(out);
        out.extend(self.held.drain(..));
        ended
    }

    /// Says whether the line ends the block. If it does not, releases what was held.
    fn judge_line(&mut self, out: &mut String) -> bool {
        let LineStart { indent, text } = self.line.take().unwrap_or_default();
        let ends = self.floor.is_some_and(|floor| {
            self.opened |= self.on_header && indent > floor;
            indent < floor || (indent == floor && self.begins_unwanted_statement(floor, &text))
        });
        self.floor.get_or_insert(indent);
        self.on_header = false;
        self.after_decorator = text.starts_with('@');
        self.last_character = text.trim_end().chars().next_back();
        if ends {
            self.held.clear();
        }
        out.extend(self.held.drain(..));
        ends
    }

    /// `text` begins a line that is indented as far as the suggestion's first, which is `floor`.
    fn begins_unwanted_statement(&mut self, floor: usize, text: &str) -> bool {
        let is_closer = text.starts_with(CLOSERS);
        self.in_flat_braces =
            !is_closer && (self.in_flat_braces || self.last_character == Some('{'));
        let is_closed_below = self.closed_below && self.next_indent == Some(floor);
        let continues = (is_closer && !is_closed_below)
            || self.in_flat_braces
            || self.after_decorator
            || text.starts_with('{')
            || (carries_on(text) == Some(true) && !(self.on_branch && is_branch(text)));
        let one_is_enough = self.opened || self.next_indent.is_some_and(|next| next >= floor);
        one_is_enough && !continues
    }
}

fn is_branch(text: &str) -> bool {
    text.get(.."when ".len()).is_some_and(|start| start.eq_ignore_ascii_case("when "))
}
