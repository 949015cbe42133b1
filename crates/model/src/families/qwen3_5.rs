//! Qwen3.5 and Qwen3.6: the layers of Qwen3-Coder-Next, with its experts or with a plain MLP.

use super::{Family, experts, llama, qwen3_next};
use crate::Routing;

pub const DENSE: Family = Family {
    model_type: "qwen3_5_text",
    defaults: r#"{
        "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "head_dim": 256,
        "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
        "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32
    }"#,
    build: |parts| qwen3_next::build(parts, |parts, _, at| llama::mlp(parts, at, false)),
    ..llama::FAMILY
};

pub const MOE: Family = Family {
    model_type: "qwen3_5_moe_text",
    defaults: r#"{
        "vocab_size": 248320, "hidden_size": 2048, "head_dim": 256,
        "num_hidden_layers": 40, "num_attention_heads": 16, "num_key_value_heads": 2,
        "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "num_experts_per_tok": 8, "num_experts": 256
    }"#,
    build: |parts| {
        qwen3_next::build(parts, |parts, _, at| {
            let routing = Routing { normalise: true, ..experts::by_softmax(parts.config)? };
            qwen3_next::mixture(parts, at, routing)
        })
    },
    ..qwen3_next::FAMILY
};
