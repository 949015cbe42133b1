//! The repository that is launched: the model that it names, and the streaming model if it has none.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::hash::BuildHasher;
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fnv::FnvBuildHasher;
use tempfile::NamedTempFile;

use crate::model::pbtxt;
use crate::triton::config::{FASTERTRANSFORMER_PARAMETERS, render};
use crate::wire::{STREAMING_MODEL, UNARY_MODEL};

pub struct Repository {
    path: PathBuf,
    /// These are the unary model's parameters, with `model` filled in for a FauxPilot folder.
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
        let config = path.join(UNARY_MODEL).join("config.pbtxt");
        let shown = config.display();
        ensure!(config.is_file(), "there is no {shown}; `wingbeat init` writes one");
        // Triton takes comments in any encoding.
        let text = fs::read(&config).with_context(|| format!("cannot read {shown}"))?;
        let mut parameters = pbtxt::parameters(&String::from_utf8_lossy(&text))
            .with_context(|| format!("{shown} is malformed"))?;
        if FASTERTRANSFORMER_PARAMETERS.iter().any(|&key| parameters.contains_key(key)) {
            let folder = path.to_str().context("the repository's path is not UTF-8")?;
            parameters.entry("model".into()).or_insert(folder.into());
        }
        Ok(Self { path, parameters })
    }

    pub fn model(&self) -> Option<&str> {
        self.parameters.get("model").map(|model| model.trim()).filter(|model| !model.is_empty())
    }

    /// Gives the folders that Triton must load. A FauxPilot repository lacks the streaming model,
    /// and may be read-only, so a second folder holds it.
    pub fn for_triton(&self) -> Result<Vec<PathBuf>> {
        if self.path.join(STREAMING_MODEL).is_dir() {
            return Ok(vec![self.path.clone()]);
        }
        // SAFETY: the call takes nothing, and cannot fail.
        let user = unsafe { libc::geteuid() };
        // No process is left to remove the folder after Triton, so every start uses the same one.
        let hash = FnvBuildHasher::default().hash_one(&self.path);
        let added = std::env::temp_dir().join(format!("wingbeat-{user}-{hash:016x}"));
        self.write_streaming_model(&added, user).with_context(|| {
            format!("cannot write the streaming model to {}; set TMPDIR", added.display())
        })?;
        Ok(vec![self.path.clone(), added])
    }

    /// It gets the same parameters, so that it shares the unary model's engine.
    fn write_streaming_model(&self, added: &Path, user: u32) -> Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(added)?;
        // The name can be guessed, and whoever can write there can make Triton load a library.
        let found = added.symlink_metadata()?;
        let is_private = found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0;
        ensure!(is_private, "it is a link, or another user can write to it");
        let folder = added.join(STREAMING_MODEL);
        fs::create_dir_all(folder.join("1"))?;
        let text = render(STREAMING_MODEL, &Vec::from_iter(self.parameters.clone()));
        // Another Triton may be reading the config just now, so it is replaced in one step.
        let mut file = NamedTempFile::new_in(added)?;
        file.write_all(text.as_bytes())?;
        file.persist(folder.join("config.pbtxt"))?;
        Ok(())
    }
}
