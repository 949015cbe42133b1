//! A checkpoint becomes a [`Model`]: a [`Spec`] and weights that are read when a device asks.

mod card;
mod checkpoint;
pub mod coding;
mod config;
mod families;
mod fauxpilot;
mod files;
mod fingerprint;
mod gguf;
mod hub;
mod layer;
mod ollama;
mod progress;
mod read;
mod rope;
pub mod rotation;
mod spec;
mod store;
pub mod synthetic;
mod tensor;
#[cfg(test)]
pub mod tests;
mod tokenizer;
mod views;
mod watch;
mod weights;

pub use card::{Card, SamplingDefaults};
pub use checkpoint::{Checkpoint, TokenizerJson, local_path};
pub use fauxpilot::pbtxt;
pub use gguf::names::is_gguf;
pub use hub::{CachedModel, HubSettings, cached_models};
pub use layer::{
    Attention, Converted, DeltaNet, FeedForward, Layer, Mixer, Mlp, Projection, RoutedExperts,
};
pub use ollama::OllamaModel;
pub use read::{read_json, read_text};
pub use spec::{AttentionSpec, DeltaNetSpec, Pairing, QueryGrowth, Rope, Routing, Scoring, Spec};
pub use store::WeightFiles;
pub use tensor::{Coded, Dtype, Tensor};
pub use weights::{Activation, Convert, Linear, Model, Norm, NormKind, Role};
