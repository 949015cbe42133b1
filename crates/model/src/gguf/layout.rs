//! Undoes what GGUF's converter does to a checkpoint's matrices.

use anyhow::{Context, Result, bail, ensure};

use super::Weights;
use super::architectures::Architecture;
use super::tensors::Weight;
use crate::Tensor;
use crate::checkpoint::config::Config;

/// This is above any model's number of heads or experts. Each one costs a view, so it must be
/// bounded.
const MOST_PARTS: usize = 1 << 12;

pub fn as_in_transformers(
    architecture: &Architecture,
    config: &Config,
    mut weights: Weights,
) -> Result<Weights> {
    let (heads, kv_heads) =
        (config.size("num_attention_heads")?, config.size("num_key_value_heads")?);
    // This tensor has already been copied into the config.
    weights.remove("rope_freqs.weight");
    // Any later layers are for multi-token prediction (MTP), and are dropped.
    let layers = config.size("num_hidden_layers")?;
    let layer_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
    let has_later = weights.keys().any(|name| name.contains(".nextn."));
    weights.retain(|name, _| !has_later || layer_of(name).is_none_or(|layer| layer < layers));
    split_merged(config, &mut weights)?;
    let mut restored = Weights::new();
    while let Some((name, weight)) = weights.pop_first() {
        let mut partner = |own, other| {
            let other = name.replace(own, other);
            weights.remove(&other).with_context(|| format!("{other} is missing"))
        };
        let part = name.rsplit('.').nth(1).unwrap_or_default();
        let (new_part, weight) = match (architecture.name, part) {
            ("llama" | "mistral3", "attn_q") => {
                (part, weight.with_rows(|rows| unpair(rows, heads)))
            }
            ("llama" | "mistral3", "attn_k") => {
                (part, weight.with_rows(|rows| unpair(rows, kv_heads)))
            }
            ("gpt2" | "starcoder" | "gptneox", "attn_qkv") if kv_heads > 1 => {
                (part, weight.with_rows(|rows| by_head(rows, heads)))
            }
            (_, "ssm_conv1d") if weight.shape.len() == 2 => (part, Ok(with_axis(weight, 1))),
            (_, "ffn_gate_inp_shexp") if weight.shape.len() == 1 => {
                (part, Ok(with_axis(weight, 0)))
            }
            (name, "ffn_gate_exps") if name != "gpt-oss" => (
                "ffn_gate_up_exps",
                partner(part, "ffn_up_exps").and_then(|up| join_experts(weight, up)),
            ),
            (_, "attn_k_b") => (
                "attn_kv_b",
                partner(part, "attn_v_b").and_then(|values| join_latent(weight, values)),
            ),
            _ => (part, Ok(weight)),
        };
        let weight = weight.with_context(|| format!("cannot use the tensor {name:.100?}"))?;
        restored.insert(architecture.weight_name(&name.replacen(part, new_part, 1)), weight);
    }
    Ok(restored)
}

/// Splits the matrices that the converter stacked because they read the same input.
fn split_merged(config: &Config, weights: &mut Weights) -> Result<()> {
    let Some(heads) = config.optional_size("linear_num_value_heads")? else { return Ok(()) };
    let values = heads * config.size("linear_value_head_dim")?;
    for (merged, [first, last], last_rows) in [
        (".attn_qkv_gate.", [".attn_qkv.", ".attn_gate."], values),
        (".ssm_beta_alpha.", [".ssm_beta.", ".ssm_alpha."], heads),
    ] {
        for name in Vec::from_iter(weights.keys().filter(|name| name.contains(merged)).cloned()) {
            let Weight { tensor, dtype, .. } = weights.remove(&name).expect("it was just listed");
            let cut = tensor.rows.saturating_sub(last_rows);
            for (part, rows) in [(first, 0..cut), (last, cut..tensor.rows)] {
                let shape = vec![rows.len(), tensor.columns];
                weights.insert(
                    name.replace(merged, part),
                    Weight { shape, dtype, tensor: tensor.slice(rows) },
                );
            }
        }
    }
    Ok(())
}

/// Restores an axis of size 1, which GGUF drops.
fn with_axis(mut weight: Weight, axis: usize) -> Weight {
    weight.shape.insert(axis, 1);
    weight
}

/// GGUF permutes query and key rows so that each rotary pair is adjacent. This moves them back to
/// the two halves of their head.
fn unpair(source: Tensor, heads: usize) -> Result<Tensor> {
    ensure!(source.rows.is_multiple_of(2 * heads), "its rows do not make {heads} heads");
    let size = source.rows / heads;
    Ok(source.reordered_in_runs(
        (0..size).map(|row| 2 * (row % (size / 2)) + row / (size / 2)).collect(),
    ))
}

/// Reorders a QKV matrix from all queries, then keys, then values, to interleaved by head.
fn by_head(source: Tensor, heads: usize) -> Result<Tensor> {
    let slabs = slabs(&source, 3 * heads)?;
    let of_head = |head| slabs[head..].iter().step_by(heads).cloned();
    Ok(Tensor::stack((0..heads).flat_map(of_head).collect()))
}

fn join_experts(gates: Weight, ups: Weight) -> Result<Weight> {
    let (&[experts, inner, hidden], true) = (&gates.shape[..], gates.shape == ups.shape) else {
        bail!("it and its partner have the shapes {:?} and {:?}", gates.shape, ups.shape);
    };
    let pairs = slabs(&gates.tensor, experts)?.into_iter().zip(slabs(&ups.tensor, experts)?);
    let tensor = Tensor::stack(pairs.flat_map(<[Tensor; 2]>::from).collect());
    Ok(Weight { shape: vec![experts, 2 * inner, hidden], tensor, ..gates })
}

/// Rebuilds `kv_b_proj` for latent attention. GGUF splits it in two and transposes each head's key
/// part.
fn join_latent(keys: Weight, values: Weight) -> Result<Weight> {
    let (heads, rank) = match (&keys.shape[..], &values.shape[..]) {
        (&[heads, rank, _], &[same_heads, _, same_rank])
            if (heads, rank) == (same_heads, same_rank) =>
        {
            (heads, rank)
        }
        shapes => bail!("it and its partner have the shapes {shapes:?}"),
    };
    let pairs = slabs(&keys.tensor, heads)?.into_iter().zip(slabs(&values.tensor, heads)?);
    let tensor =
        Tensor::stack(pairs.flat_map(|(keys, values)| [keys.transposed(), values]).collect());
    Ok(Weight { shape: vec![tensor.rows, rank], tensor, ..values })
}

fn slabs(source: &Tensor, count: usize) -> Result<Vec<Tensor>> {
    ensure!(
        count <= MOST_PARTS && source.rows.is_multiple_of(count),
        "its rows do not make {count} equal parts"
    );
    let rows = source.rows / count;
    Ok((0..count).map(|index| source.slice(index * rows..(index + 1) * rows)).collect())
}
