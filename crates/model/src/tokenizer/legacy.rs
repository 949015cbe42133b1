//! The files that came before `tokenizer.json`: `vocab.json` with `merges.txt`, or `tokenizer.model`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Splitting, Token, TokenKind, byte_level, sentencepiece};
use crate::checkpoint::config::{Config, MAX_SIZE};
use crate::checkpoint::files::Files;
use crate::checkpoint::read::{read_json, read_text};

/// The equivalent of `tokenizer.json`, if the checkpoint has either older format.
pub fn from_older_files(files: &Files) -> Result<Option<Value>> {
    let config = || Config::optional(files, "tokenizer_config.json");
    if let Some(path) = files.get("tokenizer.model")? {
        let tokenizer = from_sentencepiece(&path, files, &config()?);
        return tokenizer.with_context(|| format!("cannot use {}", path.display())).map(Some);
    }
    let Some(vocabulary) = files.get("vocab.json")? else { return Ok(None) };
    let (config, merges) = (config()?, read_text(&files.require("merges.txt")?)?);
    let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    let mut tokens = Vec::new();
    for (text, id) in read_json::<BTreeMap<String, usize>>(&vocabulary)? {
        put(&mut tokens, id, text, TokenKind::Piece)?;
    }
    add_tokens(&mut tokens, files, &config)?;
    byte_level(&tokens, &merges.map(String::from).collect::<Vec<_>>(), splitting(files, &config)?)
        .map(Some)
}

/// The pre-tokenizer is only implied by the tokenizer's class, or else by the model type.
fn splitting(files: &Files, config: &Config) -> Result<&'static Splitting> {
    let model_type = Config::optional(files, "config.json")?.get::<String>("model_type")?;
    let class = config.get::<String>("tokenizer_class")?.or(model_type).unwrap_or_default();
    let name = match class
        .trim_end_matches("Fast")
        .trim_end_matches("Tokenizer")
        .to_lowercase()
        .as_str()
    {
        "gpt2" | "gptj" | "codegen" | "gptneox" | "gpt_neox" => Some("gpt-2"),
        "qwen2" | "qwen3" | "qwen3_moe" => Some("qwen2"),
        _ => None,
    };
    let advice = "how it splits text is not known; name a tokenizer.json with --tokenizer";
    name.and_then(Splitting::named).ok_or_else(|| config.fault("tokenizer_class", advice))
}

fn from_sentencepiece(path: &Path, files: &Files, config: &Config) -> Result<Value> {
    const BPE: i32 = 2;
    let Ok(Model { pieces, training, normalizer }) = Model::decode(&std::fs::read(path)?[..])
    else {
        bail!("it is not a SentencePiece model; name a tokenizer.json with --tokenizer");
    };
    let normalizer = normalizer.unwrap_or_default();
    ensure!(
        training.is_some_and(|training| training.model_type == BPE)
            && normalizer.character_map.is_empty()
            && normalizer.removes_spaces == Some(false),
        "only BPE that leaves its text as it is can be read; name a tokenizer.json with --tokenizer"
    );
    let token =
        |Piece { text, score, kind }| Token { text, score, kind: TokenKind::numbered(kind) };
    let mut tokens = pieces.into_iter().map(token).collect();
    add_tokens(&mut tokens, files, config)?;
    let mut tokenizer = sentencepiece(&tokens, normalizer.adds_space != Some(false));
    // Llama's tokenizer puts its start token first unless its config says otherwise.
    let start = tokens.iter().position(|token| token.text == "<s>");
    if let Some(id) = start.filter(|_| !config.states("add_bos_token")) {
        let template = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        tokenizer["post_processor"] = json!({
            "type": "TemplateProcessing", "single": template, "pair": template,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [id], "tokens": ["<s>"]}},
        });
    }
    Ok(tokenizer)
}

fn add_tokens(tokens: &mut Vec<Token>, files: &Files, config: &Config) -> Result<()> {
    #[derive(Deserialize)]
    struct Added {
        content: String,
        #[serde(default)]
        special: bool,
    }
    let listed =
        files.get("added_tokens.json")?.map(|path| read_json::<BTreeMap<String, usize>>(&path));
    for (text, id) in listed.transpose()?.unwrap_or_default() {
        put(tokens, id, text, TokenKind::Added)?;
    }
    for (id, Added { content, special }) in
        config.get::<BTreeMap<String, Added>>("added_tokens_decoder")?.unwrap_or_default()
    {
        let id = id.parse().with_context(|| format!("the added token {id:.100?} has no id"))?;
        put(tokens, id, content, if special { TokenKind::Special } else { TokenKind::Added })?;
    }
    // GPT-2's tokenizer class treats this token as special, whatever the files say.
    tokens
        .iter_mut()
        .filter(|token| token.text == "<|endoftext|>")
        .for_each(|token| token.kind = TokenKind::Special);
    Ok(())
}

fn put(tokens: &mut Vec<Token>, id: usize, text: String, kind: TokenKind) -> Result<()> {
    ensure!(id < MAX_SIZE, "the token {text:.100?} has the id {id}, which no model has a row for");
    tokens.resize(tokens.len().max(id + 1), Token::default());
    tokens[id] = Token { text, kind, score: 0.0 };
    Ok(())
}

/// The fields that we read of SentencePiece's `ModelProto`.
#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    training: Option<Training>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, tag = "3")]
    kind: i32,
}

#[derive(Message)]
struct Training {
    #[prost(int32, tag = "3")]
    model_type: i32,
}

/// Both flags are true when absent.
#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    character_map: Vec<u8>,
    #[prost(bool, optional, tag = "3")]
    adds_space: Option<bool>,
    #[prost(bool, optional, tag = "4")]
    removes_spaces: Option<bool>,
}
