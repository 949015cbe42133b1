//! One file per family maps its config and weight names to a [`Model`].

mod codegen;
mod deepseek_v2;
mod deepseek_v3;
mod experts;
mod gpt2;
mod gpt_bigcode;
mod gpt_neox;
mod gptj;
mod llama;
mod mistral;
mod parts;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod starcoder2;

use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::config::Config;
use super::progress::Progress;
use super::store::Store;
use super::{Dtype, Linear, Model, Tensor};
use parts::Parts;

pub const FAMILIES: &[Family] = &[
    llama::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    mistral::FAMILY,
    starcoder2::FAMILY,
    gpt_bigcode::FAMILY,
    gpt2::FAMILY,
    gpt_neox::FAMILY,
    gptj::FAMILY,
    codegen::FAMILY,
    deepseek_v2::FAMILY,
    deepseek_v3::FAMILY,
];

/// Tables that older checkpoints carry, and that follow from the config.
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
    /// What the names of all weights but the output layer's may start with.
    prefix: &'static str,
    /// The values of absent fields, as in the family's `transformers` config class.
    pub defaults: &'static str,
    /// A field's name in Llama's config, and its name in this family's.
    pub renamed: &'static [(&'static str, &'static str)],
    build: fn(&Parts) -> Result<Model>,
}

impl Family {
    /// Also gives the config the family's defaults.
    pub fn of(config: Config) -> Result<(&'static Self, Config)> {
        let model_type = config.get::<String>("model_type")?.unwrap_or_default();
        let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) else {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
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

fn row_bytes(tensor: &Tensor, floats: Dtype) -> usize {
    let columns = tensor.columns;
    tensor.coded().map_or(columns * floats.bytes(), |coded| coded.coding.row_bytes(columns))
}

/// The same matrix, which reports to `progress` as it is read.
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
