//! Someone writes code in the middle of two long files, and a plugin asks every few keystrokes.

use std::ops::Range;

use anyhow::Result;
use clap::ValueEnum;
use fastrand::Rng;

use super::corpus::Corpus;
use super::job::Job;

/// Enough for every window to be full on both sides of the cursor.
const LEAST_LINES: usize = 900;
const KEYSTROKES_PER_REQUEST: Range<usize> = 6..19;
const NEW_TOKENS: usize = 8;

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
    fn job(self, before: &str, after: &str) -> Job {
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
        let suffix = Some(after[..end.unwrap_or(after.len())].into());
        Job { suffix, ..Job::greedy(&before[start.unwrap_or(0)..], NEW_TOKENS) }
    }

    /// Twelve lines, three more further up, three in another file, and three at the first place.
    pub fn jobs(self, corpus: &Corpus, random: &mut Rng) -> Result<Vec<Job>> {
        let [first, second] = corpus.long_files(random, LEAST_LINES)?;
        let (main, other) = (random.usize(550..650), random.usize(350..450));
        let without_last_three = [&first[..main + 12], &first[main + 15..]].concat();
        let stints = [
            (&first, main..main + 12, main + 15),
            (&without_last_three, main - 60..main - 57, main - 57),
            (&second, other..other + 3, other + 3),
            (&first, main + 12..main + 15, main + 15),
        ];
        let mut jobs = Vec::new();
        for (lines, typed, rest) in stints {
            let mut before = lines[..typed.start].concat();
            let after = format!("\n{}", lines[rest..].concat());
            for line in &lines[typed] {
                // The editor indents a new line by itself.
                let mut columns = line.char_indices().skip_while(|&(_, c)| c == ' ' || c == '\t');
                let mut next = columns.next();
                while let Some((column, _)) = next {
                    jobs.push(self.job(&[&before, &line[..column]].concat(), &after));
                    next = columns.nth(random.usize(KEYSTROKES_PER_REQUEST) - 1);
                }
                before += line;
            }
        }
        Ok(jobs)
    }
}
