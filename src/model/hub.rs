//! A Hugging Face repository, through the cache that the other hub clients use.
//!
//! All files come from one commit, the one that the cache's `refs/main` names. The list of that
//! commit's files is kept too. So a second start never asks the network, and a file that an
//! interrupted download left out is never taken for one that the model does not have.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::api::RepoInfo;
use hf_hub::api::sync::{Api, ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, Repo, RepoType};

use super::config::read_json;
use super::progress::Progress;

pub struct Settings {
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variable = |name| lookup(name).filter(|value| !value.trim().is_empty());
        let folder = |name| variable(name).map(PathBuf::from);
        let home = folder("HF_HOME").or_else(|| {
            let cache = folder("XDG_CACHE_HOME").or(std::env::home_dir().map(|h| h.join(".cache")));
            cache.map(|cache| cache.join("huggingface"))
        });
        let cache = folder("HF_HUB_CACHE").or(home.as_ref().map(|home| home.join("hub")));
        let token_file = folder("HF_TOKEN_PATH").or(home.map(|home| home.join("token")));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file?).ok());
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_lowercase();
        Ok(Self {
            cache: std::path::absolute(cache.context("set HF_HOME to a folder for downloads")?)?,
            endpoint: endpoint.trim().trim_end_matches('/').into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: ["1", "true", "yes", "on"].contains(&offline.trim()),
        })
    }
}

pub fn is_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

pub struct Repository {
    id: String,
    folder: PathBuf,
    commit: String,
    api: Api,
    offline: bool,
    /// The commit's files, or why they are not known. Another client's cache does not list them.
    listing: OnceLock<Result<Vec<String>, String>>,
}

impl Repository {
    pub fn new(id: &str, settings: Settings) -> Result<Self> {
        // The HTTP client would quote a malformed header, token and all, in its error.
        let printable = |token: &String| token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(settings.token.iter().all(printable), "the hub token holds a stray character");
        let mut repository = Self {
            id: id.into(),
            folder: settings.cache.join(Repo::model(id.into()).folder_name()),
            commit: String::new(),
            api: ApiBuilder::from_cache(Cache::new(settings.cache))
                .with_endpoint(settings.endpoint)
                .with_token(settings.token)
                .build()?,
            offline: settings.offline,
            listing: OnceLock::new(),
        };
        repository.commit = repository.main_commit().with_context(|| {
            format!("{id} is neither a folder nor in the hub cache, and cannot be downloaded")
        })?;
        Ok(repository)
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn get(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.folder.join("snapshots").join(&self.commit).join(name);
        // Python's client notes each file that it asked for in vain.
        let absent = self.folder.join(".no_exist").join(&self.commit).join(name);
        let is_listed = || self.listing().is_ok_and(|names| names.iter().any(|each| each == name));
        if !path.exists() && !absent.exists() && is_listed() {
            self.download(name, &path)
                .with_context(|| format!("cannot download {name} of {}", self.id))?;
        }
        Ok(path.exists().then_some(path))
    }

    pub fn lacks(&self, what: &str) -> anyhow::Error {
        match self.listing() {
            Ok(_) => anyhow!("{} has no {what}", self.id),
            Err(why) => anyhow!("the hub cache has no {what} of {}, and {why}", self.id),
        }
    }

    fn main_commit(&self) -> Result<String> {
        let reference = self.folder.join("refs/main");
        match fs::read_to_string(&reference) {
            Ok(commit) if is_commit(commit.trim()) => Ok(commit.trim().into()),
            _ => {
                let (commit, _) = self.describe("main")?;
                write(&reference, &commit)?;
                Ok(commit)
            }
        }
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

    /// Asks for a revision's commit and files, and keeps the list.
    fn describe(&self, revision: &str) -> Result<(String, Vec<String>)> {
        let request = self.at(revision)?.info_request().timeout(Duration::from_secs(15));
        let RepoInfo { sha, siblings } = request.call().map_err(explain)?.into_json()?;
        ensure!(is_commit(&sha), "the hub named the commit {sha:?}");
        let names: Vec<_> = siblings.into_iter().map(|file| file.rfilename).collect();
        write(&self.listing_path(&sha), &serde_json::to_string(&names)?)?;
        Ok((sha, names))
    }

    fn at(&self, revision: &str) -> Result<ApiRepo> {
        ensure!(!self.offline, "HF_HUB_OFFLINE is set");
        Ok(self.api.repo(Repo::with_revision(self.id.clone(), RepoType::Model, revision.into())))
    }

    fn download(&self, name: &str, path: &Path) -> Result<()> {
        let repo = self.at(&self.commit)?;
        // Replicas that start together take turns; the client's own lock gives up within seconds.
        let turn = File::create(self.folder.join(".wingbeat/lock"))?;
        if turn.try_lock().is_err() {
            log::info!("waiting for another download of {}", self.id);
            turn.lock()?;
        }
        if path.exists() {
            return Ok(());
        }
        let mut download = Download { id: &self.id, progress: None };
        let mut result = repo.download_with_progress(name, &mut download);
        if result.as_ref().is_err_and(is_stuck) {
            self.discard_unfinished()?;
            result = repo.download_with_progress(name, &mut download);
        }
        match result {
            Ok(_) => download.verify(path),
            Err(ApiError::RequestError(error)) => Err(explain(*error)),
            Err(other) => Err(anyhow!("{other}; start again to resume")),
        }
    }

    fn discard_unfinished(&self) -> Result<()> {
        for entry in fs::read_dir(self.folder.join("blobs"))? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "part") {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

/// The client cannot resume a file that was stopped after its last byte, or has too many.
fn is_stuck(error: &ApiError) -> bool {
    match error {
        ApiError::RequestError(error) => matches!(**error, ureq::Error::Status(416, _)),
        other => matches!(other, ApiError::InvalidResume),
    }
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn explain(error: ureq::Error) -> anyhow::Error {
    match error {
        ureq::Error::Status(status @ (401 | 403 | 404), _) => anyhow!(
            "the hub answered {status}; check the name, and for a gated or private model accept \
             its terms and set HF_TOKEN"
        ),
        ureq::Error::Transport(why) => anyhow!("the hub cannot be reached ({why})"),
        other => anyhow!("{other}"),
    }
}

/// All at once, since other processes read the cache without a lock.
fn write(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_extension(format!("{:x}", fastrand::u64(..)));
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| fs::write(&draft, text))
        .and_then(|()| fs::rename(&draft, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

struct Download<'a> {
    id: &'a str,
    progress: Option<Progress>,
}

impl Download<'_> {
    /// The client trusts a server to honour its range, and to close only at the end.
    fn verify(&self, path: &Path) -> Result<()> {
        let expected = self.progress.as_ref().map_or(0, Progress::total);
        let size = path.metadata()?.len();
        if size != expected {
            fs::remove_file(path.canonicalize()?)?;
            fs::remove_file(path)?;
        }
        ensure!(size == expected, "received {size} bytes of {expected}; start again");
        Ok(())
    }
}

impl hf_hub::api::Progress for &mut Download<'_> {
    fn init(&mut self, size: usize, name: &str) {
        let label = format!("downloading {name} of {}", self.id);
        if self.progress.is_none() && size > 10 << 20 {
            log::info!("{label} ({})", indicatif::HumanBytes(size as u64));
        }
        self.progress = Some(Progress::new(label, size as u64));
    }

    fn update(&mut self, size: usize) {
        self.progress.iter().for_each(|progress| progress.advance(size as u64));
    }

    fn finish(&mut self) {}
}
