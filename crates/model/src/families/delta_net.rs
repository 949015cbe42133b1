//! Gated DeltaNet, as the families that have it store it.

use anyhow::{Result, ensure};

use super::parts::Parts;
use crate::store::Scope;
use crate::{Activation, DeltaNet, DeltaNetSpec, Linear, NormKind, Tensor};

/// This is far above any real model's sizes. It keeps a state's size in bytes from overflowing.
const MOST_SIZE: usize = 1 << 10;

pub fn spec(parts: &Parts) -> Result<DeltaNetSpec> {
    let config = parts.config;
    let size = |key, most| config.within(key, 1..=most)?.map_or_else(|| config.require(key), Ok);
    let spec = DeltaNetSpec {
        key_heads: size("linear_num_key_heads", MOST_SIZE)?,
        value_heads: size("linear_num_value_heads", MOST_SIZE)?,
        key_size: size("linear_key_head_dim", MOST_SIZE)?,
        value_size: size("linear_value_head_dim", MOST_SIZE)?,
        taps: size("linear_conv_kernel_dim", DeltaNetSpec::MOST_TAPS)?,
        is_tiled: config.flag("gguf_tiled_heads")?,
    };
    ensure!(
        spec.value_heads.is_multiple_of(spec.key_heads),
        config.fault(
            "linear_num_key_heads",
            format!("it must divide the {} value heads", spec.value_heads)
        )
    );
    ensure!(
        parts.activation()? == Activation::Silu,
        config.fault("hidden_act", "this family has SiLU")
    );
    Ok(spec)
}

pub fn weights(parts: &Parts, at: &Scope, spec: &DeltaNetSpec) -> Result<DeltaNet> {
    let (heads, width) = (spec.value_heads, spec.convolved_width());
    // A GGUF stores the rates already computed from `A_log`.
    let rates = match at.has("rates") {
        true => at.vector("rates", heads)?,
        false => at.vector("A_log", heads)?.iter().map(|log| -log.exp()).collect(),
    };
    Ok(DeltaNet {
        projections: fused_where_alike(projections(parts, at, spec)?),
        convolution: at.tensor("conv1d.weight", &[width, 1, spec.taps])?.transposed().to_vec()?,
        rates,
        step_biases: at.vector("dt_bias", heads)?,
        norm: parts.norm(&at.at("norm"), NormKind::Rms, spec.value_size)?,
    })
}

/// Returns the gate, QKV, strength and step projections. Qwen3-Coder-Next stores them fused and
/// grouped by key head.
fn projections(parts: &Parts, at: &Scope, spec: &DeltaNetSpec) -> Result<[Tensor; 4]> {
    let matrix = |name, rows| at.at(name).weight(rows, parts.hidden);
    let (group, heads) = (spec.group_size(), spec.value_heads);
    let (gates, convolved) = if at.at("in_proj_qkvz").has_weight() {
        let all = matrix("in_proj_qkvz", spec.convolved_width() + spec.value_width())?;
        let (keys, values) = (spec.key_size, group * spec.value_size);
        let [queries, keys, values, gates] = all.deinterleave([keys, keys, values, values]);
        (gates, Tensor::stack(vec![queries, keys, values]))
    } else {
        (matrix("in_proj_z", spec.value_width())?, matrix("in_proj_qkv", spec.convolved_width())?)
    };
    let [strengths, steps] = match at.at("in_proj_ba").has_weight() {
        true => matrix("in_proj_ba", 2 * heads)?.deinterleave([group; 2]),
        false => [matrix("in_proj_b", heads)?, matrix("in_proj_a", heads)?],
    };
    Ok([gates, convolved, strengths, steps])
}

/// Fuses adjacent matrices of the same quantisation type. Fusing different types would take more
/// memory than keeping them apart.
fn fused_where_alike(parts: [Tensor; 4]) -> Vec<(usize, Linear)> {
    let runs = parts.chunk_by(|a, b| a.coded() == b.coded());
    let fused = runs.scan(0, |column, run| {
        let matrix = Tensor::stack(run.to_vec());
        *column += matrix.rows;
        Some((*column - matrix.rows, Linear::plain(matrix, None)))
    });
    fused.collect()
}
