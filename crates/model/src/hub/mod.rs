//! A Hugging Face repository, accessed through the same cache as other hub clients.
//!
//! All files come from one commit, which the cache's `refs/` records for the revision. That
//! commit's file list is cached too. So a second start needs no network, and a file missing after
//! an interrupted download is never mistaken for one that the model does not have.

mod cached;
mod client;
mod http;
mod name;
mod proxies;
mod settings;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
pub use cached::{CachedModel, cached_models};
use client::{Client, Description, Download};
pub use http::HubRefusal;
pub use name::HubName;
pub use settings::HubSettings;

use crate::checkpoint::read::{check_name, names_in, read_json};

/// Which commit of a revision to use.
#[derive(Clone, Copy, PartialEq)]
pub enum Commit {
    /// The cached commit, if there is one.
    Cached,
    /// The hub's latest commit. Other processes use it only after [`Repository::make_current`].
    Latest,
}

pub struct Repository {
    id: String,
    revision: String,
    folder: PathBuf,
    commit: String,
    client: Client,
    /// The commit's files, or the reason why they are unknown. Other clients do not cache this
    /// list.
    listing: OnceLock<Result<Vec<String>, String>>,
}

impl Repository {
    pub fn new(name: &HubName, settings: HubSettings, commit: Commit) -> Result<Self> {
        let HubName { id, revision, .. } = name;
        let mut repository = Self {
            id: id.clone(),
            revision: revision.clone(),
            folder: settings.cache.join(name.folder()),
            commit: String::new(),
            client: Client::new(settings)?,
            listing: OnceLock::new(),
        };
        let cached = repository.current_commit().filter(|_| commit == Commit::Cached);
        let is_known = cached.is_some();
        let latest = || repository.describe(revision).map(|(commit, _)| commit);
        repository.commit = cached.map_or_else(latest, Ok).with_context(|| match commit {
            Commit::Cached => {
                format!("{name} is neither a folder nor in the hub cache, and cannot be downloaded")
            }
            Commit::Latest => format!("{name} cannot be downloaded"),
        })?;
        if commit == Commit::Cached && !is_known {
            repository.make_current()?;
        }
        Ok(repository)
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    /// The cached files of the revision's current commit, which may be older than `self.commit`.
    pub fn current_names(&self) -> Vec<String> {
        let snapshot = |commit| names_in(&self.folder.join("snapshots").join(commit));
        self.current_commit().map(snapshot).unwrap_or_default()
    }

    /// Makes this commit the one that later starts use for its revision. Returns the previous one.
    pub fn make_current(&self) -> Result<Option<String>> {
        let earlier = self.current_commit();
        write(&self.reference(), &self.commit).map(|()| earlier)
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn revision(&self) -> &str {
        &self.revision
    }

    pub fn is_downloaded(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    pub fn has(&self, name: &str) -> bool {
        self.path(name).exists()
            || self.listing().is_ok_and(|names| names.iter().any(|each| each == name))
    }

    /// The commit's files, or only the cached ones if its file list is unknown.
    pub fn names(&self) -> Vec<String> {
        self.listing().cloned().unwrap_or_else(|_| names_in(&self.path("")))
    }

    pub fn get(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.path(name);
        // Python's client records each file that it found not to exist.
        let absent = self.folder.join(".no_exist").join(&self.commit).join(name);
        if !path.exists() && !absent.exists() && self.has(name) {
            self.download(name, &path)
                .with_context(|| format!("cannot download {name} of {}", self.id))?;
        }
        Ok(path.exists().then_some(path))
    }

    /// The hub's count of the model's parameters, unless some of its weights are already here.
    pub fn parameters_to_download(&self) -> Option<usize> {
        let is_weights =
            |path: &Path| path.extension().is_some_and(|e| e == "safetensors" || e == "bin");
        if fs::read_dir(self.path(""))
            .into_iter()
            .flatten()
            .flatten()
            .any(|e| is_weights(&e.path()))
        {
            return None;
        }
        self.client.describe(&self.id, &self.commit).ok()?.safetensors?.total
    }

    pub fn lacks(&self, what: &str) -> anyhow::Error {
        match self.listing() {
            Ok(_) => anyhow!("{} has no {what}", self.id),
            Err(why) => anyhow!("the hub cache has no {what} of {}, and {why}", self.id),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(&self.commit).join(name)
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(&self.revision)
    }

    fn current_commit(&self) -> Option<String> {
        let is_fetched = is_commit(&self.revision)
            && self.folder.join("snapshots").join(&self.revision).is_dir();
        let text = fs::read_to_string(self.reference())
            .ok()
            .or(is_fetched.then(|| self.revision.clone()))?;
        is_commit(text.trim()).then(|| text.trim().into())
    }

    fn listing(&self) -> Result<&Vec<String>, &String> {
        let find = || {
            let kept = read_json(&self.listing_path(&self.commit));
            kept.or_else(|_| self.describe(&self.commit).map(|(_, names)| names)).map_err(|why| {
                log::warn!("using only the cached files of {}: {why:#}", self.id);
                format!("{why:#}")
            })
        };
        self.listing.get_or_init(find).as_ref()
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join(".wingbeat").join(format!("{commit}.json"))
    }

    /// Asks the hub for a revision's commit and file list, and caches the list.
    fn describe(&self, revision: &str) -> Result<(String, Vec<String>)> {
        let Description { sha, siblings, .. } = self.client.describe(&self.id, revision)?;
        ensure!(is_commit(&sha), "the hub named the commit {sha:?}");
        let names: Vec<_> = siblings.into_iter().map(|file| file.rfilename).collect();
        write(&self.listing_path(&sha), &serde_json::to_string(&names)?)?;
        Ok((sha, names))
    }

    /// If the file has not been downloaded, fetches its first `bytes` and passes them to `check`.
    /// Unless they are rejected, they are kept so that the full download resumes from them.
    pub fn check_start(
        &self,
        name: &str,
        bytes: u64,
        check: fn(&File) -> Result<()>,
    ) -> Result<()> {
        let fetch = |download: Download| {
            let partial = download.partial;
            let sha256 = self.client.download(&Download { enough: bytes, ..download })?;
            // Another commit has the same file, so nothing was fetched.
            if sha256.is_some_and(|sha256| download.blobs.join(sha256).is_file()) {
                return Ok(());
            }
            check(&File::open(partial)?).or_else(|why| {
                fs::remove_file(partial)?;
                Err(why.context("only its start was downloaded"))
            })
        };
        match self.has(name) && !self.path(name).exists() {
            true => self
                .with_download_lock(name, fetch)
                .with_context(|| format!("cannot use {name} of {}", self.id)),
            false => Ok(()),
        }
    }

    /// The file appears at `path` only once it is complete.
    fn download(&self, name: &str, path: &Path) -> Result<()> {
        self.with_download_lock(name, |download| match self.client.download(&download)? {
            Some(sha256) => store_once(download.partial, &download.blobs.join(&sha256), path, name),
            None => Ok(fs::rename(download.partial, path)?),
        })
    }

    /// Runs `fetch` under a file lock, since replicas may start together. It is skipped if another
    /// process has fetched the file meanwhile.
    fn with_download_lock(
        &self,
        name: &str,
        fetch: impl FnOnce(Download) -> Result<()>,
    ) -> Result<()> {
        check_name(name)?;
        let turn = File::create(self.folder.join(".wingbeat/lock"))?;
        if turn.try_lock().is_err() {
            log::info!("waiting for another download of {}", self.id);
            turn.lock()?;
        }
        let (path, partial) =
            (self.path(name), self.folder.join(".wingbeat").join(&self.commit).join(name));
        if path.exists() {
            return Ok(());
        }
        [&path, &partial]
            .into_iter()
            .filter_map(|it| it.parent())
            .try_for_each(fs::create_dir_all)?;
        let (id, commit, blobs) = (&self.id, &self.commit, &self.folder.join("blobs"));
        fetch(Download { id, commit, name, partial: &partial, blobs, enough: u64::MAX })
    }
}

/// Stores a large file as `blob`, with a link at `path`, so that commits share it as they do with
/// Python's client. `name` is its path within the commit.
fn store_once(partial: &Path, blob: &Path, path: &Path, name: &str) -> Result<()> {
    fs::create_dir_all(blob.parent().unwrap_or(blob))?;
    if blob.is_file() { fs::remove_file(partial) } else { fs::rename(partial, blob) }?;
    // The link is relative, since containers mount the cache in other places.
    let up = "../".repeat(1 + name.split('/').count());
    let link = Path::new(&up).join("blobs").join(blob.file_name().unwrap_or_default());
    // Some shared drives do not support symbolic links, so the file itself is moved there instead.
    let made = std::os::unix::fs::symlink(link, partial).map(|()| partial).unwrap_or(blob);
    Ok(fs::rename(made, path)?)
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Writes the file atomically, since other processes read the cache without a lock.
fn write(path: &Path, text: &str) -> Result<()> {
    let partial = path.with_extension(format!("{:x}", fastrand::u64(..)));
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| fs::write(&partial, text))
        .and_then(|()| fs::rename(&partial, path))
        .with_context(|| format!("cannot write {}", path.display()))
}
