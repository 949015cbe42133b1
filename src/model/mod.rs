//! A checkpoint becomes a [`Model`]: a [`Spec`] and weights that are read when a device asks.

mod spec;
pub mod synthetic;
mod tensor;
mod weights;

use std::path::PathBuf;

pub use spec::{Attention, Pairing, Rotary, Routing, Scoring, Spec};
pub use tensor::{Dtype, Tensor};
pub use weights::{
    Activation, Convert, FeedForward, Layer, Linear, Mlp, Model, Norm, NormKind, Projection,
};

/// A model's files: a folder, or a hub repository from which each is fetched when first needed.
pub struct Checkpoint {}

/// What a checkpoint says about generating with it. Reading this needs no weights.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Card {
    /// The hub id, or the folder's name.
    pub name: String,
    pub vocab_size: usize,
    pub context_length: usize,
    pub start_token: Option<u32>,
    /// Every end id that any of the checkpoint's config files names, the main one first.
    pub end_tokens: Vec<u32>,
    pub sampling: SamplingDefaults,
}

/// The sampling settings of `generation_config.json`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl Checkpoint {
    /// `name` is a folder or a hub id.
    pub fn locate(_name: &str) -> anyhow::Result<Self> {
        todo!()
    }

    /// The local path of one of the checkpoint's files, if it has that file.
    pub fn file(&self, _name: &str) -> anyhow::Result<Option<PathBuf>> {
        todo!()
    }

    pub fn card(&self) -> anyhow::Result<Card> {
        todo!()
    }

    /// Checks every weight's name and shape, and reads only the small ones.
    pub fn model(&self) -> anyhow::Result<Model> {
        todo!()
    }
}
