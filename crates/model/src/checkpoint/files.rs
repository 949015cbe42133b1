//! Where a checkpoint's files are: in a folder, or on the hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::read::{check_name, entries};
use super::triton_folder;
use super::watch::Watch;
use crate::hub::{Commit, HubName, HubSettings, Repository};

pub struct Files {
    pub place: Location,
    /// Tracks changes to every file that [`Files::get`] has returned.
    pub watch: Watch,
}

pub enum Location {
    Folder(PathBuf),
    Hub(Box<Repository>),
    /// A model with this name that consists only of its GGUF.
    Alone(String),
}

impl Files {
    pub fn new(place: Location) -> Self {
        Self { place, watch: Watch::default() }
    }

    pub fn on_hub(name: &HubName, commit: Commit) -> Result<Self> {
        let repository = Repository::new(name, HubSettings::from_environment()?, commit)?;
        Ok(Self::new(Location::Hub(Box::new(repository))))
    }

    /// The hub id, or the folder's name.
    pub fn name(&self) -> String {
        match &self.place {
            Location::Hub(repository) => repository.id().into(),
            Location::Alone(name) => name.clone(),
            Location::Folder(path) => {
                let path = std::path::absolute(path).unwrap_or_else(|_| path.clone());
                let own = || path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into();
                // A version folder in a Triton repository is named after its model.
                triton_folder::model_at(&path).map_or_else(own, |(model, _)| model)
            }
        }
    }

    pub fn get(&self, name: &str) -> Result<Option<PathBuf>> {
        check_name(name)?;
        let path = match &self.place {
            // A dangling link counts as present, so that it gives an error instead of being
            // ignored.
            Location::Folder(folder) => {
                Some(folder.join(name)).filter(|p| p.symlink_metadata().is_ok())
            }
            Location::Hub(repository) => repository.get(name)?,
            Location::Alone(_) => None,
        };
        let Some(path) = path else { return Ok(None) };
        file_size(&path)?;
        self.watch.add(&path)?;
        Ok(Some(path))
    }

    pub fn require(&self, name: &str) -> Result<PathBuf> {
        self.get(name)?.ok_or_else(|| self.lacks(name))
    }

    /// As [`Files::require`], but it fails instead of downloading the file.
    pub fn require_present(&self, name: &str) -> Result<PathBuf> {
        if let Location::Hub(repository) = &self.place {
            ensure!(repository.is_downloaded(name), "{name} has not been downloaded");
        }
        self.require(name)
    }

    /// Whether the file exists. This does not download it.
    pub fn has(&self, name: &str) -> bool {
        match &self.place {
            Location::Folder(folder) => folder.join(name).exists(),
            Location::Hub(repository) => repository.has(name),
            Location::Alone(_) => false,
        }
    }

    /// The names of a repository's files, or of those directly in a folder.
    pub fn names(&self) -> Vec<String> {
        match &self.place {
            Location::Folder(folder) => entries(folder)
                .iter()
                .filter_map(|path| Some(path.file_name()?.to_str()?.into()))
                .collect(),
            Location::Hub(repository) => repository.names(),
            Location::Alone(_) => Vec::new(),
        }
    }

    pub fn lacks(&self, what: &str) -> anyhow::Error {
        match &self.place {
            Location::Folder(folder) => anyhow::anyhow!("{} has no {what}", folder.display()),
            Location::Hub(repository) => repository.lacks(what),
            Location::Alone(name) => anyhow::anyhow!("{name} has no {what}"),
        }
    }
}

/// Returns a file's size. It rejects a Git LFS pointer, which a clone leaves in place of each large
/// file.
pub fn file_size(path: &Path) -> Result<u64> {
    let unreadable = || format!("cannot read {}", path.display());
    let metadata = path.metadata().with_context(unreadable)?;
    ensure!(metadata.is_file(), "{} is not a regular file", path.display());
    if metadata.len() < 1024
        && std::fs::read(path).with_context(unreadable)?.starts_with(b"version https://git-lfs")
    {
        bail!(
            "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
            path.display()
        );
    }
    Ok(metadata.len())
}
