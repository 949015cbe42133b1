//! CodeGen: GPT-J with its queries, keys and values packed into one matrix.

use anyhow::{Result, ensure};

use super::parts::Parts;
use super::{Family, gptj};
use crate::{Linear, Model, Projection, Tensor};

pub const FAMILY: Family = Family { model_type: "codegen", build, ..gptj::FAMILY };

/// The matrix is this many groups of queries, values and keys, in that order.
const GROUPS: usize = 4;

fn build(parts: &Parts) -> Result<Model> {
    let config = parts.config;
    // CodeGen2 has the same model type and shapes, but its number of groups is only in its custom
    // code.
    for key in ["auto_map", "head_dim"] {
        let advice = "this marks CodeGen2, which packs its heads in a way that its config does \
                      not state; use a CodeGen 1 model";
        ensure!(!config.states(key), config.fault(key, advice));
    }
    ensure!(
        config.size("num_attention_heads")?.is_multiple_of(GROUPS),
        config.fault("num_attention_heads", format!("it must be a multiple of {GROUPS}"))
    );
    gptj::build(parts, |at, _| {
        let packed = at.at("qkv_proj").weight(3 * parts.hidden, parts.hidden)?;
        let [queries, values, keys] = packed.deinterleave_three(GROUPS);
        Ok(Projection::Fused(Linear::plain(Tensor::stack(vec![queries, keys, values]), None)))
    })
}
