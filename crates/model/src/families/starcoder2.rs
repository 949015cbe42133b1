//! StarCoder2: Llama's layout with LayerNorm, biases, an ungated MLP and a sliding window.

use anyhow::Result;

use super::llama::Style;
use super::parts::Parts;
use super::{Family, llama, parts};
use crate::{Model, NormKind};

pub const FAMILY: Family = Family {
    model_type: "starcoder2",
    prefix: "model",
    defaults: r#"{
        "vocab_size": 49152, "hidden_size": 3072, "intermediate_size": 12288,
        "num_hidden_layers": 30, "num_attention_heads": 24, "num_key_value_heads": 2,
        "hidden_act": "gelu_pytorch_tanh", "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        "use_bias": true, "tie_word_embeddings": true, "bos_token_id": 50256, "eos_token_id": 50256
    }"#,
    renamed: &[("rms_norm_eps", "norm_epsilon")],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let attention = llama::attention(parts)?;
    let bias = parts.config.flag("use_bias")?;
    let style = Style { norm: NormKind::Layer, qkv_bias: bias, output_bias: bias };
    let window = parts.config.optional_size("sliding_window")?;
    let layers = parts.layers("layers", |_, at| {
        let mlp = parts::dense(parts.plain_mlp(&at.at("mlp"), ["c_fc", "c_proj"], bias)?);
        Ok(llama::layer(parts, at, &attention, style, mlp)?.with_window(window))
    })?;
    parts.model(&llama::NAMES, attention, layers)
}
