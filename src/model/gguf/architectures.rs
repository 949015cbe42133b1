//! GGUF's architectures as our families: their metadata as `config.json`, and their tensors' names.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use super::Weights;
use crate::model::config::Config;

/// No head has more pairs of dimensions.
const MOST_PAIRS: usize = 4096;

pub struct Architecture {
    pub name: &'static str,
    model_type: &'static str,
    /// What the names of a layer's weights begin with, before its number.
    layers: &'static str,
    /// Pairs of GGUF's name for a weight and the family's. The first list that has a name counts.
    names: &'static [Names],
}

type Names = &'static [(&'static str, &'static str)];

const LLAMA_NAMES: Names = &[
    ("token_embd", "embed_tokens"),
    ("output_norm", "norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_kv_b", "self_attn.kv_b_proj"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
    ("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps.weight", "mlp.experts.down_proj"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
];
const STARCODER_MLP: Names = &[("ffn_up", "mlp.c_fc"), ("ffn_down", "mlp.c_proj")];
const GPT2_NAMES: Names = &[
    ("token_embd", "wte"),
    ("position_embd", "wpe"),
    ("output_norm", "ln_f"),
    ("attn_norm", "ln_1"),
    ("ffn_norm", "ln_2"),
    ("attn_qkv", "attn.c_attn"),
    ("attn_output", "attn.c_proj"),
];
const NEOX_NAMES: Names = &[
    ("token_embd", "embed_in"),
    ("output_norm", "final_layer_norm"),
    ("attn_qkv", "attention.query_key_value"),
    ("attn_output", "attention.dense"),
    ("ffn_up", "mlp.dense_h_to_4h"),
    ("ffn_down", "mlp.dense_4h_to_h"),
];

const LLAMA: Architecture =
    Architecture { name: "llama", model_type: "llama", layers: "layers", names: &[LLAMA_NAMES] };
/// GGUF turns GPT-2's matrices the usual way round, which makes it a StarCoder with more heads.
const GPT2: Architecture = Architecture {
    name: "gpt2",
    model_type: "gpt_bigcode",
    layers: "h",
    names: &[GPT2_NAMES, STARCODER_MLP, LLAMA_NAMES],
};

static ARCHITECTURES: [Architecture; 9] = [
    LLAMA,
    Architecture { name: "qwen2", model_type: "qwen2", ..LLAMA },
    Architecture { name: "qwen3", model_type: "qwen3", ..LLAMA },
    Architecture { name: "qwen3moe", model_type: "qwen3_moe", ..LLAMA },
    Architecture { name: "deepseek2", model_type: "deepseek_v2", ..LLAMA },
    Architecture {
        name: "starcoder2",
        model_type: "starcoder2",
        names: &[STARCODER_MLP, LLAMA_NAMES],
        ..LLAMA
    },
    Architecture {
        name: "gptneox",
        model_type: "gpt_neox",
        names: &[NEOX_NAMES, LLAMA_NAMES],
        ..LLAMA
    },
    Architecture { name: "starcoder", ..GPT2 },
    GPT2,
];

/// Pairs of a key, after the architecture's name, and the field that has the same value.
const FIELDS: Names = &[
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("block_count", "num_hidden_layers"),
    ("feed_forward_length", "intermediate_size"),
    ("use_parallel_residual", "use_parallel_residual"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count", "num_key_value_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.q_lora_rank", "q_lora_rank"),
    ("attention.kv_lora_rank", "kv_lora_rank"),
    ("attention.value_length", "v_head_dim"),
    ("attention.value_length_mla", "v_head_dim"),
    ("rope.freq_base", "rope_theta"),
    ("leading_dense_block_count", "first_k_dense_replace"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_shared_count", "n_shared_experts"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_group_count", "n_group"),
    ("expert_group_used_count", "topk_group"),
    ("expert_weights_scale", "routed_scaling_factor"),
    ("expert_weights_norm", "norm_topk_prob"),
];
const ROPE_FIELDS: Names = &[
    ("rope.scaling.type", "rope_type"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
];

impl Architecture {
    pub fn of(metadata: &Config) -> Result<&'static Self> {
        let key = "general.architecture";
        let name: String = metadata.require(key)?;
        let problem = match (metadata.get::<String>("general.type")?.as_deref(), &*name) {
            (Some("adapter"), _) => "the file is a LoRA adapter; merge it into its base model, as with llama-export-lora".into(),
            (Some("mmproj"), _) | (_, "clip") => "the file is a vision projector; give the model's own GGUF, which lies beside it".into(),
            _ => match ARCHITECTURES.iter().find(|architecture| architecture.name == name) {
                Some(architecture) => return Ok(architecture),
                None => format!("pick a model of one of these: {}", ARCHITECTURES.each_ref().map(|it| it.name).join(", ")),
            },
        };
        Err(metadata.fault(key, problem))
    }

    /// The family's name for a tensor. One that is not known keeps its own, and so is reported.
    pub fn weight_name(&self, name: &str) -> String {
        let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
        let part = in_layer.map_or(name, |(_, part)| part);
        let renamed = self.names.iter().copied().flatten().find_map(|(theirs, ours)| {
            let rest = part
                .strip_prefix(theirs)
                .filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
            Some(format!("{ours}{rest}"))
        });
        match (renamed, in_layer) {
            (Some(part), Some((layer, _))) => format!("{}.{layer}.{part}", self.layers),
            (renamed, _) => renamed.unwrap_or(name.into()),
        }
    }

    /// The fields of the `config.json` that describes the same model.
    pub fn fields(&self, metadata: &Config, weights: &Weights) -> Result<Map<String, Value>> {
        let key = |name: &str| format!("{}.{name}", self.name);
        let size = |name| metadata.optional_size(&key(name));
        let copied = |names: Names| -> Result<Map<String, Value>> {
            let value = |&(name, field): &(&str, &str)| {
                Ok(metadata.get::<Value>(&key(name))?.map(|it| (field.into(), it)))
            };
            names.iter().map(value).filter_map(Result::transpose).collect()
        };
        let (mut fields, mut scaling) = (copied(FIELDS)?, copied(ROPE_FIELDS)?);
        if let Some(tenth) = metadata.get::<f64>(&key("rope.scaling.yarn_log_multiplier"))? {
            scaling.extend(
                ["mscale", "mscale_all_dim"].map(|field| (field.into(), json!(10.0 * tenth))),
            );
        }
        let is_scaled =
            scaling.get("factor").and_then(Value::as_f64).is_some_and(|factor| factor > 0.0);
        if is_scaled && *scaling.entry("rope_type").or_insert("linear".into()) != "none" {
            fields.insert("rope_scaling".into(), scaling.into());
        }

        let divisors = weights.get("rope_freqs.weight");
        ensure!(
            divisors.is_none_or(|it| matches!(it.shape[..], [..=MOST_PAIRS])),
            "rope_freqs.weight is not a head's"
        );
        // A file may have been renamed, and these still tell which model it is.
        let names = ["general.name", "tokenizer.ggml.pre"]
            .map(|key| metadata.get::<String>(key).ok().flatten().unwrap_or_default());
        let has = |name| weights.contains_key(name);
        let mut more = json!({
            "model_type": self.model_type,
            "_name_or_path": names.join(" "),
            "vocab_size": weights.get("token_embd.weight").map(|weight| weight.shape[0]),
            "tie_word_embeddings": !has("output.weight"),
            "mlp_bias": has("blk.0.ffn_down.bias"),
            "multi_query": size("attention.head_count_kv")? == Some(1),
            "rope_divisors": divisors.map(|it| it.tensor.to_vec()).transpose()?,
        });
        let turned = size("rope.dimension_count")?;
        match self.name {
            "llama" | "qwen3" => more["attention_bias"] = has("blk.0.attn_q.bias").into(),
            "qwen3moe" => more["norm_topk_prob"] = true.into(),
            // The converter leaves it out, but every StarCoder2 was trained with it.
            "starcoder2" => {
                more["sliding_window"] = size("attention.sliding_window")?.unwrap_or(4096).into()
            }
            "gptneox" => {
                let head = metadata.size(&key("embedding_length"))?
                    / metadata.size(&key("attention.head_count"))?;
                // The half keeps rounding from losing a dimension.
                more["partial_rotary_factor"] =
                    turned.map(|it| ((it as f64 + 0.5) / head as f64).min(1.0)).into();
            }
            "deepseek2" => {
                const SIGMOID: usize = 2;
                let query = size("attention.key_length_mla")?.or(size("attention.key_length")?);
                more["qk_nope_head_dim"] =
                    query.zip(turned).map(|(all, turned)| all.saturating_sub(turned)).into();
                more["qk_rope_head_dim"] = turned.into();
                more["q_lora_rank"] = size("attention.q_lora_rank")?.into();
                if size("expert_gating_func")? == Some(SIGMOID) {
                    more["model_type"] = "deepseek_v3".into();
                } else if size("expert_group_count")? > Some(1) {
                    more["topk_method"] = "group_limited_greedy".into();
                }
            }
            _ => {}
        }
        fields.append(more.as_object_mut().expect("it was made as one"));
        Ok(fields)
    }
}
