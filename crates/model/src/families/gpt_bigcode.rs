//! StarCoder: GPT-2 with multi-query attention, and matrices stored as outputs by inputs.

use anyhow::Result;

use super::parts::Parts;
use super::{Family, gpt2, parts};
use crate::Model;

pub const FAMILY: Family = Family {
    model_type: "gpt_bigcode",
    defaults: r#"{
        "vocab_size": 50257, "hidden_size": 768, "num_hidden_layers": 12,
        "num_attention_heads": 12, "hidden_act": "gelu_pytorch_tanh", "multi_query": true,
        "max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "scale_attn_weights": true,
        "tie_word_embeddings": true, "bos_token_id": 50256, "eos_token_id": 50256
    }"#,
    build,
    ..gpt2::FAMILY
};

fn build(parts: &Parts) -> Result<Model> {
    let mut attention = parts.even_heads()?;
    let multi_query = parts.config.flag("multi_query")?;
    if multi_query {
        attention.kv_heads = 1;
    }
    let layers = parts.layers("h", |_, at| {
        let mut qkv = at.at("attn.c_attn").linear(attention.input_width(), parts.hidden, true)?;
        if !multi_query {
            qkv = parts::regroup_heads(qkv, attention.heads)?;
        }
        let output = at.at("attn.c_proj").linear(parts.hidden, parts.hidden, true)?;
        let mlp = parts.plain_mlp(&at.at("mlp"), ["c_fc", "c_proj"], true)?;
        gpt2::layer(parts, at, &attention, [qkv, output], mlp)
    })?;
    gpt2::model(parts, attention, layers)
}
