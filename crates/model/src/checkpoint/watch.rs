//! Notices a file that changes during a load, which would otherwise give a mix of two models.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use wingbeat_system::sync::lock;

/// Every checkpoint file that has been accessed, with its metadata at the first access.
#[derive(Default)]
pub struct Watch(Mutex<BTreeMap<PathBuf, Arc<WatchedFile>>>);

pub struct WatchedFile {
    path: PathBuf,
    version: Version,
}

/// The inode number is left out, because a mounted bucket may give an unchanged file a new one.
#[derive(PartialEq)]
struct Version {
    bytes: u64,
    modified: (i64, i64),
    /// A copy can preserve the modification time, but not the status change time.
    status_changed: (i64, i64),
}

impl Version {
    fn of(file: &Metadata) -> Self {
        Self {
            bytes: file.len(),
            modified: (file.mtime(), file.mtime_nsec()),
            status_changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}

impl Watch {
    pub fn add(&self, path: &Path) -> Result<Arc<WatchedFile>> {
        let metadata =
            path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        let file = || Arc::new(WatchedFile { path: path.into(), version: Version::of(&metadata) });
        Ok(lock(&self.0).entry(path.into()).or_insert_with(file).clone())
    }

    pub fn check(&self) -> Result<()> {
        lock(&self.0).values().try_for_each(|file| file.check(file.path.metadata()))
    }
}

impl WatchedFile {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn bytes(&self) -> u64 {
        self.version.bytes
    }

    /// Opens the file and calls `read`. It fails if the file has changed by the time `read`
    /// returns.
    pub fn read<T>(&self, read: impl FnOnce(&File) -> Result<T>) -> Result<T> {
        let file = File::open(&self.path)
            .with_context(|| format!("cannot read {}", self.path.display()))?;
        let result = read(&file);
        self.check(file.metadata()).and(result)
    }

    fn check(&self, now: std::io::Result<Metadata>) -> Result<()> {
        ensure!(
            now.is_ok_and(|now| Version::of(&now) == self.version),
            "{} changed while the model was loading; start again once all its files are in place",
            self.path.display()
        );
        Ok(())
    }
}
