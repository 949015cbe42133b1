//! A Hugging Face repository, through the cache that the other hub clients use.
//!
//! All files come from one commit, the one that the cache's `refs/main` names. The list of that
//! commit's files is kept too. So a second start never asks the network, and a file that an
//! interrupted download left out is never taken for one that the model does not have.

mod client;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::read::read_json;
use client::{Client, Description};

const USUAL_TIMEOUT: Duration = Duration::from_secs(30);

pub struct HubSettings {
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    /// How long a download may wait for its next byte.
    pub timeout: Duration,
}

impl HubSettings {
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
        let timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Some(USUAL_TIMEOUT), |text| {
            let timeout = Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
            timeout.filter(|timeout| !timeout.is_zero())
        });
        Ok(Self {
            cache: std::path::absolute(cache.context("set HF_HOME to a folder for downloads")?)?,
            endpoint: endpoint.trim().trim_end_matches('/').into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: ["1", "true", "yes", "on"].contains(&offline.trim()),
            timeout: timeout
                .context("HF_HUB_DOWNLOAD_TIMEOUT must be a number of seconds above 0")?,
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
    client: Client,
    /// The commit's files, or why they are not known. Another client's cache does not list them.
    listing: OnceLock<Result<Vec<String>, String>>,
}

impl Repository {
    pub fn new(id: &str, settings: HubSettings) -> Result<Self> {
        let mut repository = Self {
            id: id.into(),
            folder: settings.cache.join(format!("models--{}", id.replace('/', "--"))),
            commit: String::new(),
            client: Client::new(settings)?,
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
        let path = self.path(name);
        // Python's client notes each file that it asked for in vain.
        let absent = self.folder.join(".no_exist").join(&self.commit).join(name);
        let is_listed = || self.listing().is_ok_and(|names| names.iter().any(|each| each == name));
        if !path.exists() && !absent.exists() && is_listed() {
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
        let Description { sha, siblings, .. } = self.client.describe(&self.id, revision)?;
        ensure!(is_commit(&sha), "the hub named the commit {sha:?}");
        let names: Vec<_> = siblings.into_iter().map(|file| file.rfilename).collect();
        write(&self.listing_path(&sha), &serde_json::to_string(&names)?)?;
        Ok((sha, names))
    }

    /// A file gets its name only once it is whole.
    fn download(&self, name: &str, path: &Path) -> Result<()> {
        // Replicas that start together take turns.
        let turn = File::create(self.folder.join(".wingbeat/lock"))?;
        if turn.try_lock().is_err() {
            log::info!("waiting for another download of {}", self.id);
            turn.lock()?;
        }
        if path.exists() {
            return Ok(());
        }
        let draft = self.folder.join(".wingbeat").join(&self.commit).join(name);
        [path, &draft].into_iter().filter_map(Path::parent).try_for_each(fs::create_dir_all)?;
        self.client.download(&self.id, &self.commit, name, &draft)?;
        Ok(fs::rename(draft, path)?)
    }
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// All at once, since other processes read the cache without a lock.
fn write(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_extension(format!("{:x}", fastrand::u64(..)));
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| fs::write(&draft, text))
        .and_then(|()| fs::rename(&draft, path))
        .with_context(|| format!("cannot write {}", path.display()))
}
