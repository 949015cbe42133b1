//! Chooses the lines after the cursor's that a suggestion must write to be repeating the file.
//!
//! One statement is enough. But a new function may well begin with the same `@property` as the next
//! one, and a new item with the same `<li class="item">`.

use super::{CLOSERS, LINE_BYTES, STATEMENT_BYTES};
use crate::Cursor;
use crate::editor::cuts::boundary;

/// This many equal lines count as a repeat, even if each of them is a common one.
const MOST_LINES: usize = 6;

#[derive(Clone, Copy, PartialEq)]
pub struct Line<'a> {
    pub indent: usize,
    pub text: &'a str,
}

impl<'a> Line<'a> {
    /// `});` and `})` close the same, and so read the same.
    pub fn read(line: &'a str) -> Self {
        let line = &line[..boundary(line, LINE_BYTES)];
        let text = line.trim_start_matches([' ', '\t']);
        let (indent, text) = (line.len() - text.len(), text.trim_end());
        let ends: &[char] = if text.starts_with(CLOSERS) { &[';', ','] } else { &[] };
        Self { indent, text: text.trim_end_matches(ends) }
    }

    fn words(self) -> usize {
        let is_gap = |c: char| !(c.is_alphanumeric() || c == '_');
        self.text.split(is_gap).filter(|word| !word.is_empty()).count()
    }
}

/// The first line of `text`, and the later ones that belong to a statement which is indented by
/// `level`: those that are indented further, close a bracket at that level, or are in a docstring.
/// Returns `None` if the statement is too long to be read.
pub fn rest_of_statement(text: &str, level: usize) -> Option<&str> {
    let (mut end, mut quotes) = (0, 0);
    for line in text.split_inclusive('\n') {
        let Line { indent, text } = Line::read(line);
        let is_inside = indent + usize::from(text.starts_with(CLOSERS)) > level;
        let is_in_string = quotes % 2 == 1 && indent == 0;
        if !(end == 0 || text.is_empty() || is_inside || is_in_string) {
            break;
        }
        end += line.len();
        quotes += line.matches('"').count() - line.matches("\\\"").count();
        if end > STATEMENT_BYTES {
            return None;
        }
    }
    Some(&text[..end])
}

/// `below` begins on the line after the cursor's. Blank lines are left out.
pub fn identifying_lines<'a>(cursor: &Cursor, below: &'a str) -> Vec<Line<'a>> {
    let lines = below.lines().map(Line::read);
    let mut lines: Vec<_> = lines.filter(|line| !line.text.is_empty()).take(MOST_LINES).collect();
    let Some(first) = lines.first_mut() else { return lines };
    first.indent = cursor.next_line_indent.unwrap_or(first.indent);
    let (level, cursor_level) = (first.indent, Line::read(cursor.line()).indent);

    let mut words = 0;
    let settles = |&index: &usize| {
        let line = lines[index];
        let closes = line.text.starts_with(CLOSERS);
        if line.indent < level.max(cursor_level) || (closes && index == 0) {
            return true;
        }
        let opens = lines.get(index + 1).is_some_and(|next| next.indent > line.indent);
        let is_usual = line.text.starts_with('@')
            || line.text.starts_with("#[")
            || (opens && cursor.before.contains(line.text));
        words += if is_usual || line.indent > level { 0 } else { line.words() };
        words > 1
    };
    let count = (0..lines.len()).find(settles).map_or(lines.len(), |last| last + 1);
    lines.truncate(count);
    lines
}
