//! Cuts the user's files at random places.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use wingbeat_text::{boundary, last_bytes, with_lf};

/// A larger file in a folder was generated, or is no source.
const SOURCE_BYTES: u64 = 256 << 10;
/// The server is sent at most this much on each side of a cut, which is more than a prompt holds.
const SIDE_BYTES: usize = 1 << 20;
const MOST_MISSING_WORDS: usize = 3;

#[derive(Clone, Copy)]
pub enum CursorKind {
    Anywhere,
    /// Where an editor leaves the cursor on a new line.
    AfterIndent,
    /// Before a word, with one to three words missing and the rest of the line in place.
    InsideLine,
    /// After a word or at a line's end, with nothing missing. The right suggestion is none.
    NothingMissing,
}

pub struct Sample<'a> {
    pub before: &'a str,
    /// The text that was taken out, which is within one line.
    pub wanted: &'a str,
    pub after: &'a str,
}

/// The text of each file, and of those in each folder. What is hidden, binary, built or installed
/// is left out.
pub fn read_files(paths: &[PathBuf]) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for path in paths {
        read_into(path, &mut texts).with_context(|| format!("cannot read {}", path.display()))?;
    }
    ensure!(texts.iter().any(|text| !text.trim().is_empty()), "those files have no text to score");
    Ok(texts)
}

fn read_into(path: &Path, texts: &mut Vec<String>) -> Result<()> {
    if !path.is_dir() {
        match String::from_utf8(fs::read(path)?) {
            Ok(text) => texts.push(with_lf(&text)),
            Err(_) => log::warn!("skipping {}, which is not UTF-8", path.display()),
        }
        return Ok(());
    }
    let mut entries = fs::read_dir(path)?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let (facts, name) = (entry.metadata()?, entry.file_name());
        let is_source = facts.is_file() && facts.len() <= SOURCE_BYTES;
        let is_own =
            facts.is_dir() && name != "node_modules" && !entry.path().join("CACHEDIR.TAG").exists();
        if (is_source || is_own) && !name.as_encoded_bytes().starts_with(b".") {
            read_into(&entry.path(), texts)?;
        }
    }
    Ok(())
}

/// Up to `count` different cuts. They are in the order of the files, so that each prompt finds the
/// one before it in the cache.
pub fn draw(texts: &[String], place: CursorKind, count: usize, seed: u64) -> Vec<Sample<'_>> {
    let cuts = texts.iter().enumerate().flat_map(|(file, text)| {
        let lines = text.split_inclusive('\n').scan(0, |end, line| {
            *end += line.len();
            Some((*end - line.len(), line.trim_end()))
        });
        lines.flat_map(move |(start, line)| {
            let indent = line.len() - line.trim_start().len();
            let is_cut = move |&at: &usize| match place {
                CursorKind::Anywhere => at < line.len() && line.is_char_boundary(at),
                CursorKind::AfterIndent => at == indent && indent > 0,
                CursorKind::InsideLine => inner_word_ends(line, at).next().is_some(),
                CursorKind::NothingMissing => at > 0 && (at == line.len() || is_word_end(line, at)),
            };
            (0..=line.len()).filter(is_cut).map(move |at| (file, start + at))
        })
    });
    let mut random = fastrand::Rng::with_seed(seed);
    let mut chosen = random.choose_multiple(cuts, count);
    chosen.sort_unstable();
    let sample = |(file, at): (usize, usize)| {
        let (before, rest) = texts[file].split_at(at);
        let line = rest.lines().next().unwrap_or_default();
        let (wanted, after) = rest.split_at(match place {
            CursorKind::Anywhere | CursorKind::AfterIndent => line.len(),
            CursorKind::InsideLine => {
                let ends = Vec::from_iter(inner_word_ends(line, 0).take(MOST_MISSING_WORDS));
                random.choice(ends).unwrap_or(0)
            }
            CursorKind::NothingMissing => 0,
        });
        let end = boundary(after, SIDE_BYTES);
        Sample { before: last_bytes(before, SIDE_BYTES), wanted, after: &after[..end] }
    };
    chosen.into_iter().map(sample).collect()
}

/// Whether `line` has an ASCII letter, digit or underscore at the byte `at`.
fn has_word_at(line: &str, at: usize) -> bool {
    line.as_bytes().get(at).is_some_and(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn is_word_end(line: &str, at: usize) -> bool {
    at > 0 && has_word_at(line, at - 1) && !has_word_at(line, at)
}

/// If a word begins at `start`, these are the ends of the words from there on, except at the
/// line's end.
fn inner_word_ends(line: &str, start: usize) -> impl Iterator<Item = usize> {
    let is_start = has_word_at(line, start) && (start == 0 || !has_word_at(line, start - 1));
    let end = if is_start { line.len() } else { 0 };
    (start + 1..end).filter(move |&at| is_word_end(line, at))
}
