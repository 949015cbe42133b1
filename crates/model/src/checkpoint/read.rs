//! Reads a whole text or JSON file, with errors that name it, lists folders, and checks file
//! names.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

/// A byte order mark at the start is dropped.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("{} is malformed", path.display()))
}

/// The sorted paths in a folder. An unreadable folder counts as empty.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The files and links in a folder, at any depth.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let files = |path: PathBuf| match path.symlink_metadata() {
        Ok(facts) if facts.is_dir() => files_in(&path),
        _ => vec![path],
    };
    entries(folder).into_iter().flat_map(files).collect()
}

/// Like [`files_in`], but the paths are relative to the folder.
pub fn names_in(folder: &Path) -> Vec<String> {
    let name = |path: &PathBuf| Some(path.strip_prefix(folder).ok()?.to_str()?.into());
    files_in(folder).iter().filter_map(name).collect()
}

/// Rejects a name that could point outside the checkpoint. Names come from untrusted sources, such
/// as the checkpoint's index or the hub's file list.
pub fn check_name(name: &str) -> Result<()> {
    let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(inside && !name.is_empty(), "{name:?} is not a file inside the checkpoint");
    Ok(())
}
