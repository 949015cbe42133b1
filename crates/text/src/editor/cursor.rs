//! A cursor in a file, as a client gives it.

use super::fim::{Written, read_foreign};
use crate::{LineEnds, TextModel};

#[derive(Clone, Debug, Default)]
pub struct Cursor {
    pub before: String,
    /// `None` if the client gave no suffix, and so may have written markers into `before`.
    pub after: Option<String>,
    /// Copilot leaves out the rest of the cursor's line, and the blanks before the next text. If
    /// this is set, `after` begins at that text, which is indented so far.
    pub next_line_indent: Option<usize>,
    /// The current file's path, if the client gave it apart from any text.
    pub path: Option<String>,
    /// Parts of other files, the most relevant last.
    pub snippets: Vec<Snippet>,
    /// What a client wrote before its own fill-in-the-middle markers. It may hold others.
    pub preamble: String,
}

#[derive(Clone, Debug, Default)]
pub struct Snippet {
    pub path: Option<String>,
    pub text: String,
}

impl Cursor {
    /// The line ends that are in use nearest the cursor.
    pub fn line_ends(&self) -> LineEnds {
        let after = self.after.as_deref().unwrap_or_default();
        let last_line = self.before.rsplit_once('\n').or(after.split_once('\n'));
        match last_line {
            Some((line, _)) if line.ends_with('\r') => LineEnds::CrLf,
            _ => LineEnds::Lf,
        }
    }

    /// How far the first line with any text after the cursor's is indented.
    pub fn next_indent(&self) -> usize {
        let mut later = self.after.as_deref().unwrap_or_default().lines().skip(1);
        let next = later.find(|line| !line.trim().is_empty()).unwrap_or_default();
        next.len() - next.trim_start_matches([' ', '\t']).len()
    }

    /// The current line, up to the cursor.
    pub fn line(&self) -> &str {
        self.before.rsplit('\n').next().unwrap_or_default().trim_start_matches('\u{feff}')
    }
}

impl TextModel {
    /// The cursor that a client means, if it has written fill-in-the-middle markers into `before`.
    pub fn read_cursor(&self, mut cursor: Cursor) -> Cursor {
        if cursor.after.is_some() {
            return cursor;
        }
        let text = std::mem::take(&mut cursor.before);
        let Written { prefix, suffix, middle, .. } =
            if let Some(own) = self.fim.as_ref().and_then(|fim| fim.read(&text)) {
                cursor.preamble = own.preamble.into();
                own
            } else if let Some((foreign, repository)) = read_foreign(&text) {
                if let Some(repository) = repository {
                    repository.read(foreign.preamble, &mut cursor);
                }
                foreign
            } else {
                return Cursor { before: text, ..cursor };
            };
        Cursor { before: [prefix, middle].concat(), after: Some(suffix.into()), ..cursor }
    }
}
