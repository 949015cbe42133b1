//! A checkpoint becomes a [`Model`]: a [`Spec`] and weights that are read when a device asks.

mod card;
mod config;
mod families;
mod fauxpilot;
mod files;
mod fingerprint;
mod hub;
mod progress;
mod read;
mod rope;
mod spec;
mod store;
pub mod synthetic;
mod tensor;
#[cfg(test)]
pub mod tests;
mod views;
mod watch;
mod weights;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

pub use card::{Card, SamplingDefaults};
pub use fauxpilot::pbtxt;
pub use fingerprint::tokenizer_fingerprint;
pub use hub::{HubSettings, cached_models};
pub use read::{read_json, read_text};
pub use spec::{AttentionSpec, Pairing, Rope, Routing, Scoring, Spec};
pub use tensor::{Dtype, Tensor};
pub use weights::{
    Activation, Convert, FeedForward, Layer, Linear, Mlp, Model, Norm, NormKind, Projection,
    RoutedExperts,
};

use config::Config;
use families::Family;
use files::{Files, Place};
use hub::{Commit, HubName};
use store::Store;

/// A model's files: a folder, or a hub repository from which each is fetched when first needed.
pub struct Checkpoint {
    files: Files,
    fauxpilot: Option<fauxpilot::Folder>,
}

impl Checkpoint {
    /// `name` is a hub id, a Hugging Face folder, or a FauxPilot repository or model folder.
    pub fn locate(name: &str) -> Result<Self> {
        Self::of(Files::locate(name)?)
    }

    /// Gives the hub's latest commit of `name` to `fetch`, and makes it the cache's if that succeeds.
    /// Returns that commit, and the one that the cache had.
    pub fn pull(
        name: &str,
        fetch: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<(String, Option<String>)> {
        let name = HubName::parse(name).context("that is not a hub id such as owner/model")?;
        let checkpoint = Self::of(Files::on_hub(&name, Commit::Latest)?)?;
        fetch(&checkpoint)?;
        let Place::Hub(repository) = &checkpoint.files.place else { bail!("{name} is a folder") };
        Ok((repository.commit().into(), repository.make_current()?))
    }

    fn of(files: Files) -> Result<Self> {
        let fauxpilot = match &files.place {
            Place::Folder(path) => fauxpilot::Folder::find(path, &files.watch)?,
            Place::Hub(_) => None,
        };
        Ok(Self { files, fauxpilot })
    }

    /// Such a folder holds no tokenizer.
    pub fn is_fauxpilot(&self) -> bool {
        self.fauxpilot.is_some()
    }

    /// The local path of one of the checkpoint's files, if it has that file.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        self.files.get(name)
    }

    /// Gives `None` if the checkpoint has no tokenizer that can be read. It can be served anyway.
    pub fn tokenizer_fingerprint(&self) -> Option<u64> {
        let path = self.file("tokenizer.json").transpose()?;
        let fingerprint = path.and_then(|path| tokenizer_fingerprint(&path));
        let warn = |error: &_| log::warn!("cannot compare the model's tokenizer: {error:#}");
        fingerprint.inspect_err(warn).ok()
    }

    pub fn card(&self) -> Result<Card> {
        let (_, config) = self.family()?;
        let name = self.fauxpilot.as_ref().and_then(fauxpilot::Folder::name);
        Card::read(&name.unwrap_or_else(|| self.files.name()), &config, &self.files)
    }

    /// The hub's count, for a model whose weights have yet to be downloaded.
    pub fn parameters_to_download(&self) -> Option<usize> {
        match &self.files.place {
            Place::Hub(repository) => repository.parameters_to_download(),
            Place::Folder(_) => None,
        }
    }

    /// Checks every weight's name and shape, and reads only the small ones.
    pub fn model(&self) -> Result<Model> {
        let (family, config) = self.family()?;
        // Refuses an unknown rotary type before the weights are downloaded.
        rope::context_length(&config)?;
        let store = match &self.fauxpilot {
            Some(folder) => folder.store(&config, &self.files.watch)?,
            None => Store::open(&self.files, &config)?,
        };
        family.build(&config, &store)
    }

    /// Gives the model to `open`, and fails if any file that was looked at has changed by the end.
    /// That is then the likely cause of any other error, so it comes first.
    pub fn load<T>(&self, open: impl FnOnce(Model) -> Result<T>) -> Result<T> {
        let opened = self.model().and_then(open);
        self.check_unchanged().and(opened)
    }

    /// Fails if a file has changed since it was first looked at.
    pub fn check_unchanged(&self) -> Result<()> {
        self.files.watch.check()
    }

    fn family(&self) -> Result<(&'static Family, Config)> {
        ensure!(
            self.files.has("config.json") || !self.files.has("adapter_config.json"),
            "it is a LoRA adapter, not a whole model; merge it into its base model, as with PEFT's \
             merge_and_unload, and serve the result"
        );
        Family::of(match &self.fauxpilot {
            Some(folder) => folder.config()?,
            None => Config::read(&self.files.require("config.json")?)?,
        })
    }
}
