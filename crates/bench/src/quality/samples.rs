//! Cuts the user's files at random places.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use wingbeat_text::{boundary, last_bytes, with_lf};

/// A larger file in a folder was generated, or is no source.
const SOURCE_BYTES: u64 = 256 << 10;
/// The server is sent at most this much on each side of a cut, which is more than a prompt holds.
const SIDE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum CursorKind {
    Anywhere,
    /// Where an editor leaves the cursor on a new line.
    AfterIndent,
}

pub struct Sample<'a> {
    pub before: &'a str,
    /// The rest of the line, which is not blank.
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
                CursorKind::Anywhere => line.is_char_boundary(at),
                CursorKind::AfterIndent => at == indent && indent > 0,
            };
            (0..line.len()).filter(is_cut).map(move |at| (file, start + at))
        })
    });
    let mut chosen = fastrand::Rng::with_seed(seed).choose_multiple(cuts, count);
    chosen.sort_unstable();
    let sample = |(file, at): (usize, usize)| {
        let (before, rest) = texts[file].split_at(at);
        let (wanted, after) = rest.split_at(rest.find('\n').unwrap_or(rest.len()));
        let end = boundary(after, SIDE_BYTES);
        Sample { before: last_bytes(before, SIDE_BYTES), wanted, after: &after[..end] }
    };
    chosen.into_iter().map(sample).collect()
}
