//! Real code, cut into prompts of exact lengths.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use wingbeat_text::{Tokenizer, boundary};

/// An excerpt has this much text, which is enough for the longest prompt and the typing after it.
const EXCERPT_BYTES: usize = 12_000;
/// Workloads go on past the end of a prompt.
const TOKENS_AFTER: usize = 400;
const ATTEMPTS: usize = 200;

pub struct Corpus {
    files: Vec<String>,
    /// Where a top-level statement begins, as file and offset, if an excerpt fits after it.
    starts: Vec<(usize, usize)>,
    tokenizer: Tokenizer,
}

impl Corpus {
    pub fn load(folder: Option<&Path>, tokenizer: &str) -> Result<Self> {
        let folder = folder.map_or_else(python_library, |folder| Ok(folder.into()))?;
        let entries = fs::read_dir(&folder).with_context(|| format!("{}", folder.display()))?;
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.sort();
        // Folders and binary files do not read as text.
        let files: Vec<_> = paths.iter().filter_map(|path| fs::read_to_string(path).ok()).collect();
        let files: Vec<_> = files.iter().map(|file| file.replace("\r\n", "\n")).collect();
        let mut starts = Vec::new();
        for (index, file) in files.iter().enumerate() {
            let paragraphs = file.match_indices("\n\n").map(|(at, gap)| at + gap.len());
            let usable = paragraphs.filter(|&at| {
                at + EXCERPT_BYTES <= file.len() && file.as_bytes()[at].is_ascii_lowercase()
            });
            starts.extend(usable.map(|at| (index, at)));
        }
        if starts.is_empty() {
            bail!(
                "{} has no source file of over {EXCERPT_BYTES} bytes directly in it",
                folder.display()
            );
        }
        let tokenizer = Tokenizer::alone(tokenizer)
            .with_context(|| format!("no tokenizer for {tokenizer}; name one with --tokenizer"))?;
        Ok(Self { files, starts, tokenizer })
    }

    /// A random excerpt, and the length in bytes of its first `tokens` tokens.
    pub fn excerpt(&self, random: &mut Rng, tokens: usize) -> Result<(&str, usize)> {
        for _ in 0..ATTEMPTS {
            let (file, start) = self.starts[random.usize(..self.starts.len())];
            let rest = &self.files[file][start..];
            let text = &rest[..boundary(rest, EXCERPT_BYTES)];
            let ids = self.token_ids(text)?;
            if ids.len() <= tokens + TOKENS_AFTER {
                continue;
            }
            let end = self.tokenizer.decode(&ids[..tokens]).len();
            // Text that is cut may be tokenised differently.
            if text.is_char_boundary(end) && self.token_ids(&text[..end])?.len() == tokens {
                return Ok((text, end));
            }
        }
        bail!("the code has no passage of {tokens} tokens; choose other files with --code")
    }

    /// The lines of two random files that each have at least `least_lines`.
    pub fn long_files(&self, random: &mut Rng, least_lines: usize) -> Result<[Vec<&str>; 2]> {
        let files = self.files.iter().map(|file| file.split_inclusive('\n').collect::<Vec<_>>());
        let mut long: Vec<_> = files.filter(|lines| lines.len() >= least_lines).collect();
        random.shuffle(&mut long);
        long.truncate(2);
        long.try_into().ok().with_context(|| {
            format!("the code has no two files of {least_lines} lines; choose others with --code")
        })
    }

    pub fn prompt(&self, random: &mut Rng, tokens: usize) -> Result<&str> {
        self.excerpt(random, tokens).map(|(text, end)| &text[..end])
    }

    pub fn token_ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, b"")?)
    }
}

fn python_library() -> Result<PathBuf> {
    let script = "import sysconfig; print(sysconfig.get_path('stdlib'), end='')";
    let output = Command::new("python3").args(["-c", script]).output();
    let output = output.context("cannot run python3; name a folder of source files with --code")?;
    Ok(String::from_utf8(output.stdout)?.into())
}
