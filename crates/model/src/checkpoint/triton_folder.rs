//! Resolves a model folder in a Triton repository to the checkpoint that it serves.
//!
//! A checkpoint in the version folder takes precedence, as with other backends, and then the
//! `model` parameter. A streaming model also looks in its unary model's folder, so one copy serves
//! both.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::model_list::name_and_source;
use crate::{is_gguf, local_path, pbtxt};

pub const CONFIG: &str = "config.pbtxt";
/// The model that answers each request once, under the name that FauxPilot asks for.
pub const UNARY_MODEL: &str = "fastertransformer";
/// The model that streams, which the proxy uses.
pub const STREAMING_MODEL: &str = "fastertransformer_stream";
/// Each additional model in a repository has the same pair, named `NAME` and `NAME` plus this
/// suffix.
pub const STREAMING_SUFFIX: &str = "_stream";

/// Turns a model's name into a valid folder name for a Triton repository.
pub fn triton_name(name: &str) -> String {
    name.replace(['/', ':'], "-")
}

pub struct ModelFolder {
    pub path: PathBuf,
    pub version: u64,
    /// The config's `default_model_filename`, which may be empty.
    pub filename: String,
    pub parameters: BTreeMap<String, String>,
}

impl ModelFolder {
    /// Reads the folder's config, and selects the version that Triton serves by default.
    pub fn read(path: &Path) -> Result<Self> {
        let config = path.join(CONFIG);
        let bytes =
            std::fs::read(&config).with_context(|| format!("cannot read {}", config.display()))?;
        // Triton takes comments in any encoding.
        let text = String::from_utf8_lossy(&bytes);
        let malformed = || format!("{} is malformed", config.display());
        let mut versions = pbtxt::specific_versions(&text).with_context(malformed)?;
        if versions.is_empty() {
            versions.extend(entries(path).filter_map(|each| version_number(&each)));
        }
        Ok(Self {
            path: path.into(),
            version: versions.into_iter().max().unwrap_or(1),
            filename: pbtxt::default_model_filename(&text).with_context(malformed)?,
            parameters: pbtxt::parameters(&text).with_context(malformed)?,
        })
    }

    /// Gives `None` if neither the version's folder nor the config has a model.
    pub fn source(&self) -> Option<String> {
        let mut places =
            self.versions().flat_map(|version| [version.join(&self.filename), version]);
        let path = match places.find(|place| is_checkpoint(place)) {
            Some(place) => place,
            None => {
                let (_, source) = self.model_parameter()?;
                let mut beside = self.own_and_unary().map(|folder| folder.join(source));
                // Any other source is a hub id, or a path from the working directory.
                beside.find(|path| path.exists()).unwrap_or_else(|| source.into())
            }
        };
        Some(PathBuf::from_iter(path.components()).to_string_lossy().into())
    }

    /// Fails if serving `source` would ignore a checkpoint in a subfolder of the version folder.
    /// That is where `cp -r` puts one if the version folder already exists.
    pub fn check_for_misplaced_checkpoint(&self, source: &str) -> Result<()> {
        let source = local_path(source).canonicalize().ok();
        let holds_source = |folder: &PathBuf| {
            let both = source.as_ref().zip(folder.canonicalize().ok());
            both.is_some_and(|(source, folder)| source.starts_with(folder))
        };
        let inside = self.versions().flat_map(|version| entries(&version));
        let nested = Vec::from_iter(inside.filter(|path| is_checkpoint(path)));
        let is_served = self.versions().chain(nested.clone()).any(|folder| holds_source(&folder));
        match nested.first() {
            Some(unused) if !is_served => bail!(
                "{} holds a checkpoint, but other weights would be served as version {}; move its \
                 files up one folder, name it in default_model_filename, or remove it",
                unused.display(),
                self.version
            ),
            _ => Ok(()),
        }
    }

    /// The name and the source in the parameter `model`.
    pub fn model_parameter(&self) -> Option<(Option<&str>, &str)> {
        let entry = self.parameters.get("model")?.trim();
        (!entry.is_empty()).then(|| name_and_source(entry))
    }

    pub fn version_path(&self) -> PathBuf {
        self.path.join(self.version.to_string())
    }

    /// Hidden files such as `.gitkeep` do not count.
    pub fn version_has_files(&self) -> bool {
        let is_hidden = |name: &OsStr| name.as_encoded_bytes().starts_with(b".");
        entries(&self.version_path()).any(|path| !path.file_name().is_some_and(is_hidden))
    }

    fn versions(&self) -> impl Iterator<Item = PathBuf> {
        self.own_and_unary().map(|folder| folder.join(self.version.to_string()))
    }

    fn own_and_unary(&self) -> impl Iterator<Item = PathBuf> {
        let name = self.path.file_name().and_then(|name| name.to_str());
        let unary = name.and_then(|name| name.strip_suffix(STREAMING_SUFFIX));
        [self.path.clone()].into_iter().chain(unary.map(|name| self.path.with_file_name(name)))
    }
}

/// What `path` serves, if it is a Triton model's folder and not itself a checkpoint.
pub fn source_of(path: &Path) -> Result<Option<String>> {
    let is_model_folder = path.join(CONFIG).is_file() && !is_checkpoint(path);
    if is_model_folder { Ok(ModelFolder::read(path)?.source()) } else { Ok(None) }
}

/// The Triton model's name if `path` is a model folder, or its name and version if `path` is a
/// version folder.
pub fn model_at(path: &Path) -> Option<(String, Option<u64>)> {
    let path = std::path::absolute(path).ok()?;
    let name = |folder: &Path| {
        folder.file_name()?.to_str().filter(|_| folder.join(CONFIG).is_file()).map(String::from)
    };
    match name(&path) {
        Some(name) => Some((name, None)),
        None => Some((name(path.parent()?)?, Some(version_number(&path)?))),
    }
}

pub fn version_number(path: &Path) -> Option<u64> {
    path.file_name()?.to_str()?.parse().ok().filter(|_| path.is_dir())
}

/// Whether a model's folder holds just what `init` writes: its config, and an empty version 1.
pub fn holds_only_its_config(path: &Path) -> bool {
    let version = path.join("1");
    entries(path).chain(entries(&version)).all(|each| each == version || each == path.join(CONFIG))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Any single checkpoint file is enough. An incomplete upload then fails to load, instead of being
/// skipped in favour of older weights.
fn is_checkpoint(path: &Path) -> bool {
    let has_its_name = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name == "config.json"
            || name.ends_with(".safetensors")
            || name.starts_with("pytorch_model")
            || is_gguf(&name)
    };
    match path.is_file() {
        true => has_its_name(path),
        false => entries(path).any(|file| has_its_name(&file)),
    }
}
