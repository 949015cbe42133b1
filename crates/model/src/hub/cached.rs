//! Lists what the hub cache holds, whichever client put it there.

use std::fs;
use std::path::PathBuf;

use super::{HubName, HubSettings};
use crate::checkpoint::read::{entries, files_in, names_in};

pub struct CachedModel {
    pub id: String,
    /// The total size, counting each file once. It includes earlier commits and unfinished
    /// downloads.
    pub bytes: u64,
    /// The branches and tags that have been fetched.
    pub revisions: Vec<String>,
    pub folder: PathBuf,
}

impl CachedModel {
    /// False if only its tokenizer or config has been downloaded.
    pub fn has_weights(&self) -> bool {
        let is_weights =
            |name: &String| [".safetensors", ".bin", ".gguf"].iter().any(|end| name.ends_with(end));
        names_in(&self.folder.join("snapshots")).iter().any(is_weights)
    }
}

/// Lists the cached models, sorted by id.
pub fn cached_models(settings: &HubSettings) -> Vec<CachedModel> {
    let model = |folder: PathBuf| {
        let HubName { id, .. } = HubName::of_folder(folder.file_name()?.to_str()?)?;
        let revisions = names_in(&folder.join("refs"));
        let bytes =
            files_in(&folder).iter().flat_map(fs::symlink_metadata).map(|file| file.len()).sum();
        Some(CachedModel { id, bytes, revisions, folder })
    };
    entries(&settings.cache).into_iter().filter_map(model).collect()
}
