//! Ends a suggestion where the rest of it could not be accepted.
//!
//! Each rule reads a character at a time, and holds back what it may yet cut. So no split of the
//! text changes the result.

mod block;
mod closer_below;
mod keywords;
mod line_rest;
mod lines_below;
pub mod nesting;
mod repeats;
mod stray_markers;
mod stutter;

pub use block::{Block, BlockRule};
use closer_below::CloserBelow;
use line_rest::LineRest;
use lines_below::identifying_lines;
use repeats::Repeats;
use stray_markers::StrayMarkers;
use stutter::Stutter;

use super::cuts::{boundary, last_bytes};
use super::next_edit::SWEEP_CURSOR;
use crate::{Cursor, Cut};

/// Of a longer line, the rules see only this much on each side of the cursor.
pub const LINE_BYTES: usize = 512;
/// Brackets are counted at most this far above and below the cursor.
const STATEMENT_BYTES: usize = 8 << 10;
pub const CLOSERS: [char; 3] = [')', ']', '}'];

/// The default has no rule, and passes all text.
#[derive(Clone, Default)]
pub struct Suggestion(Vec<Rule>);

#[derive(Clone)]
enum Rule {
    Block(Block),
    StrayMarkers(StrayMarkers),
    LineRest(LineRest),
    Repeats(Repeats),
    CloserBelow(CloserBelow),
    Stutter(Stutter),
}

impl Suggestion {
    /// A suggestion that ends with its `block`, if there is one, and nowhere else.
    pub fn within(block: Option<Block>) -> Self {
        Self(block.map(Rule::Block).into_iter().collect())
    }

    /// A rewritten window leaves out Sweep's cursor, which its clients would write into the file.
    pub fn of_next_edit() -> Self {
        Self(vec![Rule::StrayMarkers(StrayMarkers::dropping(SWEEP_CURSOR))])
    }

    /// Adds the rules that end it where it would repeat the file at `cursor`, or repeat itself.
    pub fn fitted_to(mut self, cursor: &Cursor) -> Self {
        let line = last_bytes(cursor.line(), LINE_BYTES);
        let after = cursor.after.as_deref().unwrap_or_default();
        let (rest, below) = match cursor.next_line_indent {
            Some(_) => ("", after),
            None => after.split_once('\n').unwrap_or((after, "")),
        };
        let rest = rest[..boundary(rest, LINE_BYTES)].trim_end();
        self.0.push(Rule::StrayMarkers(StrayMarkers::new([&cursor.before, after])));
        if !rest.is_empty() {
            self.0.push(Rule::LineRest(LineRest::new(line, rest, after)));
        }
        // Before the rest of a line, the lines below are not what comes next.
        let below = if rest.is_empty() { below } else { "" };
        let lines_below = identifying_lines(cursor, below);
        self.0.push(Rule::Repeats(Repeats::new(line, &lines_below)));
        let above = last_bytes(&cursor.before, STATEMENT_BYTES);
        let closer =
            lines_below.first().and_then(|next| CloserBelow::new(above, below, next.indent));
        self.0.extend(closer.map(Rule::CloserBelow));
        self.0.push(Rule::Stutter(Stutter::default()));
        self
    }

    /// Gives the text that is now certain, and whether the suggestion has ended with it. `is_last`
    /// says that no more will come.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, Option<Cut>) {
        let (mut text, mut cut) = (text.to_owned(), None);
        for rule in &mut self.0 {
            let mut passed = String::new();
            let is_over = is_last || cut.is_some();
            if rule.push(&text, &mut passed) || (is_over && rule.finish(&mut passed)) {
                cut = Some(if matches!(rule, Rule::Block(_)) { Cut::BlockEnd } else { Cut::Unfit });
            }
            text = passed;
        }
        (text, cut)
    }
}

impl Rule {
    /// Adds to `out` what the rule has passed, and says whether it ends the suggestion.
    fn push(&mut self, text: &str, out: &mut String) -> bool {
        match self {
            Self::Block(rule) => rule.push(text, out),
            Self::StrayMarkers(rule) => rule.push(text, out),
            Self::LineRest(rule) => text.chars().any(|character| rule.push(character, out)),
            Self::Repeats(rule) => text.chars().any(|character| rule.push(character, out)),
            Self::CloserBelow(rule) => text.chars().any(|character| rule.push(character, out)),
            Self::Stutter(rule) => text.chars().any(|character| rule.push(character, out)),
        }
    }

    /// The same for what it has held back, once the text is over.
    fn finish(&mut self, out: &mut String) -> bool {
        match self {
            Self::Block(rule) => rule.finish(out),
            Self::StrayMarkers(rule) => rule.finish(out),
            Self::LineRest(rule) => rule.finish(out),
            Self::Repeats(rule) => rule.finish(out),
            Self::CloserBelow(rule) => rule.finish(out),
            Self::Stutter(rule) => rule.finish(out),
        }
    }
}
