//! DeepSeek-V3: V2 with experts scored by sigmoid, and chosen by groups with a bias.

use anyhow::{Result, ensure};

use super::parts::Parts;
use super::{Family, deepseek_v2, experts};
use crate::{Model, Pairing, Routing, Scoring};

pub const FAMILY: Family = Family {
    model_type: "deepseek_v3",
    defaults: r#"{
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 61, "num_attention_heads": 128, "hidden_act": "silu",
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "bos_token_id": 0, "eos_token_id": 1,
        "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "rope_interleave": true, "first_k_dense_replace": 3, "num_experts": 256,
        "n_shared_experts": 1, "moe_intermediate_size": 2048, "routed_scaling_factor": 2.5,
        "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "norm_topk_prob": true
    }"#,
    build,
    ..deepseek_v2::FAMILY
};

fn build(parts: &Parts) -> Result<Model> {
    let config = parts.config;
    for (key, only) in [("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")] {
        let stated = config.get::<String>(key)?;
        let problem = format!("this family uses {only}");
        ensure!(stated.is_none_or(|stated| stated == only), config.fault(key, problem));
    }
    // The extra layer after the last is for multi-token prediction (MTP), and is not used.
    let extra = parts.body.at("layers").at(config.size("num_hidden_layers")?);
    if extra.has("eh_proj.weight") {
        extra.ignore();
    }
    let pairing = if config.flag("rope_interleave")? { Pairing::Adjacent } else { Pairing::Halves };
    deepseek_v2::build(parts, pairing, |mlp| {
        let plain = experts::by_softmax(config)?;
        Ok(Routing {
            scoring: Scoring::Sigmoid,
            choice_bias: mlp.vector("gate.e_score_correction_bias", plain.experts)?,
            groups: config.size("n_group")?,
            groups_kept: config.size("topk_group")?,
            group_best: 2,
            ..plain
        })
    })
}
