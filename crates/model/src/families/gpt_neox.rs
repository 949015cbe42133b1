//! GPT-NeoX and Pythia: a parallel residual, a partial rotary embedding, and a QKV matrix
//! interleaved by head.

use anyhow::Result;

use super::parts::{Names, Parts};
use super::{Family, llama, parts};
use crate::architecture::rope;
use crate::{Model, NormKind, Pairing, Projection};

pub const FAMILY: Family = Family {
    model_type: "gpt_neox",
    prefix: "gpt_neox",
    defaults: r#"{
        "vocab_size": 50432, "hidden_size": 6144, "intermediate_size": 24576,
        "num_hidden_layers": 44, "num_attention_heads": 64, "hidden_act": "gelu",
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.25,
        "use_parallel_residual": true, "attention_bias": true, "bos_token_id": 0, "eos_token_id": 2
    }"#,
    renamed: &[
        ("rms_norm_eps", "layer_norm_eps"),
        ("rope_theta", "rotary_emb_base"),
        ("partial_rotary_factor", "rotary_pct"),
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let (config, hidden) = (parts.config, parts.hidden);
    let mut attention = parts.even_heads()?;
    let rotary_dims = (attention.key_size as f64 * rope::share(config)?) as usize;
    attention.rope = Some(rope::read(config, rotary_dims, Pairing::Halves)?);
    let bias = config.flag("attention_bias")?;
    let layers = parts.layers("layers", |_, at| {
        let qkv = at.at("attention.query_key_value").linear(3 * hidden, hidden, bias)?;
        let mlp = parts.plain_mlp(&at.at("mlp"), ["dense_h_to_4h", "dense_4h_to_h"], true)?;
        Ok(parts::layer(
            &attention,
            llama::norms(parts, at, NormKind::Layer)?,
            Projection::Fused(parts::regroup_heads(qkv, attention.heads)?),
            at.at("attention.dense").linear(hidden, hidden, bias)?,
            parts::dense(mlp),
        ))
    })?;
    let head = if parts.root.at("lm_head").has_weight() { "lm_head" } else { "embed_out" };
    let names = Names { embedding: "embed_in", final_norm: "final_layer_norm", head };
    let mut model = parts.model(&names, attention, layers)?;
    model.spec.parallel_residual = config.flag("use_parallel_residual")?;
    Ok(model)
}
