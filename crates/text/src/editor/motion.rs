//! Reads from two cursors in a row what the user is doing, and predicts the cursor that comes next.
//!
//! A prediction only chooses what to compute ahead. A wrong one costs idle time and changes no answer.

use super::cuts::last_bytes;
use super::excerpt::{slide_down, with_lf};
use crate::Cursor;

/// Two places count as the same if this many lines beside them are equal.
const COMPARED_LINES: usize = 4;
/// A line that has not been typed yet is taken to be this long.
const NEXT_LINE_BYTES: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    /// The cursor went down one line. It kept its column, or else went to the line's end.
    Down {
        keeps_column: bool,
    },
    DeletedLine,
    /// The lines below the cursor are the same, so text was typed or taken back above them.
    Typed,
    /// The cursor is in another place.
    Jumped,
}

/// The lines around a cursor, without their line ends.
struct Lines<'a> {
    /// The nearest first.
    above: Vec<&'a str>,
    /// The cursor's line, before and after the cursor.
    left: &'a str,
    right: &'a str,
    below: Vec<&'a str>,
}

impl<'a> Lines<'a> {
    fn around(cursor: &'a Cursor) -> Self {
        let bare = |line: &'a str| line.trim_end_matches('\r');
        let mut above = cursor.before.rsplit('\n').map(bare);
        let mut below = cursor.after.as_deref().unwrap_or_default().split('\n').map(bare);
        Self {
            left: above.next().unwrap_or_default(),
            right: below.next().unwrap_or_default(),
            above: above.take(COMPARED_LINES + 1).collect(),
            below: below.take(COMPARED_LINES + 2).collect(),
        }
    }

    /// Whether the cursor's line and those below it begin with `lines`.
    fn goes_on_with(&self, lines: &[&str]) -> bool {
        lines.split_first().is_some_and(|(first, later)| {
            // llama.vim sends a blank line as an empty one.
            first.trim() == [self.left, self.right].concat().trim() && agree(later, &self.below)
        })
    }
}

fn agree(some: &[&str], others: &[&str]) -> bool {
    some.iter().take(COMPARED_LINES).eq(others.iter().take(COMPARED_LINES))
}

impl Motion {
    pub fn between(earlier: &Cursor, later: &Cursor) -> Self {
        let (was, is) = (Lines::around(earlier), Lines::around(later));
        let is_on_next_line = is.goes_on_with(&was.below);
        let has_gone_down = is.above.get(1..).is_some_and(|above| agree(above, &was.above));
        let after_next = was.below.get(1..).unwrap_or_default();
        if agree(&was.below, &is.below) {
            Self::Typed
        } else if (is_on_next_line && agree(&is.above, &was.above))
            || (!is_on_next_line && has_gone_down && is.goes_on_with(after_next))
        {
            Self::DeletedLine
        } else if is_on_next_line {
            let is_at_both_ends = was.right.is_empty() && is.right.is_empty();
            let columns = [was.left, is.left].map(|text| text.chars().count());
            Self::Down { keeps_column: columns[0] == columns[1] && !is_at_both_ends }
        } else {
            Self::Jumped
        }
    }

    /// The cursor that follows `cursor` if the user does the same again. After typing, that is a
    /// cursor on one more line, whose text is made up.
    pub fn repeated_at(self, cursor: &Cursor) -> Option<Cursor> {
        let (before, after) = (with_lf(&cursor.before), cursor.after.as_deref().map(with_lf));
        let left = cursor.line();
        let (before, after) = match self {
            Self::Jumped => return None,
            Self::Typed => {
                let line = last_bytes(&before, NEXT_LINE_BYTES).replace('\n', " ");
                (format!("{}\n{line}", slide_down(&before)), after)
            }
            Self::Down { keeps_column } => {
                let (right, below) = after.as_deref()?.split_once('\n')?;
                let line = below.lines().next()?;
                let column = line.char_indices().nth(left.chars().count()).filter(|_| keeps_column);
                let (passed, after) = below.split_at(column.map_or(line.len(), |(at, _)| at));
                (format!("{}{right}\n{passed}", slide_down(&before)), Some(after.into()))
            }
            Self::DeletedLine => {
                let (_, below) = after.as_deref()?.split_once('\n')?;
                // Some editors leave the cursor at the line's start, and some after its indentation.
                let text =
                    if left.is_empty() { below } else { below.trim_start_matches([' ', '\t']) };
                let above = &before[..before.rfind('\n').map_or(0, |at| at + 1)];
                ([above, &below[..below.len() - text.len()]].concat(), Some(text.into()))
            }
        };
        Some(Cursor { before, after, ..cursor.clone() })
    }
}
