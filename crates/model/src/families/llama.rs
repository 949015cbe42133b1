//! Llama, and the layout that most later families keep.

use anyhow::{Result, ensure};

use super::parts::{Names, Parts};
use super::{Family, parts};
use crate::architecture::rope;
use crate::checkpoint::config::Config;
use crate::store::Scope;
use crate::{AttentionSpec, FeedForward, Layer, Model, Norm, NormKind, Pairing};

pub const FAMILY: Family = Family {
    model_type: "llama",
    prefix: "model",
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "bos_token_id": 1, "eos_token_id": 2
    }"#,
    renamed: &[],
    build,
};

pub const NAMES: Names = Names { embedding: "embed_tokens", final_norm: "norm", head: "lm_head" };

fn build(parts: &Parts) -> Result<Model> {
    let attention = attention(parts)?;
    let bias = parts.config.flag("attention_bias")?;
    let layers = parts.layers("layers", |_, at| {
        let mlp = mlp(parts, at, parts.config.flag("mlp_bias")?)?;
        layer(parts, at, &attention, Style { qkv_bias: bias, output_bias: bias, ..PLAIN }, mlp)
    })?;
    parts.model(&NAMES, attention, layers)
}

#[derive(Clone, Copy)]
pub struct Style {
    pub norm: NormKind,
    pub qkv_bias: bool,
    pub output_bias: bool,
}

pub const PLAIN: Style = Style { norm: NormKind::Rms, qkv_bias: false, output_bias: false };

pub fn attention(parts: &Parts) -> Result<AttentionSpec> {
    ensure!(
        rope::share(parts.config)? == 1.0,
        parts.config.fault("partial_rotary_factor", "this family turns all of each head")
    );
    partial_rotary_attention(parts)
}

pub fn partial_rotary_attention(parts: &Parts) -> Result<AttentionSpec> {
    let config = parts.config;
    let heads = config.size("num_attention_heads")?;
    let kv_heads = config.optional_size("num_key_value_heads")?.unwrap_or(heads);
    ensure!(
        heads.is_multiple_of(kv_heads),
        config.fault("num_key_value_heads", format!("it must divide the {heads} query heads"))
    );
    let size = config.optional_size("head_dim")?.unwrap_or(parts.hidden / heads);
    let rotary_dims = (size as f64 * rope::share(config)?) as usize;
    Ok(AttentionSpec {
        rope: Some(rope::read(config, rotary_dims, Pairing::Halves)?),
        window_rope: rope::read_for_windows(config, rotary_dims, Pairing::Halves)?,
        ..AttentionSpec::plain(heads, kv_heads, size)
    })
}

/// Whether the config's list of layer types, if it has one, gives this layer a window.
pub fn slides(config: &Config, layer: usize) -> Result<Option<bool>> {
    let Some(types) = config.get::<Vec<String>>("layer_types")? else { return Ok(None) };
    match types.get(layer).map(String::as_str) {
        Some("sliding_attention") => Ok(Some(true)),
        Some("full_attention") => Ok(Some(false)),
        _ => Err(config.fault("layer_types", format!("layer {layer} is neither full nor sliding"))),
    }
}

pub fn mlp(parts: &Parts, layer: &Scope, bias: bool) -> Result<FeedForward> {
    Ok(parts::dense(parts.gated_mlp(&layer.at("mlp"), parts.inner_size()?, bias)?))
}

pub fn norms(parts: &Parts, layer: &Scope, kind: NormKind) -> Result<[Norm; 2]> {
    let norm = |name| parts.norm(&layer.at(name), kind, parts.hidden);
    Ok([norm("input_layernorm")?, norm("post_attention_layernorm")?])
}

pub fn layer(
    parts: &Parts,
    at: &Scope,
    attention: &AttentionSpec,
    style: Style,
    feed_forward: FeedForward,
) -> Result<Layer> {
    let inside = at.at("self_attn");
    let output = inside.at("o_proj");
    Ok(parts::layer(
        attention,
        norms(parts, at, style.norm)?,
        parts.projection(&inside, attention, style.qkv_bias)?,
        output.linear(parts.hidden, attention.output_width(), style.output_bias)?,
        feed_forward,
    ))
}
