//! Qwen3-Coder-Next: Gated DeltaNet in most layers and gated attention in the rest, with a gated
//! shared expert beside the routed ones.

use anyhow::Result;

use super::parts::Parts;
use super::{Family, delta_net, experts, llama, parts, qwen3, qwen3_moe};
use crate::checkpoint::config::Config;
use crate::store::Scope;
use crate::{
    Attention, AttentionSpec, FeedForward, Layer, Linear, Mixer, Model, NormKind, Projection,
    Routing, Tensor,
};

pub const FAMILY: Family = Family {
    model_type: "qwen3_next",
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "head_dim": 256,
        "num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 2,
        "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "num_experts_per_tok": 10, "num_experts": 512, "norm_topk_prob": true
    }"#,
    build: |parts| {
        build(parts, |parts, index, at| match qwen3_moe::is_dense(parts.config, index)? {
            true => llama::mlp(parts, at, false),
            false => mixture(parts, at, experts::by_softmax(parts.config)?),
        })
    },
    ..qwen3_moe::FAMILY
};

/// `feed_forward` is called with each layer's index and scope.
pub fn build(
    parts: &Parts,
    feed_forward: fn(&Parts, usize, &Scope) -> Result<FeedForward>,
) -> Result<Model> {
    let centred = &parts.with_norms_around_zero()?;
    let (attention, spec) = (llama::partial_rotary_attention(parts)?, delta_net::spec(parts)?);
    let layers = parts.layers("layers", |index, at| {
        let feed_forward = feed_forward(parts, index, at)?;
        if !is_recurrent(parts.config, index)? {
            return gated_attention(centred, at, &attention, feed_forward);
        }
        let [mixer_norm, feed_forward_norm] = llama::norms(centred, at, NormKind::Rms)?;
        let inside = at.at("linear_attn");
        let mixer = Mixer::DeltaNet(delta_net::weights(parts, &inside, &spec)?);
        let mixer_output = inside.at("out_proj").linear(parts.hidden, spec.value_width(), false)?;
        Ok(Layer { mixer_norm, mixer, mixer_output, feed_forward_norm, feed_forward })
    })?;
    let is_hybrid = layers.iter().any(|layer| layer.attention().is_none());
    let mut model = centred.model(&llama::NAMES, attention, layers)?;
    model.spec.delta_net = is_hybrid.then_some(spec);
    Ok(model)
}

pub fn mixture(parts: &Parts, layer: &Scope, routing: Routing) -> Result<FeedForward> {
    let (at, inner) = (layer.at("mlp"), parts.config.size("shared_expert_intermediate_size")?);
    Ok(FeedForward {
        dense: Some(parts.gated_mlp(&at.at("shared_expert"), inner, false)?),
        dense_gate: Some(at.at("shared_expert_gate").linear(1, parts.hidden, false)?),
        routed: Some(experts::routed(parts, &at, routing)?),
    })
}

fn is_recurrent(config: &Config, layer: usize) -> Result<bool> {
    let Some(types) = config.get::<Vec<String>>("layer_types")? else {
        let interval = config.optional_size("full_attention_interval")?.unwrap_or(4);
        return Ok(!(layer + 1).is_multiple_of(interval));
    };
    match types.get(layer).map(String::as_str) {
        Some("linear_attention") => Ok(true),
        Some("full_attention") => Ok(false),
        _ => Err(config.fault("layer_types", format!("layer {layer} is neither full nor linear"))),
    }
}

/// In `q_proj`, each head's query rows are followed by as many rows for its output gate.
fn gated_attention(
    parts: &Parts,
    at: &Scope,
    attention: &AttentionSpec,
    feed_forward: FeedForward,
) -> Result<Layer> {
    let (inside, bias) = (at.at("self_attn"), parts.config.flag("attention_bias")?);
    let part = |name, outputs| inside.at(name).linear(outputs, parts.hidden, bias);
    let both = part("q_proj", 2 * attention.query_width())?;
    let half = |which: usize| -> Result<Linear> {
        let own = |both: &Tensor| both.deinterleave([attention.key_size; 2])[which].clone();
        let bias = both.bias.clone().map(|bias| own(&Tensor::from_values(1, bias)).to_vec());
        Ok(Linear::plain(own(&both.blocks[0]), bias.transpose()?))
    };
    let (keys, gate) = (attention.key_width(), Some(half(1)?));
    let layer = parts::layer(
        attention,
        llama::norms(parts, at, NormKind::Rms)?,
        Projection::Fused(parts::fuse([half(0)?, part("k_proj", keys)?, part("v_proj", keys)?])),
        inside.at("o_proj").linear(parts.hidden, attention.output_width(), bias)?,
        feed_forward,
    );
    let layer = qwen3::with_head_norms(parts, at, attention, layer)?;
    Ok(layer.with_attention(|plain| Attention { gate, ..plain }))
}
