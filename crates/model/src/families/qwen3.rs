//! Qwen3: Llama with a norm on each query and key head.

use anyhow::Result;

use super::llama::Style;
use super::parts::Parts;
use super::{Family, llama, qwen2};
use crate::store::Scope;
use crate::{Attention, AttentionSpec, FeedForward, Layer, Model, NormKind};

pub const FAMILY: Family = Family {
    model_type: "qwen3",
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "head_dim": 128,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "sliding_window": 4096, "max_window_layers": 28
    }"#,
    build,
    ..llama::FAMILY
};

fn build(parts: &Parts) -> Result<Model> {
    let attention = llama::attention(parts)?;
    let layers = parts.layers("layers", |index, at| {
        let layer = layer(parts, at, &attention, llama::mlp(parts, at, false)?)?;
        Ok(layer.with_window(qwen2::window(parts.config, index)?))
    })?;
    parts.model(&llama::NAMES, attention, layers)
}

pub fn layer(
    parts: &Parts,
    at: &Scope,
    attention: &AttentionSpec,
    feed_forward: FeedForward,
) -> Result<Layer> {
    let bias = parts.config.flag("attention_bias")?;
    let style = Style { qkv_bias: bias, output_bias: bias, ..llama::PLAIN };
    with_head_norms(parts, at, attention, llama::layer(parts, at, attention, style, feed_forward)?)
}

pub fn with_head_norms(
    parts: &Parts,
    at: &Scope,
    attention: &AttentionSpec,
    layer: Layer,
) -> Result<Layer> {
    let norm = |name| parts.norm(&at.at("self_attn").at(name), NormKind::Rms, attention.key_size);
    let (query_norm, key_norm) = (Some(norm("q_norm")?), Some(norm("k_norm")?));
    Ok(layer.with_attention(|plain| Attention { query_norm, key_norm, ..plain }))
}
