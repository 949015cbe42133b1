//! A cursor in a file, as a client gives it.

use crate::LineEnds;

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

    /// The size of all its text.
    pub fn bytes(&self) -> usize {
        let snippets = self.snippets.iter().flat_map(|it| it.path.iter().chain([&it.text]));
        let texts = snippets.chain(&self.after).chain(&self.path);
        texts.chain([&self.before, &self.preamble]).map(String::len).sum()
    }

    /// The current line, up to the cursor.
    pub fn line(&self) -> &str {
        self.before.rsplit('\n').next().unwrap_or_default().trim_start_matches('\u{feff}')
    }
}
