//! Turns the edits of a commit replay into the requests that a plugin would make.

use clap::ValueEnum;
use serde_json::json;

use super::job::Job;
use crate::replay::Edit;

const NEW_TOKENS: usize = 16;

/// What a plugin sends of the file.
#[derive(Clone, Copy, ValueEnum)]
pub enum Window {
    /// 256 lines before the cursor and 64 after, as llama.vim sends
    Lines,
    /// 12,000 characters before the cursor and 4,000 after, as minuet sends
    Characters,
    /// All of the file
    Whole,
}

impl Window {
    /// The jobs share `cache_salt`, so that they find nothing of another run in the cache.
    pub fn jobs(self, edits: &[Edit], cache_salt: &str) -> Vec<Job> {
        let job = |Edit { action, before, after, .. }: &Edit| {
            let (before, after) = self.around(before, after);
            let mut job = Job::greedy(before, NEW_TOKENS);
            job.settings["cache_salt"] = json!(cache_salt);
            Job { suffix: Some(after.into()), action: Some(*action), ..job }
        };
        edits.iter().map(job).collect()
    }

    fn around<'a>(self, before: &'a str, after: &'a str) -> (&'a str, &'a str) {
        let (start, end) = match self {
            Self::Lines => (
                before.rmatch_indices('\n').nth(256).map(|(at, _)| at + 1),
                after.match_indices('\n').nth(64).map(|(at, _)| at + 1),
            ),
            Self::Characters => (
                before.char_indices().nth_back(11_999).map(|(at, _)| at),
                after.char_indices().nth(4_000).map(|(at, _)| at),
            ),
            Self::Whole => (None, None),
        };
        (&before[start.unwrap_or(0)..], &after[..end.unwrap_or(after.len())])
    }
}
