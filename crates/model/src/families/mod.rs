//! One file per family maps its config and weight names to a [`Model`].

mod codegen;
mod deepseek_v2;
mod deepseek_v3;
mod delta_net;
mod experts;
mod gemma;
mod gpt2;
mod gpt_bigcode;
mod gpt_neox;
mod gpt_oss;
mod gptj;
mod llama;
mod mellum;
mod ministral3;
mod mistral;
mod parts;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod starcoder2;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use parts::Parts;
use serde_json::Value;

use crate::checkpoint::config::Config;
use crate::checkpoint::progress::Progress;
use crate::store::Store;
use crate::{Dtype, Linear, Model, Tensor};

pub const FAMILIES: &[Family] = &[
    llama::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_next::FAMILY,
    qwen3_5::DENSE,
    qwen3_5::MOE,
    mistral::FAMILY,
    ministral3::FAMILY,
    mellum::FAMILY,
    gemma::FAMILY,
    gpt_oss::FAMILY,
    starcoder2::FAMILY,
    gpt_bigcode::FAMILY,
    gpt2::FAMILY,
    gpt_neox::FAMILY,
    gptj::FAMILY,
    codegen::FAMILY,
    deepseek_v2::FAMILY,
    deepseek_v3::FAMILY,
];

/// The multimodal model types, each with the default type of the text model inside it.
const WITH_VISION: [(&str, &str); 3] =
    [("qwen3_5", "qwen3_5_text"), ("qwen3_5_moe", "qwen3_5_moe_text"), ("mistral3", "mistral")];

/// Buffers that older checkpoints store, but that can be derived from the config.
const DERIVED_WEIGHTS: [&str; 6] = [
    "rotary_emb.inv_freq",
    ".attn.bias",
    ".attn.masked_bias",
    ".attn.causal_mask",
    ".attention.bias",
    ".attention.masked_bias",
];

pub struct Family {
    pub model_type: &'static str,
    /// An optional prefix of all weight names except the output layer's.
    prefix: &'static str,
    /// The values of absent fields, as in the family's `transformers` config class.
    pub defaults: &'static str,
    /// A field's name in Llama's config, and its name in this family's.
    pub renamed: &'static [(&'static str, &'static str)],
    build: fn(&Parts) -> Result<Model>,
}

impl Family {
    /// Finds the config's family, and returns the config with that family's defaults.
    pub fn of(config: Config) -> Result<(&'static Self, Config)> {
        let config = text_model(config)?;
        let model_type = config.get::<String>("model_type")?.unwrap_or_default();
        let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) else {
            let known = FAMILIES.iter().map(|family| family.model_type);
            let known = Vec::from_iter(known.chain(WITH_VISION.map(|(outer, _)| outer)));
            let advice = format!("pick a model of one of these types: {}", known.join(", "));
            return Err(config.fault("model_type", advice));
        };
        let defaults = serde_json::from_str(family.defaults).context("a family's defaults")?;
        Ok((family, config.with_defaults(defaults, family.renamed)))
    }

    pub fn build(&self, config: &Config, store: &Store) -> Result<Model> {
        let model = (self.build)(&Parts::new(config, store, self.prefix)?)?;
        let derived = |name: &str| DERIVED_WEIGHTS.iter().any(|end| name.ends_with(end));
        let unexpected: Vec<_> = store.unused().filter(|name| !derived(name)).collect();
        if let Some(first) = unexpected.first() {
            bail!(
                "the weight {first} is unexpected ({} in all) in the {} model that config.json \
                 describes; check that the two are of the same model",
                unexpected.len(),
                self.model_type
            );
        }
        let is_mixed = |linear: &&Linear| {
            linear.coded().is_none() && linear.blocks.iter().any(|block| block.coded().is_some())
        };
        if model.linears().iter().any(is_mixed) {
            log::warn!(
                "a layer's experts are quantised in different ways, as act-order leaves them, so they are widened to 16 bits; --quantize int4 takes less memory"
            );
        }
        let floats = model.spec.stored;
        let blocks = model.linears().into_iter().flat_map(|linear| &linear.blocks);
        let bytes: usize = blocks.map(|block| block.rows * row_bytes(block, floats)).sum();
        let progress = Arc::new(Progress::new("reading the weights".into(), bytes as u64));
        Ok(model
            .map_linears(|_, linear| linear.with_blocks(|block| counted(block, floats, &progress))))
    }
}

/// For a multimodal checkpoint, the text model's config merged with the relevant top-level fields.
fn text_model(config: Config) -> Result<Config> {
    let model_type = config.get::<String>("model_type")?.unwrap_or_default();
    let Some(&(_, usual)) = WITH_VISION.iter().find(|(outer, _)| *outer == model_type) else {
        return Ok(config);
    };
    let text = config
        .section("text_config")?
        .ok_or_else(|| config.fault("text_config", "a value is required"))?;
    let mut fields =
        vec![("model_type", text.get::<String>("model_type")?.unwrap_or(usual.into()).into())];
    for key in ["quantization_config", "_name_or_path", "bos_token_id", "eos_token_id"] {
        fields.extend(config.get::<Value>(key)?.map(|value| (key, value)));
    }
    // Either config may set this. A checkpoint with a distinct output layer is untied regardless.
    let key = "tie_word_embeddings";
    if config.get(key)?.unwrap_or(model_type == "mistral3") {
        fields.push((key, true.into()));
    }
    Ok(text.overridden(fields))
}

fn row_bytes(tensor: &Tensor, floats: Dtype) -> usize {
    let columns = tensor.columns;
    tensor.coded().map_or(columns * floats.bytes(), |coded| coded.coding.row_bytes(columns))
}

/// Wraps a matrix so that it reports to `progress` as it is read.
fn counted(block: &Tensor, floats: Dtype, progress: &Arc<Progress>) -> Tensor {
    let (progress, bytes) = (progress.clone(), row_bytes(block, floats));
    let advance = move |rows: usize| {
        progress.advance((rows * bytes) as u64);
        Ok(())
    };
    let (columns, per_row, again) = (block.columns, block.groups_per_row(), advance.clone());
    block.inspected(
        move |values| advance(values.len() / columns),
        move |groups| again(groups.len() / per_row),
    )
}
