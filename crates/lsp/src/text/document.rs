//! A file that is open in the editor, and the conversion of LSP's positions to byte offsets.

use std::path::PathBuf;
use std::sync::Arc;

use super::Cursor;
use crate::protocol::{Change, Encoding, Position, file_path};
use crate::repository::names_a_secret;

/// The pairs that an editor types together, leaving the cursor between them.
const PAIRS: [&str; 6] = ["()", "[]", "{}", "\"\"", "''", "``"];

pub struct Document {
    pub uri: Arc<str>,
    pub path: Option<PathBuf>,
    pub text: Arc<str>,
    /// Where the cursor was last reported or is thought to be.
    pub offset: usize,
    pub has_secret_name: bool,
    /// Whether the user has been told that this document is not sent.
    pub is_reported_as_secret: bool,
    /// Whether lines end with a carriage return alone. `text` then has line feeds in their place.
    /// In any other file a lone carriage return is ordinary text, as it is to the editors.
    has_cr_line_ends: bool,
}

impl Document {
    pub fn new(uri: &str, text: String) -> Self {
        let has_cr_line_ends = !text.contains('\n') && text.contains('\r');
        let text = if has_cr_line_ends { text.replace('\r', "\n") } else { text };
        // Until a cursor is known, the end is the best guess: its prompt begins as most others do.
        let offset = text.trim_end().len();
        Self {
            uri: uri.into(),
            path: file_path(uri),
            text: text.into(),
            offset,
            has_secret_name: names_a_secret(uri),
            is_reported_as_secret: false,
            has_cr_line_ends,
        }
    }

    pub fn cursor(&self) -> Cursor {
        Cursor { uri: self.uri.clone(), text: self.text.clone(), offset: self.offset }
    }

    /// Applies the changes in order, and guesses where the last one has left the cursor.
    pub fn apply(&mut self, changes: Vec<Change>, encoding: Encoding) {
        let mut text = self.text.to_string();
        for Change { range, text: mut new } in changes {
            if self.has_cr_line_ends {
                new = new.replace("\r\n", "\n").replace('\r', "\n");
            }
            let (start, end) = range.map_or((0, text.len()), |range| {
                (offset_of(&text, range.start, encoding), offset_of(&text, range.end, encoding))
            });
            let replaced = start.min(end)..start.max(end);
            self.offset = replaced.start + likely_cursor(&text[replaced.clone()], &new);
            text.replace_range(replaced, &new);
        }
        self.text = text.into();
    }
}

impl Encoding {
    pub fn width(self, text: &str) -> usize {
        match self {
            Self::Utf16 if !text.is_ascii() => text.chars().map(char::len_utf16).sum(),
            _ => text.len(),
        }
    }
}

/// A position beyond the end of its line or of the text means that end, and one inside a character
/// means the character's start. The place between CR and LF is kept, because Neovim has a cursor
/// there in a file with mixed line ends.
pub fn offset_of(text: &str, position: Position, encoding: Encoding) -> usize {
    let mut line_starts = memchr::memchr_iter(b'\n', text.as_bytes()).map(|at| at + 1);
    let start = match position.line.checked_sub(1) {
        Some(skipped) => line_starts.nth(skipped).unwrap_or(text.len()),
        None => 0,
    };
    let line = &text[start..line_starts.next().map_or(text.len(), |next| next - 1)];
    if position.character > encoding.width(line) {
        return start + line.strip_suffix('\r').unwrap_or(line).len();
    }
    if encoding == Encoding::Utf8 || line.is_ascii() {
        return start + char_start(line, position.character);
    }
    let mut width = 0;
    let beyond = line.char_indices().find(|(_, character)| {
        width += character.len_utf16();
        width > position.character
    });
    start + beyond.map_or(line.len(), |(at, _)| at)
}

/// The last character boundary at or before `at`.
pub fn char_start(text: &str, at: usize) -> usize {
    (0..=at.min(text.len())).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0)
}

/// Where the cursor probably is in `new`, just after that has replaced `old`. Some editors send
/// more than has changed, up to the whole file.
fn likely_cursor(old: &str, new: &str) -> usize {
    let is_same = |(one, other): &(u8, u8)| one == other;
    let start = char_start(new, old.bytes().zip(new.bytes()).take_while(is_same).count());
    let same_end = old[start..].bytes().rev().zip(new[start..].bytes().rev()).take_while(is_same);
    let inserted = &new[start..char_start(new, new.len() - same_end.count())];
    if PAIRS.contains(&inserted) {
        return start + 1;
    }
    // Enter makes an indented empty line, and may move a closing bracket or a line end below it.
    let up_to_last_line = inserted.rsplit_once('\n').map(|(lines, _)| lines.trim_end_matches('\r'));
    match up_to_last_line {
        Some(lines) if !lines.is_empty() && inserted.trim().is_empty() => start + lines.len(),
        _ => start + inserted.len(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Range;

    #[test]
    fn random_edits_give_the_editors_text_in_both_encodings() {
        let pieces = ["a", " ", "é", "漢", "😀", "\n", "\r\n", "\u{feff}", "\u{2028}", "\0"];
        let mut random = fastrand::Rng::with_seed(1);
        for encoding in [Encoding::Utf8, Encoding::Utf16] {
            let mut document = Document::new("untitled:1", String::new());
            let mut expected: Vec<&str> = Vec::new();
            for _ in 0..2000 {
                let start = random.usize(..=expected.len());
                let end = (start + random.usize(..4)).min(expected.len());
                let position = |index: usize| {
                    let before = expected[..index].concat();
                    let line = before.rsplit('\n').next().unwrap();
                    let character = match encoding {
                        Encoding::Utf8 => line.len(),
                        Encoding::Utf16 => line.encode_utf16().count(),
                    };
                    Position { line: before.matches('\n').count(), character }
                };
                let range = Some(Range { start: position(start), end: position(end) });
                let new: Vec<_> =
                    (0..random.usize(..4)).map(|_| random.choice(pieces).unwrap()).collect();
                document.apply(vec![Change { range, text: new.concat() }], encoding);
                expected.splice(start..end, new);
                assert_eq!(*document.text, expected.concat());
                let position = document.cursor().position(encoding);
                assert_eq!(offset_of(&document.text, position, encoding), document.offset);
            }
        }
    }

    #[test]
    fn positions_outside_the_text_are_moved_into_it() {
        let offset = |line, character, encoding| {
            offset_of("a😀\r\nb", Position { line, character }, encoding)
        };
        assert_eq!(offset(0, 2, Encoding::Utf16), 1);
        assert_eq!(offset(0, 3, Encoding::Utf8), 1);
        assert_eq!(offset(0, 99, Encoding::Utf16), 5);
        assert_eq!(offset(usize::MAX, 0, Encoding::Utf16), 8);
    }

    #[test]
    fn carriage_returns_end_lines_only_in_a_file_with_no_line_feeds() {
        let second_line = |text: &str| {
            let text = Document::new("untitled:1", text.into()).text;
            text[offset_of(&text, Position { line: 1, character: 0 }, Encoding::Utf8)..].to_owned()
        };
        assert_eq!(second_line("a\rb\r"), "b\n");
        assert_eq!(second_line("a\rb\nc"), "c");
    }

    #[test]
    fn the_cursor_is_guessed_from_the_change() {
        for (old, marked) in [
            ("", "x¦"),
            ("", "(¦)"),
            ("", "\n    ¦"),
            ("", "\r\n¦"),
            ("", "\r\n    ¦\r\n"),
            ("\n", "\n    ¦\n"),
            ("a = ful\nb\n", "a = full¦\nb\n"),
            ("a = é1\nb\n", "a = è¦1\nb\n"),
            ("abc\n", "ab¦\n"),
        ] {
            let new = marked.replace('¦', "");
            assert_eq!(Some(likely_cursor(old, &new)), marked.find('¦'), "{marked:?}");
        }
    }
}
