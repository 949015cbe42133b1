//! Qwen2 and Qwen2.5-Coder: Llama with query, key and value biases.

use anyhow::Result;

use super::llama::Style;
use super::parts::Parts;
use super::{Family, llama};
use crate::Model;
use crate::checkpoint::config::Config;

pub const FAMILY: Family = Family {
    model_type: "qwen2",
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "sliding_window": 4096, "max_window_layers": 28
    }"#,
    build,
    ..llama::FAMILY
};

fn build(parts: &Parts) -> Result<Model> {
    let attention = llama::attention(parts)?;
    let style = Style { qkv_bias: true, ..llama::PLAIN };
    let layers = parts.layers("layers", |index, at| {
        let layer = llama::layer(parts, at, &attention, style, llama::mlp(parts, at, false)?)?;
        Ok(layer.with_window(window(parts.config, index)?))
    })?;
    parts.model(&llama::NAMES, attention, layers)
}

/// The sliding window, if it is enabled. Published configs give a size but disable it.
pub fn switched_window(config: &Config) -> Result<Option<usize>> {
    if config.flag("use_sliding_window")? {
        config.optional_size("sliding_window")
    } else {
        Ok(None)
    }
}

pub fn window(config: &Config, layer: usize) -> Result<Option<usize>> {
    let Some(window) = switched_window(config)? else { return Ok(None) };
    let slides = match llama::slides(config, layer)? {
        Some(slides) => slides,
        None => layer >= config.require("max_window_layers")?,
    };
    Ok(slides.then_some(window))
}
