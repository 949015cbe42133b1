//! Where a checkpoint's files are: in a folder, or on the hub.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::hub::{Commit, HubName, HubSettings, Repository};
use super::watch::Watch;

pub struct Files {
    pub place: Place,
    /// It has every file that [`Files::get`] has found.
    pub watch: Watch,
}

pub enum Place {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl Files {
    pub fn new(place: Place) -> Self {
        Self { place, watch: Watch::default() }
    }

    pub fn locate(name: &str) -> Result<Self> {
        // No shell has expanded a `~` that comes from a config file or an environment file.
        let path = match (name.strip_prefix("~/"), std::env::home_dir()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => PathBuf::from(name),
        };
        if path.is_dir() {
            return Ok(Self::new(Place::Folder(path)));
        }
        ensure!(
            !path.exists(),
            "{name} is a file; give the folder that holds config.json and the weights"
        );
        let not_found = || format!("{name:?} is neither a folder nor a hub id such as owner/model");
        Self::on_hub(&HubName::parse(name).with_context(not_found)?, Commit::Cached)
    }

    pub fn on_hub(name: &HubName, commit: Commit) -> Result<Self> {
        let repository = Repository::new(name, HubSettings::from_environment()?, commit)?;
        Ok(Self::new(Place::Hub(Box::new(repository))))
    }

    /// The hub id, or the folder's name.
    pub fn name(&self) -> String {
        match &self.place {
            Place::Hub(repository) => repository.id().into(),
            Place::Folder(path) => {
                let path = std::path::absolute(path).unwrap_or_else(|_| path.clone());
                path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into()
            }
        }
    }

    pub fn get(&self, name: &str) -> Result<Option<PathBuf>> {
        // A shard's name comes from the checkpoint's own index.
        let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(inside && !name.is_empty(), "{name:?} is not a file inside the checkpoint");
        let path = match &self.place {
            // A dangling link counts, so that it is reported and not taken for an absent file.
            Place::Folder(folder) => {
                Some(folder.join(name)).filter(|p| p.symlink_metadata().is_ok())
            }
            Place::Hub(repository) => repository.get(name)?,
        };
        let Some(path) = path else { return Ok(None) };
        file_size(&path)?;
        self.watch.add(&path)?;
        Ok(Some(path))
    }

    pub fn require(&self, name: &str) -> Result<PathBuf> {
        self.get(name)?.ok_or_else(|| self.lacks(name))
    }

    /// Whether it has the file, which is not fetched.
    pub fn has(&self, name: &str) -> bool {
        match &self.place {
            Place::Folder(folder) => folder.join(name).exists(),
            Place::Hub(repository) => repository.has(name),
        }
    }

    pub fn lacks(&self, what: &str) -> anyhow::Error {
        match &self.place {
            Place::Folder(folder) => anyhow::anyhow!("{} has no {what}", folder.display()),
            Place::Hub(repository) => repository.lacks(what),
        }
    }
}

/// Refuses a Git LFS pointer, which a clone leaves in place of each large file.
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
