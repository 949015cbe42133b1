//! gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases,
//! usually in MXFP4.

use anyhow::{Result, ensure};

use super::llama::Style;
use super::parts::Parts;
use super::{Family, experts, llama, qwen3_moe};
use crate::store::Scope;
use crate::{
    Activation, Attention, FeedForward, Linear, Mlp, Model, RoutedExperts, Routing, Tensor,
};

pub const FAMILY: Family = Family {
    model_type: "gpt_oss",
    defaults: r#"{
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64,
        "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "sliding_window": 128,
        "num_experts": 128, "num_experts_per_tok": 4, "attention_bias": true, "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0,
            "truncate": false, "original_max_position_embeddings": 4096, "rope_theta": 150000.0
        }
    }"#,
    build,
    ..qwen3_moe::FAMILY
};

fn build(parts: &Parts) -> Result<Model> {
    let config = parts.config;
    for (key, only) in [("swiglu_alpha", Activation::SLOPE), ("swiglu_limit", Activation::LIMIT)] {
        let is_usual = config.get::<f32>(key)?.is_none_or(|value| value == only);
        ensure!(is_usual, config.fault(key, format!("only {only} is supported")));
    }
    let attention = llama::attention(parts)?;
    let (bias, window) = (config.flag("attention_bias")?, config.optional_size("sliding_window")?);
    let style = Style { qkv_bias: bias, output_bias: bias, ..llama::PLAIN };
    let layers = parts.layers("layers", |index, at| {
        let feed_forward = FeedForward::of(None, Some(mixture(parts, &at.at("mlp"))?));
        let sinks = Some(at.at("self_attn").vector("sinks", attention.heads)?);
        let slides = llama::slides(config, index)?.unwrap_or(index.is_multiple_of(2));
        let window = window.filter(|_| slides);
        let layer = llama::layer(parts, at, &attention, style, feed_forward)?;
        Ok(layer.with_attention(|plain| Attention { sinks, window, ..plain }))
    })?;
    parts.model(&llama::NAMES, attention, layers)
}

fn mixture(parts: &Parts, mlp: &Scope) -> Result<RoutedExperts> {
    let routing = Routing { normalise: true, ..experts::by_softmax(parts.config)? };
    experts::check(parts.config, &routing)?;
    let (count, hidden, inner) = (routing.experts, parts.hidden, parts.inner_size()?);
    let at = mlp.at("experts");
    let [gate, up, down] = if at.at("gate_proj").is_empty() {
        let both = published(&at, "gate_up_proj", [count, 2 * inner, hidden])?;
        let half = |first| {
            let biases = both.bias.iter().flatten().skip(first).step_by(2).copied();
            Linear {
                bias: Some(biases.collect()),
                ..both.with_blocks(|block| block.alternate(first))
            }
        };
        [half(0), half(1), published(&at, "down_proj", [count, hidden, inner])?]
    } else {
        let part = |name, rows, columns| in_gguf(&at.at(name), [count, rows, columns]);
        [
            part("gate_proj", inner, hidden)?,
            part("up_proj", inner, hidden)?,
            part("down_proj", hidden, inner)?,
        ]
    };
    let blocks =
        gate.blocks.into_iter().zip(up.blocks).map(|(gate, up)| Tensor::stack(vec![gate, up]));
    let biases = gate.bias.zip(up.bias).map(|(gates, ups)| {
        gates
            .chunks(inner)
            .zip(ups.chunks(inner))
            .flat_map(|(gate, up)| [gate, up].concat())
            .collect()
    });
    let up = Linear {
        blocks: blocks.collect(),
        bias: biases,
        activation: Some(Activation::ClampedSwiglu),
        gated: true,
    };
    let router = mlp.at("router").linear(count, hidden, true)?;
    Ok(RoutedExperts { router, routing, experts: Mlp { up, down } })
}

/// Experts that are not in MXFP4 are stored transposed.
fn published(at: &Scope, name: &str, shape @ [count, rows, columns]: [usize; 3]) -> Result<Linear> {
    let blocks = if at.has(name) {
        let all = at.tensor(name, &[count, columns, rows])?;
        experts::each(&all, count).iter().map(Tensor::transposed).collect()
    } else {
        experts::each(&at.mxfp4(name, shape)?, count)
    };
    let bias = Some(at.tensor(&format!("{name}_bias"), &[count, rows])?.to_vec()?);
    Ok(Linear { bias, ..Linear::of_blocks(blocks) })
}

fn in_gguf(at: &Scope, shape @ [count, rows, _]: [usize; 3]) -> Result<Linear> {
    let blocks = experts::each(&at.tensor("weight", &shape)?, count);
    Ok(Linear {
        bias: Some(at.tensor("bias", &[count, rows])?.to_vec()?),
        ..Linear::of_blocks(blocks)
    })
}
