//! Tests that load whole checkpoints, most of which `scripts/oracle` writes with `transformers`.

mod accuracy;
mod gguf;
mod refusals;
mod replaced;
