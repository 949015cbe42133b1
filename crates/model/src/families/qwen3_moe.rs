//! Qwen3-Coder: Qwen3 with routed experts.

use anyhow::Result;

use super::parts::Parts;
use super::{Family, experts, llama, qwen2, qwen3};
use crate::checkpoint::config::Config;
use crate::{FeedForward, Model};

pub const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    prefix: "model",
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
        "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "sliding_window": 4096, "decoder_sparse_step": 1, "moe_intermediate_size": 768,
        "num_experts_per_tok": 8, "num_experts": 128
    }"#,
    renamed: &[("num_experts", "num_local_experts")],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let config = parts.config;
    let attention = llama::attention(parts)?;
    let layers = parts.layers("layers", |index, at| {
        let feed_forward = if is_dense(config, index)? {
            llama::mlp(parts, at, false)?
        } else {
            let routed = experts::routed(parts, &at.at("mlp"), experts::by_softmax(config)?)?;
            FeedForward::of(None, Some(routed))
        };
        let layer = qwen3::layer(parts, at, &attention, feed_forward)?;
        Ok(layer.with_window(qwen2::switched_window(config)?))
    })?;
    parts.model(&llama::NAMES, attention, layers)
}

pub fn is_dense(config: &Config, layer: usize) -> Result<bool> {
    let listed: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let step = config.optional_size("decoder_sparse_step")?.unwrap_or(1);
    Ok(listed.contains(&layer) || !(layer + 1).is_multiple_of(step))
}
