//! A checkpoint becomes a [`Model`]: a [`Spec`] and weights that are read when a device asks.

mod card;
mod config;
mod families;
mod files;
mod hub;
mod progress;
mod rotary;
mod spec;
mod store;
pub mod synthetic;
mod tensor;
mod views;
mod weights;

use std::path::PathBuf;

use anyhow::Result;

pub use card::{Card, SamplingDefaults};
pub use spec::{Attention, Pairing, Rotary, Routing, Scoring, Spec};
pub use tensor::{Dtype, Tensor};
pub use weights::{
    Activation, Convert, FeedForward, Layer, Linear, Mlp, Model, Norm, NormKind, Projection,
};

use config::Config;
use families::Family;
use files::Files;
use store::Store;

/// A model's files: a folder, or a hub repository from which each is fetched when first needed.
pub struct Checkpoint {
    files: Files,
}

impl Checkpoint {
    /// `name` is a folder or a hub id.
    pub fn locate(name: &str) -> Result<Self> {
        Ok(Self { files: Files::locate(name)? })
    }

    /// The local path of one of the checkpoint's files, if it has that file.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        self.files.get(name)
    }

    pub fn card(&self) -> Result<Card> {
        let (_, config) = self.family()?;
        Card::read(&self.files.name(), &config, &self.files)
    }

    /// Checks every weight's name and shape, and reads only the small ones.
    pub fn model(&self) -> Result<Model> {
        let (family, config) = self.family()?;
        family.build(&config, &Store::open(&self.files, &config)?)
    }

    fn family(&self) -> Result<(&'static Family, Config)> {
        Family::of(Config::read(&self.files.require("config.json")?)?)
    }
}
