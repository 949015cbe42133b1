//! GPT-2: learned positions, and matrices stored as inputs by outputs.

use anyhow::Result;

use super::parts::{Names, Parts};
use super::{Family, parts};
use crate::store::Scope;
use crate::{Attention, AttentionSpec, Layer, Linear, Mlp, Model, NormKind, Projection};

pub const FAMILY: Family = Family {
    model_type: "gpt2",
    prefix: "transformer",
    defaults: r#"{
        "vocab_size": 50257, "hidden_size": 768, "num_hidden_layers": 12,
        "num_attention_heads": 12, "hidden_act": "gelu_new", "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5, "scale_attn_weights": true, "tie_word_embeddings": true,
        "bos_token_id": 50256, "eos_token_id": 50256
    }"#,
    renamed: RENAMED,
    build,
};

pub const NAMES: Names = Names { embedding: "wte", final_norm: "ln_f", head: "lm_head" };

pub const RENAMED: &[(&str, &str)] = &[
    ("hidden_size", "n_embd"),
    ("intermediate_size", "n_inner"),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("max_position_embeddings", "n_positions"),
    ("hidden_act", "activation_function"),
    ("rms_norm_eps", "layer_norm_epsilon"),
];

fn build(parts: &Parts) -> Result<Model> {
    let attention = parts.even_heads()?;
    let linear = |at: Scope, outputs, inputs| -> Result<Linear> {
        // Quantisation tools transpose these matrices, and the shape of a square one would not
        // reveal that.
        let is_packed = at.has_weight() && !at.has("weight");
        anyhow::ensure!(
            !is_packed,
            "GPT-2 is not read from AWQ, GPTQ or packed weights; use its GGUF or unquantised checkpoint"
        );
        let weight = at.weight(inputs, outputs)?;
        Ok(Linear::plain(weight.transposed(), at.bias(outputs, true)?))
    };
    let (hidden, inner) = (parts.hidden, parts.inner_size()?);
    let layers = parts.layers("h", |index, at| {
        let up = linear(at.at("mlp.c_fc"), inner, hidden)?;
        let mlp = Mlp {
            up: Linear { activation: Some(parts.activation()?), ..up },
            down: linear(at.at("mlp.c_proj"), hidden, inner)?,
        };
        let qkv = linear(at.at("attn.c_attn"), 3 * hidden, hidden)?;
        let output = linear(at.at("attn.c_proj"), hidden, hidden)?;
        let is_divided = parts.config.flag("scale_attn_by_inverse_layer_idx")?;
        let divisor = if is_divided { (index + 1) as f32 } else { 1.0 };
        let layer = layer(parts, at, &attention, [qkv, output], mlp)?;
        Ok(layer.with_attention(|own| Attention { score_scale: own.score_scale / divisor, ..own }))
    })?;
    model(parts, attention, layers)
}

pub fn layer(
    parts: &Parts,
    at: &Scope,
    attention: &AttentionSpec,
    [qkv, output]: [Linear; 2],
    mlp: Mlp,
) -> Result<Layer> {
    let norm = |name| parts.norm(&at.at(name), NormKind::Layer, parts.hidden);
    let norms = [norm("ln_1")?, norm("ln_2")?];
    let layer = parts::layer(attention, norms, Projection::Fused(qkv), output, parts::dense(mlp));
    let scaled = parts.config.flag("scale_attn_weights")?;
    Ok(if scaled {
        layer
    } else {
        layer.with_attention(|own| Attention { score_scale: 1.0, ..own })
    })
}

pub fn model(parts: &Parts, attention: AttentionSpec, layers: Vec<Layer>) -> Result<Model> {
    let model = parts.model(&NAMES, attention, layers)?;
    let positions = parts.body.at("wpe").linear(model.spec.context_length, parts.hidden, false)?;
    Ok(Model { positions: Some(positions), ..model })
}
