//! Gemma and CodeGemma: Llama with scaled embeddings, and norms that multiply by 1 + w.

use anyhow::{Result, ensure};

use super::llama::Style;
use super::parts::Parts;
use super::{Family, llama, parts};
use crate::{Activation, Model};

pub const FAMILY: Family = Family {
    model_type: "gemma",
    defaults: r#"{
        "vocab_size": 256000, "hidden_size": 3072, "intermediate_size": 24576, "head_dim": 256,
        "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 16,
        "hidden_act": "gelu_pytorch_tanh", "max_position_embeddings": 8192, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true, "bos_token_id": 2, "eos_token_id": 1
    }"#,
    build,
    ..llama::FAMILY
};

fn build(parts: &Parts) -> Result<Model> {
    let (parts, config) = (&parts.with_norms_around_zero()?, parts.config);
    let key = "use_bidirectional_attention";
    ensure!(!config.flag(key)?, config.fault(key, "such a model does not generate text"));
    let attention = llama::attention(parts)?;
    let bias = config.flag("attention_bias")?;
    let style = Style { qkv_bias: bias, output_bias: bias, ..llama::PLAIN };
    let layers = parts.layers("layers", |_, at| {
        let mut mlp = parts.gated_mlp(&at.at("mlp"), parts.inner_size()?, false)?;
        // The published configs say `gelu`, but mean the tanh approximation.
        if mlp.up.activation == Some(Activation::Gelu) {
            mlp.up.activation = Some(Activation::GeluTanh);
        }
        llama::layer(parts, at, &attention, style, parts::dense(mlp))
    })?;
    let mut model = parts.model(&llama::NAMES, attention, layers)?;
    model.spec.embedding_scale = (parts.hidden as f32).sqrt();
    Ok(model)
}
