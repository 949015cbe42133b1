//! What has been chosen from the repository for one place in a file.

use std::collections::HashMap;
use std::sync::Arc;

use memchr::memmem::Finder;

use super::index::Index;
use super::paths::Language;
use super::query::Query;
use super::search::{Snippet, Source, best_files, best_snippets};
use crate::text::{Cursor, char_start};

/// A prediction follows a match of this many bytes before the cursor. The longest match wins.
const MATCH_BYTES: [usize; 3] = [40, 20, 10];
const PREDICTION_BYTES: usize = 400;

#[derive(Default)]
pub struct Choice {
    /// The current file's path, relative to its repository.
    pub current_path: Option<String>,
    /// The most relevant comes last.
    pub snippets: Vec<Snippet>,
    /// The whole of the most relevant files, best first.
    sources: Vec<Source>,
}

impl Choice {
    pub fn without_other_files(current_path: Option<String>) -> Self {
        Self { current_path, ..Self::default() }
    }

    pub fn search(
        index: &Index,
        (name, language): (String, Language),
        cursor: &Cursor,
        open: &HashMap<String, Arc<str>>,
    ) -> Self {
        let mut query = Query::new(&cursor.text, cursor.before(), cursor.after());
        let sources = best_files(index, (&name, language), open, &mut query);
        Self { current_path: Some(name), snippets: best_snippets(&sources, query), sources }
    }

    /// Whether the index still has every file that this quotes or predicts from.
    pub fn is_all_in(&self, index: &Index) -> bool {
        let files = index.files();
        self.sources.iter().all(|source| files.contains_key(&source.name))
    }

    /// What follows in another file after the text that is before the cursor. The server uses it
    /// as draft tokens, so a right guess makes the suggestion faster and a wrong one changes nothing.
    pub fn prediction(&self, before: &str) -> Option<&str> {
        MATCH_BYTES.into_iter().find_map(|length| {
            let end = &before[char_start(before, before.len().saturating_sub(length))..];
            let finder = Some(end).filter(|end| !end.trim().is_empty()).map(Finder::new)?;
            self.sources.iter().find_map(|Source { text, .. }| {
                let start = finder.find(text.as_bytes())? + end.len();
                Some(&text[start..char_start(text, start + PREDICTION_BYTES)])
            })
        })
    }
}
