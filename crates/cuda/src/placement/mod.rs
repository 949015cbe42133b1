//! Chooses the GPUs, and divides a model's layers and its KV cache among them.

pub mod budget;
pub mod pipeline;
pub mod plan;
pub mod selection;
