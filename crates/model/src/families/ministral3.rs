//! Ministral 3 and Devstral 2: Mistral with queries scaled by their position.

use anyhow::Result;

use super::parts::Parts;
use super::{Family, llama, mistral};
use crate::Model;
use crate::architecture::rope;

pub const FAMILY: Family = Family {
    model_type: "ministral3",
    defaults: r#"{
        "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128,
        "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8,
        "hidden_act": "silu", "max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
        "bos_token_id": 1, "eos_token_id": 2,
        "rope_parameters": {
            "type": "yarn", "rope_type": "yarn", "rope_theta": 1000000.0, "factor": 16.0,
            "original_max_position_embeddings": 16384, "max_position_embeddings": 262144,
            "beta_fast": 32.0, "beta_slow": 1.0, "mscale_all_dim": 1.0, "mscale": 1.0,
            "llama_4_scaling_beta": 0.1
        }
    }"#,
    build,
    ..llama::FAMILY
};

fn build(parts: &Parts) -> Result<Model> {
    let mut model = mistral::build(parts)?;
    model.spec.attention.query_growth = rope::query_growth(parts.config)?;
    Ok(model)
}
