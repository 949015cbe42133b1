//! Lists what the hub cache holds, whichever client put it there.

use std::fs;
use std::path::{Path, PathBuf};

use super::{HubName, HubSettings};

pub struct CachedModel {
    pub id: String,
    /// This counts each file once, with earlier commits and unfinished downloads.
    pub bytes: u64,
    /// The branches and tags that have been fetched.
    pub revisions: Vec<String>,
    pub folder: PathBuf,
}

/// In the order of their ids.
pub fn cached_models(settings: &HubSettings) -> Vec<CachedModel> {
    let model = |folder: PathBuf| {
        let HubName { id, .. } = HubName::of_folder(folder.file_name()?.to_str()?)?;
        let references = folder.join("refs");
        let name = |path: &PathBuf| Some(path.strip_prefix(&references).ok()?.to_str()?.into());
        let revisions = files_in(&references).iter().filter_map(name).collect();
        let bytes = files_in(&folder).iter().flat_map(fs::metadata).map(|file| file.len()).sum();
        Some(CachedModel { id, bytes, revisions, folder })
    };
    entries(&settings.cache).into_iter().filter_map(model).collect()
}

/// At any depth, and without links.
fn files_in(folder: &Path) -> Vec<PathBuf> {
    let files = |path: PathBuf| match path.symlink_metadata() {
        Ok(facts) if facts.is_dir() => files_in(&path),
        Ok(facts) if facts.is_file() => vec![path],
        _ => Vec::new(),
    };
    entries(folder).into_iter().flat_map(files).collect()
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
