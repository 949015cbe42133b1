//! Mellum2: Qwen3 with routed experts, and with a window and rotary settings for each type of layer.

use anyhow::Result;

use super::parts::Parts;
use super::{Family, experts, llama, qwen3, qwen3_moe};
use crate::{FeedForward, Model};

pub const FAMILY: Family = Family {
    model_type: "mellum",
    defaults: r#"{
        "vocab_size": 98304, "hidden_size": 2304, "intermediate_size": 7168, "head_dim": 128,
        "num_hidden_layers": 28, "num_attention_heads": 32, "num_key_value_heads": 4,
        "hidden_act": "silu", "max_position_embeddings": 131072, "rms_norm_eps": 1e-6,
        "sliding_window": 1024, "moe_intermediate_size": 896, "num_experts_per_tok": 8,
        "num_experts": 64, "norm_topk_prob": true,
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 500000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0}
        }
    }"#,
    build,
    ..qwen3_moe::FAMILY
};

fn build(parts: &Parts) -> Result<Model> {
    let config = parts.config;
    let attention = llama::attention(parts)?;
    let window = config.optional_size("sliding_window")?;
    let kinds: Vec<String> = config.get("mlp_layer_types")?.unwrap_or_default();
    let layers = parts.layers("layers", |index, at| {
        let feed_forward = if kinds.get(index).is_none_or(|kind| kind == "sparse") {
            let routed = experts::routed(parts, &at.at("mlp"), experts::by_softmax(config)?)?;
            FeedForward::of(None, Some(routed))
        } else {
            llama::mlp(parts, at, false)?
        };
        let slides = llama::slides(config, index)?.unwrap_or(false);
        Ok(qwen3::layer(parts, at, &attention, feed_forward)?
            .with_window(window.filter(|_| slides)))
    })?;
    parts.model(&llama::NAMES, attention, layers)
}
