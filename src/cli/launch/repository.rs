//! The repository that is launched: the models that it names, and the configs that it lacks.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, Hash};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fnv::FnvBuildHasher;
use tempfile::NamedTempFile;
use wingbeat_model::triton_folder::{ModelFolder, STREAMING_MODEL, STREAMING_SUFFIX, UNARY_MODEL};
use wingbeat_model::{model_list, triton_folder};
use wingbeat_system::os;

use crate::repository::config_file::render;
use crate::repository::parameters::{is_for_fastertransformer, other_models};
use crate::repository::{Interface, text_models};

pub struct Repository {
    path: PathBuf,
    /// The unary model's parameters.
    parameters: BTreeMap<String, String>,
}

impl Repository {
    pub fn read(path: &Path) -> Result<Self> {
        let path = path::absolute(path)?;
        ensure!(
            !path.join("py-model").is_dir(),
            "{} is a py-model, with no weights; name its Hugging Face model in WINGBEAT_MODEL instead",
            path.display()
        );
        let config = path.join(UNARY_MODEL).join(triton_folder::CONFIG);
        ensure!(config.is_file(), "there is no {}; `wingbeat init` writes one", config.display());
        let parameters = ModelFolder::read(&path.join(UNARY_MODEL))?.parameters;
        Ok(Self { path, parameters })
    }

    /// As `--model` takes them. The proxy calls the streaming models, so their checkpoints count.
    pub fn models(&self) -> Result<Option<String>> {
        let entry = |name: &str| match self.entry(&format!("{name}{STREAMING_SUFFIX}"))? {
            None => self.entry(name),
            streaming => Ok(streaming),
        };
        let Some(first) = entry(UNARY_MODEL)? else { return Ok(None) };
        let mut entries = vec![first];
        for other in other_models(&self.parameters) {
            let missing = || format!("the config of {other} names no model");
            entries.push(entry(other)?.with_context(missing)?);
        }
        Ok(Some(entries.join(",")))
    }

    fn entry(&self, model: &str) -> Result<Option<String>> {
        let path = self.path.join(model);
        if !path.join(triton_folder::CONFIG).is_file() {
            return Ok(None);
        }
        entry_of(&ModelFolder::read(&path)?)
    }

    /// Gives the folders that Triton must load. FauxPilot's repositories lack the streaming model,
    /// and those of earlier releases lack the text models. A repository may be read-only, so a
    /// second folder holds what is missing.
    pub fn for_triton(&self, adds_text_models: bool) -> Result<Vec<PathBuf>> {
        let mut configs = Vec::new();
        // Each gets its unary model's parameters, so that it shares that model's engine.
        let mut add = |name: String, interface, unary: ModelFolder| {
            let source = entry_of(&unary)?.map(|entry| ("model".into(), entry));
            let parameters = BTreeMap::from_iter(unary.parameters.into_iter().chain(source));
            let text = render(&name, interface, &Vec::from_iter(parameters));
            configs.push((name, text));
            anyhow::Ok(())
        };
        if !self.path.join(STREAMING_MODEL).is_dir() {
            let unary = ModelFolder::read(&self.path.join(UNARY_MODEL))?;
            add(STREAMING_MODEL.into(), Interface::Streaming, unary)?;
        }
        if adds_text_models {
            for (name, unary) in text_models::missing(&self.path)? {
                add(name, Interface::Text, unary)?;
            }
        }
        if configs.is_empty() {
            return Ok(vec![self.path.clone()]);
        }
        // Triton loads all that is in the folder, so each set of models needs a folder of its own.
        let names = Vec::from_iter(configs.iter().map(|(name, _)| name));
        Ok(vec![self.path.clone(), write_private((&self.path, names), &configs)?])
    }
}

/// Names a Triton model's folder as the source, if the folder says what it serves. Whoever opens
/// that source then finds the version that is current at that time.
fn entry_of(folder: &ModelFolder) -> Result<Option<String>> {
    if folder.source().is_none() && !is_for_fastertransformer(&folder.parameters) {
        return Ok(None);
    }
    let name = folder.model_parameter().and_then(|(name, _)| name);
    let path = folder.path.to_str().context("the repository's path is not UTF-8")?;
    Ok(Some(model_list::entry(name, path)))
}

/// Writes a repository of these models' names and configs. No process remains to remove it after
/// Triton exits, so every start with the same `key` uses the same folder.
pub fn write_private(key: impl Hash, configs: &[(String, String)]) -> Result<PathBuf> {
    let user = os::user_id();
    let hash = FnvBuildHasher::default().hash_one(key);
    let folder = std::env::temp_dir().join(format!("wingbeat-{user}-{hash:016x}"));
    write(&folder, user, configs).with_context(|| {
        format!("cannot write Triton's configs to {}; set TMPDIR", folder.display())
    })?;
    Ok(folder)
}

fn write(repository: &Path, user: u32, configs: &[(String, String)]) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(repository)?;
    // The name can be guessed, and whoever can write there can make Triton load a library.
    let found = repository.symlink_metadata()?;
    let is_private = found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0;
    ensure!(is_private, "it is a link, or another user can write to it");
    for (name, text) in configs {
        let folder = repository.join(name);
        fs::create_dir_all(folder.join("1"))?;
        // Another Triton may be reading the config just now, so it is replaced in one step.
        let mut file = NamedTempFile::new_in(repository)?;
        file.write_all(text.as_bytes())?;
        file.persist(folder.join("config.pbtxt"))?;
    }
    Ok(())
}
