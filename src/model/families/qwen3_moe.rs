//! Qwen3-Coder: Qwen3 with routed experts.

use anyhow::Result;

use super::parts::Parts;
use super::{Family, experts, llama, qwen2, qwen3};
use crate::model::{FeedForward, Layer, Model};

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
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let step = config.size("decoder_sparse_step")?;
    let layers = parts.layers("layers", |index, at| {
        let feed_forward = if dense_layers.contains(&index) || !(index + 1).is_multiple_of(step) {
            llama::mlp(parts, at, false)?
        } else {
            let routed = experts::routed(parts, &at.at("mlp"), experts::by_softmax(config)?)?;
            FeedForward { dense: None, routed: Some(routed) }
        };
        let layer = qwen3::layer(parts, at, &attention, feed_forward)?;
        Ok(Layer { window: qwen2::switched_window(config)?, ..layer })
    })?;
    parts.model(&llama::NAMES, attention, layers)
}
