//! Loads a checkpoint as a [`Model`]: a [`Spec`] and weights that are read when a device asks for
//! them.

mod architecture;
mod checkpoint;
mod families;
mod fauxpilot;
mod gguf;
mod hub;
mod store;
pub mod synthetic;
mod tensor;
#[cfg(test)]
pub mod tests;
mod tokenizer;

pub use architecture::layer::{
    Attention, Converted, DeltaNet, FeedForward, Layer, Mixer, Mlp, Projection, RoutedExperts,
};
pub use architecture::spec::{
    AttentionSpec, DeltaNetSpec, Pairing, QueryGrowth, Rope, Routing, Scoring, Spec,
};
pub use architecture::weights::{Activation, Convert, Linear, Model, Norm, NormKind, Role};
pub use checkpoint::card::{Card, SamplingDefaults};
pub use checkpoint::ollama::OllamaModel;
pub use checkpoint::read::{read_json, read_text};
pub use checkpoint::{Checkpoint, TokenizerJson, identity, local_path, model_list, triton_folder};
pub use fauxpilot::pbtxt;
pub use gguf::names::is_gguf;
pub use hub::{CachedModel, HubRefusal, HubSettings, cached_models};
pub use store::WeightFiles;
pub use tensor::{Coded, Dtype, Tensor, coding, rotation};
