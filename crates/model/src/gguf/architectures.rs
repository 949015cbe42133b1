//! Maps GGUF architectures and tensor names to model families and their weight names.

use anyhow::Result;

use crate::checkpoint::config::Config;

pub struct Architecture {
    pub name: &'static str,
    pub model_type: &'static str,
    /// What the names of a layer's weights begin with, before its number.
    layers: &'static str,
    /// Pairs of a GGUF tensor name and the family's weight name. The first list with a match is
    /// used.
    names: &'static [Names],
}

pub type Names = &'static [(&'static str, &'static str)];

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
const DELTA_NET_NAMES: Names = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_in", "linear_attn.in_proj_qkvz"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_ba", "linear_attn.in_proj_ba"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_a", "linear_attn.rates"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];
const GPT_OSS_NAMES: Names = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_sinks.weight", "self_attn.sinks"),
    ("ffn_gate_inp", "mlp.router"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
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
/// GGUF stores GPT-2's matrices as outputs by inputs, so it loads as a StarCoder with more KV
/// heads.
const GPT2: Architecture = Architecture {
    name: "gpt2",
    model_type: "gpt_bigcode",
    layers: "h",
    names: &[GPT2_NAMES, STARCODER_MLP, LLAMA_NAMES],
};

const QWEN_NEXT: Architecture = Architecture {
    name: "qwen3next",
    model_type: "qwen3_next",
    names: &[DELTA_NET_NAMES, LLAMA_NAMES],
    ..LLAMA
};

static ARCHITECTURES: [Architecture; 16] = [
    LLAMA,
    QWEN_NEXT,
    Architecture { name: "qwen35", model_type: "qwen3_5_text", ..QWEN_NEXT },
    Architecture { name: "qwen35moe", model_type: "qwen3_5_moe_text", ..QWEN_NEXT },
    Architecture { name: "mellum", model_type: "mellum", ..LLAMA },
    Architecture { name: "gemma", model_type: "gemma", ..LLAMA },
    Architecture { name: "mistral3", model_type: "ministral3", ..LLAMA },
    Architecture {
        name: "gpt-oss",
        model_type: "gpt_oss",
        names: &[GPT_OSS_NAMES, LLAMA_NAMES],
        ..LLAMA
    },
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

    /// The family's name for a tensor. An unknown tensor keeps its name, and is later reported as
    /// unexpected.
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
}
