//! Ollama writes some architectures with its own names. This translates their headers to
//! llama.cpp's.

use serde_json::Value;

use super::header::Header;

/// The prefixes of ignored tensors: a vision tower, its projector, and multi-token prediction
/// layers.
const UNREAD: [&str; 3] = ["v.", "mm.", "mtp."];
/// Substrings of metadata keys, in Ollama's form and in llama.cpp's.
const KEYS: [(&str, &str); 5] = [
    ("gptoss.", "gpt-oss."),
    (".rope.scaling.beta_fast", ".rope.scaling.yarn_beta_fast"),
    (".rope.scaling.beta_slow", ".rope.scaling.yarn_beta_slow"),
    ("mistral3.rope.scaling.mscale_all_dim", "mistral3.rope.scaling.yarn_log_multiplier"),
    ("mistral3.rope.scaling_beta", "mistral3.attention.temperature_scale"),
];
/// Suffixes of tensor names, in Ollama's form and in llama.cpp's.
const TENSORS: [(&str, &str); 4] = [
    (".attn_out.weight", ".attn_output.weight"),
    (".attn_out.bias", ".attn_output.bias"),
    (".attn_sinks", ".attn_sinks.weight"),
    (".ssm_dt", ".ssm_dt.bias"),
];

pub fn as_in_llama_cpp(mut header: Header) -> Header {
    header.tensors.retain(|tensor| !UNREAD.iter().any(|start| tensor.name.starts_with(start)));
    for tensor in &mut header.tensors {
        let renamed = TENSORS.iter().find_map(|(theirs, usual)| {
            Some(format!("{}{usual}", tensor.name.strip_suffix(theirs)?))
        });
        tensor.name = renamed.unwrap_or(std::mem::take(&mut tensor.name));
    }
    let renamed =
        |key: String| KEYS.iter().fold(key, |key, (theirs, usual)| key.replace(theirs, usual));
    header.metadata =
        header.metadata.into_iter().map(|(key, value)| (renamed(key), value)).collect();

    let (metadata, splitting) = (&mut header.metadata, "tokenizer.ggml.pre");
    let architecture =
        metadata.get("general.architecture").and_then(Value::as_str).unwrap_or_default().to_owned();
    match &*architecture {
        "gptoss" => {
            metadata.insert("general.architecture".into(), "gpt-oss".into());
            metadata.insert(splitting.into(), "gpt-4o".into());
            metadata.entry("gpt-oss.rope.scaling.type").or_insert("yarn".into());
        }
        "mistral3" if metadata.get(splitting).is_none_or(|name| name == "default") => {
            metadata.insert(splitting.into(), "tekken".into());
        }
        "qwen35" | "qwen35moe" | "qwen3next" => {
            // Ollama stores a head count for each layer, which is zero for the recurrent ones.
            if let Some(heads) =
                metadata.get_mut(&format!("{architecture}.attention.head_count_kv"))
                && let Some(most) =
                    heads.as_array().and_then(|all| all.iter().filter_map(Value::as_u64).max())
            {
                *heads = most.into();
            }
        }
        _ => {}
    }
    header
}
