//! The repository that is launched: the models that it names, and the configs that it lacks.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, Hash};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fnv::FnvBuildHasher;
use tempfile::NamedTempFile;

use crate::flags::Flags;
use crate::model::pbtxt;
use crate::triton::config::{FASTERTRANSFORMER_PARAMETERS, OTHER_MODELS, render};
use crate::wire::{STREAMING_MODEL, UNARY_MODEL};

pub struct Repository {
    path: PathBuf,
    /// These are the unary model's parameters, with `model` filled in for a FauxPilot folder.
    parameters: Flags,
}

impl Repository {
    pub fn read(path: &Path) -> Result<Self> {
        let path = path::absolute(path)?;
        ensure!(
            !path.join("py-model").is_dir(),
            "{} is a py-model, with no weights; name its Hugging Face model in WINGBEAT_MODEL instead",
            path.display()
        );
        let mut parameters = parameters(&path, UNARY_MODEL)?;
        if FASTERTRANSFORMER_PARAMETERS.iter().any(|&key| parameters.contains_key(key)) {
            let folder = path.to_str().context("the repository's path is not UTF-8")?;
            parameters.entry("model".into()).or_insert(folder.into());
        }
        Ok(Self { path, parameters })
    }

    /// As `--model` takes them.
    pub fn models(&self) -> Result<Option<String>> {
        let model = |parameters: &Flags| {
            parameters
                .get("model")
                .map(|model| model.trim().to_owned())
                .filter(|model| !model.is_empty())
        };
        let Some(mut list) = model(&self.parameters) else { return Ok(None) };
        for other in
            self.parameters.get(OTHER_MODELS).into_iter().flat_map(|names| names.split(','))
        {
            let entry = model(&parameters(&self.path, other.trim())?);
            list = format!(
                "{list},{}",
                entry.with_context(|| format!("the config of {other} names no model"))?
            );
        }
        Ok(Some(list))
    }

    /// Gives the folders that Triton must load. A FauxPilot repository lacks the streaming model,
    /// and may be read-only, so a second folder holds it.
    pub fn for_triton(&self) -> Result<Vec<PathBuf>> {
        if self.path.join(STREAMING_MODEL).is_dir() {
            return Ok(vec![self.path.clone()]);
        }
        // It gets the same parameters, so that it shares the unary model's engine.
        let text = render(STREAMING_MODEL, &Vec::from_iter(self.parameters.clone()));
        Ok(vec![self.path.clone(), write_private(&self.path, &[(STREAMING_MODEL.into(), text)])?])
    }
}

fn parameters(repository: &Path, model: &str) -> Result<Flags> {
    let config = repository.join(model).join("config.pbtxt");
    let shown = config.display();
    ensure!(config.is_file(), "there is no {shown}; `wingbeat init` writes one");
    // Triton takes comments in any encoding.
    let text = fs::read(&config).with_context(|| format!("cannot read {shown}"))?;
    pbtxt::parameters(&String::from_utf8_lossy(&text))
        .with_context(|| format!("{shown} is malformed"))
}

/// Writes a repository of these models' names and configs. No process is left to remove it after
/// Triton, so every start with the same `key` uses the same folder.
pub fn write_private(key: impl Hash, configs: &[(String, String)]) -> Result<PathBuf> {
    // SAFETY: the call takes nothing, and cannot fail.
    let user = unsafe { libc::geteuid() };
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
