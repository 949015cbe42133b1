//! A place in one version of a document, for which a suggestion can be requested.

use std::sync::Arc;

use super::document::char_start;
use crate::protocol::{Encoding, Position};

/// How much of a long file is sent on each side of the cursor. The server cuts it further.
const BYTES_BEFORE: usize = 64 << 10;
const BYTES_AFTER: usize = 32 << 10;
/// The start of what is sent moves only in steps of this size, so that typing seldom changes it.
const START_STEP: usize = 16 << 10;

#[derive(Clone)]
pub struct Cursor {
    pub uri: Arc<str>,
    pub text: Arc<str>,
    pub offset: usize,
}

impl Cursor {
    /// The text before the cursor, or enough of it for any prompt.
    pub fn before(&self) -> &str {
        let start = self.offset.saturating_sub(BYTES_BEFORE) / START_STEP * START_STEP;
        &self.text[char_start(&self.text, start)..self.offset]
    }

    pub fn after(&self) -> &str {
        &self.text[self.offset..char_start(&self.text, self.offset + BYTES_AFTER)]
    }

    pub fn line_before(&self) -> &str {
        self.text[..self.offset].rsplit('\n').next().unwrap_or_default()
    }

    pub fn line_after(&self) -> &str {
        self.text[self.offset..].lines().next().unwrap_or_default()
    }

    pub fn line_number(&self) -> usize {
        memchr::memchr_iter(b'\n', &self.text.as_bytes()[..self.offset]).count()
    }

    pub fn position(&self, encoding: Encoding) -> Position {
        Position { line: self.line_number(), character: encoding.width(self.line_before()) }
    }

    /// Whether several lines are worth waiting for: on an empty line, or where a block opens.
    pub fn starts_a_block(&self) -> bool {
        let line = self.line_before().trim_start_matches('\u{feff}').trim_end();
        self.line_after().trim().is_empty() && (line.is_empty() || line.ends_with([':', '{']))
    }

    /// What has been typed since `earlier`, if that is the only difference between the two.
    pub fn typed_since(&self, earlier: &Self) -> Option<&str> {
        let typed = self.text[..self.offset].strip_prefix(&earlier.text[..earlier.offset])?;
        let has_same_rest = self.text[self.offset..] == earlier.text[earlier.offset..];
        (self.uri == earlier.uri && has_same_rest).then_some(typed)
    }

    /// The cursor as it would be after `text` had replaced all from `start` up to it.
    pub fn after_replacing(&self, start: usize, text: &str) -> Self {
        let before = [&self.text[..start.min(self.offset)], text].concat();
        let offset = before.len();
        Self { uri: self.uri.clone(), text: (before + &self.text[self.offset..]).into(), offset }
    }
}
