//! Mistral and Codestral: Llama with a sliding window.

use anyhow::Result;

use super::parts::Parts;
use super::{Family, llama};
use crate::Model;

pub const FAMILY: Family = Family {
    model_type: "mistral",
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "hidden_act": "silu", "max_position_embeddings": 131072, "rms_norm_eps": 1e-6,
        "sliding_window": 4096, "bos_token_id": 1, "eos_token_id": 2
    }"#,
    build,
    ..llama::FAMILY
};

pub fn build(parts: &Parts) -> Result<Model> {
    let attention = llama::attention(parts)?;
    let window = parts.config.optional_size("sliding_window")?;
    let layers = parts.layers("layers", |index, at| {
        let layer =
            llama::layer(parts, at, &attention, llama::PLAIN, llama::mlp(parts, at, false)?)?;
        // Ministral has this model type too, and lists which layers have a sliding window.
        let slides = llama::slides(parts.config, index)?.unwrap_or(true);
        Ok(layer.with_window(window.filter(|_| slides)))
    })?;
    parts.model(&llama::NAMES, attention, layers)
}
