//! Translates a GGUF's metadata into the fields of `config.json`.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use super::Weights;
use super::architectures::{Architecture, Names};
use crate::checkpoint::config::Config;

/// These bound a head's rotary pairs and a model's layers, and are above those of any real model.
const MOST_PAIRS: usize = 4096;
const MOST_LAYERS: usize = 4096;

/// Pairs of a GGUF key (without the architecture prefix) and the equivalent config field.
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
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
    ("attention.temperature_scale", "llama_4_scaling_beta"),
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
        if let Some(multiplier) = metadata.get::<f64>(&key("rope.scaling.yarn_log_multiplier"))? {
            let weight = multiplier * if self.name == "mistral3" { 1.0 } else { 10.0 };
            scaling.extend(["mscale", "mscale_all_dim"].map(|field| (field.into(), json!(weight))));
        }
        if self.name == "gpt-oss" {
            scaling.insert("truncate".into(), false.into());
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
        // These identify the model even if its file has been renamed.
        let names = ["general.name", "tokenizer.ggml.pre"]
            .map(|key| metadata.get::<String>(key).ok().flatten().unwrap_or_default());
        let has = |name| weights.contains_key(name);
        let mut more = json!({
            "model_type": self.model_type,
            "_name_or_path": names.join(" "),
            "vocab_size": weights.get("token_embd.weight").map(|weight| weight.shape[0]),
            "tie_word_embeddings": !has("output.weight"),
            "mlp_bias": has("blk.0.ffn_down.bias"),
            "gguf_norms_have_one": true,
            "multi_query": size("attention.head_count_kv")? == Some(1),
            "rope_divisors": divisors.map(|it| it.tensor.to_vec()).transpose()?,
        });
        let rotary_dims = size("rope.dimension_count")?;
        // Adding 0.5 keeps the later truncation from losing a dimension.
        let rotary_share =
            |head: usize| rotary_dims.map(|it| ((it as f64 + 0.5) / head as f64).min(1.0));
        let layers = metadata.within(&key("block_count"), 1..=MOST_LAYERS)?.unwrap_or(0);
        let layers =
            layers.saturating_sub(metadata.get(&key("nextn_predict_layers"))?.unwrap_or(0));
        more["num_hidden_layers"] = layers.into();
        let in_each_layer = |tensor: &str, [with, without]: [&str; 2]| {
            let has = |layer| weights.contains_key(&format!("blk.{layer}.{tensor}"));
            Value::from_iter((0..layers).map(|layer| if has(layer) { with } else { without }))
        };
        match self.name {
            "qwen3next" | "qwen35" | "qwen35moe" => {
                let value_size = metadata.size(&key("ssm.inner_size"))?
                    / metadata.size(&key("ssm.time_step_rank"))?;
                more["linear_value_head_dim"] = value_size.into();
                more["partial_rotary_factor"] =
                    rotary_share(metadata.size(&key("attention.key_length"))?).into();
                more["layer_types"] =
                    in_each_layer("ssm_a", ["linear_attention", "full_attention"]);
                more["gguf_tiled_heads"] = (self.name != "qwen3next").into();
            }
            "mellum" => {
                let pattern = key("attention.sliding_window_pattern");
                let slides: Vec<bool> = match metadata.get::<Value>(&pattern)? {
                    Some(Value::Array(_)) => metadata.require(&pattern)?,
                    _ => {
                        let period = metadata.optional_size(&pattern)?.unwrap_or(4);
                        (1..=layers).map(|layer| !layer.is_multiple_of(period)).collect()
                    }
                };
                let has_window = size("attention.sliding_window")?.is_some();
                let kind = |&slides: &bool| {
                    if slides && has_window { "sliding_attention" } else { "full_attention" }
                };
                more["layer_types"] = slides.iter().map(kind).collect();
                // Rotary scaling applies only to the layers without a window.
                let base = metadata.get::<f64>(&key("rope.freq_base_swa"))?;
                more["rope_parameters"] = json!({
                    "full_attention": fields.remove("rope_scaling"),
                    "sliding_attention": {"rope_theta": base},
                });
            }
            "llama" | "qwen3" => more["attention_bias"] = has("blk.0.attn_q.bias").into(),
            "qwen3moe" => more["norm_topk_prob"] = true.into(),
            // The converter omits the window, but every StarCoder2 was trained with one.
            "starcoder2" => {
                more["sliding_window"] = size("attention.sliding_window")?.unwrap_or(4096).into()
            }
            "gptneox" => {
                let head = metadata.size(&key("embedding_length"))?
                    / metadata.size(&key("attention.head_count"))?;
                more["partial_rotary_factor"] = rotary_share(head).into();
            }
            "deepseek2" => {
                const SIGMOID: usize = 2;
                let query = size("attention.key_length_mla")?.or(size("attention.key_length")?);
                more["qk_nope_head_dim"] = query
                    .zip(rotary_dims)
                    .map(|(all, rotary_dims)| all.saturating_sub(rotary_dims))
                    .into();
                more["qk_rope_head_dim"] = rotary_dims.into();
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
