//! GPT-J: attention and the MLP in parallel after one shared norm, and a partial rotary embedding.

use anyhow::{Result, ensure};

use super::gpt2::{NAMES, RENAMED};
use super::parts::Parts;
use super::{Family, parts};
use crate::architecture::rope;
use crate::store::Scope;
use crate::{AttentionSpec, Linear, Model, NormKind, Pairing, Projection};

pub const FAMILY: Family = Family {
    model_type: "gptj",
    prefix: "transformer",
    defaults: r#"{
        "vocab_size": 50400, "hidden_size": 4096, "num_hidden_layers": 28,
        "num_attention_heads": 16, "rotary_dim": 64, "hidden_act": "gelu_new",
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-5,
        "bos_token_id": 50256, "eos_token_id": 50256
    }"#,
    renamed: RENAMED,
    build: |parts| build(parts, |at, attention| parts.projection(at, attention, false)),
};

pub fn build(
    parts: &Parts,
    projection: impl Fn(&Scope, &AttentionSpec) -> Result<Projection>,
) -> Result<Model> {
    let mut attention = parts.even_heads()?;
    let rotary_dims = parts.config.optional_size("rotary_dim")?.unwrap_or(parts.hidden);
    ensure!(
        rotary_dims <= attention.key_size,
        parts.config.fault("rotary_dim", format!("a head has {} dimensions", attention.key_size))
    );
    attention.rope = Some(rope::plain(10_000.0, rotary_dims, Pairing::Adjacent)?);
    let layers = parts.layers("h", |_, at| {
        let norm = parts.norm(&at.at("ln_1"), NormKind::Layer, parts.hidden)?;
        Ok(parts::layer(
            &attention,
            [norm.clone(), norm],
            projection(&at.at("attn"), &attention)?,
            at.at("attn.out_proj").linear(parts.hidden, parts.hidden, false)?,
            parts::dense(parts.plain_mlp(&at.at("mlp"), ["fc_in", "fc_out"], true)?),
        ))
    })?;
    let mut model = parts.model(&NAMES, attention, layers)?;
    model.spec.parallel_residual = true;
    let head = model.head.unwrap_or_else(|| model.embedding.clone());
    model.head = Some(Linear { bias: parts.root.at(NAMES.head).bias(parts.vocab, true)?, ..head });
    Ok(model)
}
