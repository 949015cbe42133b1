//! Replays a repository's commits as the edits of someone who types them.
//!
//! The edits depend only on the commits and the seed, never on a server's answers, so every server
//! is asked the same. This module knows nothing of HTTP. `wingbeat bench edits` prints the edits for
//! any other driver.

mod history;
mod typist;

use std::io::{BufWriter, ErrorKind, Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use serde::Serialize;
use typist::Typist;

/// Which commits to replay.
#[derive(Args)]
pub struct Commits {
    /// The git repository whose commits are typed. It is only read
    #[arg(long, value_name = "DIR", default_value = ".")]
    repo: PathBuf,
    /// The last commit that is typed
    #[arg(long, value_name = "COMMIT", default_value = "HEAD")]
    revision: String,
    /// How many commits are typed, of those that modify source files
    #[arg(long, value_name = "N", default_value = "6")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1000))]
    commits: usize,
}

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    commits: Commits,
    /// Chooses the files, the changes and the keystrokes
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u32,
}

/// What the user did just before a plugin asked for a suggestion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    OpenFile,
    /// Went to another place in the same file.
    Jump,
    /// Went down one line.
    Move,
    DeleteLine,
    /// Removed a part of an existing line, in order to change it.
    EditLine,
    /// Typed a few characters.
    Type,
    /// The same, and the editor added a closing bracket or quote, or the user typed over one.
    Bracket,
    /// Took back a typing mistake.
    Backspace,
    NewLine,
    /// Accepted the rest of the line, as the commit has it.
    Accept,
    /// Pasted the rest of a long change.
    Paste,
    /// Looked at a file that was edited earlier, or came back from it.
    SwitchFile,
}

/// A moment at which a plugin asks for a suggestion.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Edit {
    pub action: Action,
    pub path: String,
    /// All of the file's text on each side of the cursor.
    pub before: String,
    pub after: String,
}

impl Commits {
    pub fn edits(&self, seed: u32) -> Result<Vec<Edit>> {
        let mut typist = Typist::new(seed.into());
        for commit in history::commits(&self.repo, &self.revision, self.commits)? {
            let paths = history::modified_files(&self.repo, &commit)?;
            for path in typist.choose_files(paths) {
                typist.edit_file(&history::changed_file(&self.repo, &commit, path)?);
            }
        }
        let edits = typist.into_edits();
        ensure!(!edits.is_empty(), "no commit of {} modifies a source file", self.repo.display());
        Ok(edits)
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut out = BufWriter::new(stdout().lock());
    let edits = arguments.commits.edits(arguments.seed)?;
    let mut lines = edits.iter().map(|edit| serde_json::json!(edit));
    match lines.try_for_each(|line| writeln!(out, "{line}")).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
