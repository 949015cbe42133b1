//! Translates a GGUF's metadata into `tokenizer.json` and `tokenizer_config.json`.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use crate::checkpoint::config::Config;
use crate::tokenizer::{Splitting, Token, TokenKind, byte_level, sentencepiece};

const TOKENS: &str = "tokenizer.ggml.tokens";
/// A GGUF usually declares one end token although a chat model has two, so these count as end
/// tokens too.
const END_TEXTS: [&str; 9] = [
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
];

/// The equivalent of `tokenizer.json`.
pub fn tokenizer(metadata: &Config) -> Result<Value> {
    let texts: Vec<String> = metadata.require(TOKENS)?;
    let list = |key, absent: f64| {
        let values: Vec<f64> = metadata.get(key)?.unwrap_or_else(|| vec![absent; texts.len()]);
        ensure!(
            values.len() == texts.len(),
            metadata.fault(key, "it must have one for each token")
        );
        Ok(values)
    };
    let (kinds, scores) =
        (list("tokenizer.ggml.token_type", 1.0)?, list("tokenizer.ggml.scores", 0.0)?);
    let token = |((text, kind), score)| Token {
        text,
        kind: TokenKind::numbered(kind as i32),
        score: score as f32,
    };
    let tokens: Vec<Token> = texts.into_iter().zip(kinds).zip(scores).map(token).collect();
    match splitting(metadata)? {
        Some(splitting) => byte_level(
            &tokens,
            &metadata.require::<Vec<String>>("tokenizer.ggml.merges")?,
            splitting,
        ),
        None => Ok(sentencepiece(
            &tokens,
            metadata.get("tokenizer.ggml.add_space_prefix")? != Some(false),
        )),
    }
}

/// The equivalent of `tokenizer_config.json`.
pub fn tokenizer_config(metadata: &Config) -> Result<Value> {
    let texts: Vec<String> = metadata.require(TOKENS)?;
    let text = |role| anyhow::Ok(special_id(metadata, role)?.and_then(|id| texts.get(id)));
    let usually_starts = splitting(metadata)?.is_none_or(|splitting| splitting.has_start_token);
    Ok(json!({
        "add_bos_token": metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_starts),
        "bos_token": text("bos")?,
        "eos_token": text("eos")?,
        "unk_token": text("unknown")?,
        "pad_token": text("padding")?,
        "chat_template": metadata.get::<String>("tokenizer.chat_template")?,
    }))
}

/// The fields of `config.json` that name the start token and the end tokens.
pub fn special_fields(metadata: &Config) -> Result<Map<String, Value>> {
    let ends = ["eos", "eot", "eom"].map(|role| special_id(metadata, role).transpose());
    let mut ends: Vec<usize> = ends.into_iter().flatten().collect::<Result<_>>()?;
    let texts: Vec<String> = metadata.get(TOKENS)?.unwrap_or_default();
    let is_guessed = |id: &usize| END_TEXTS.contains(&&*texts[*id]) && !ends.contains(id);
    let guessed = Vec::from_iter((0..texts.len()).filter(is_guessed));
    ends.extend(&guessed);
    // Each marker has a newer key and an older one.
    let marker =
        |[new, old]: [&str; 2]| Ok(special_id(metadata, new)?.or(special_id(metadata, old)?));
    let markers = [["fim_pre", "prefix"], ["fim_suf", "suffix"], ["fim_mid", "middle"]].map(marker);
    let markers: Option<Vec<usize>> = markers.into_iter().collect::<Result<_>>()?;
    let fields = [
        ("bos_token_id", special_id(metadata, "bos")?.into()),
        ("eos_token_id", ends.into()),
        ("gguf_guessed_end_ids", guessed.into()),
        ("gguf_fim_token_ids", markers.into()),
    ];
    Ok(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

fn special_id(metadata: &Config, role: &str) -> Result<Option<usize>> {
    metadata.get(&format!("tokenizer.ggml.{role}_token_id"))
}

/// The pre-tokenizer of a byte-level BPE, or `None` for SentencePiece.
pub fn splitting(metadata: &Config) -> Result<Option<&'static Splitting>> {
    let (model, pre) = ("tokenizer.ggml.model", "tokenizer.ggml.pre");
    match &*metadata.require::<String>(model)? {
        "llama" => Ok(None),
        "gpt2" => {
            // Files from before the key existed lack it, and Ollama writes `default` there.
            let known = match metadata.get::<String>(pre)?.as_deref() {
                None | Some("default") => {
                    Splitting::of_vocabulary(&metadata.require::<Vec<String>>(TOKENS)?)
                }
                Some(name) => Splitting::named(name),
            };
            let advice = "how it splits text is not known; take a newer conversion, or name the \
                          model's own tokenizer with --tokenizer";
            known.map(Some).ok_or_else(|| metadata.fault(pre, advice))
        }
        _ => Err(metadata.fault(model, "only byte-level BPE and SentencePiece are read")),
    }
}
