//! Finds and reads a checkpoint's tokenizer and chat template.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use tokenizers::AddedToken;
use wingbeat_model::{Card, Checkpoint, TokenizerJson, is_gguf, read_json, read_text};

use crate::{ChatTemplate, TextModel, Tokenizer};

const TEMPLATE: &str = "chat_template.jinja";
/// CodeGen's tokenizer is this one plus tokens for runs of spaces and tabs.
const CODEGEN_BASE: &str = "openai-community/gpt2";
/// The vocabulary sizes of CodeGen checkpoints, from the tokenizer's own size to the padded size.
const CODEGEN_SIZES: std::ops::RangeInclusive<usize> = 50_295..=51_200;

struct Files {
    /// `None` means CodeGen's tokenizer, which is built by `codegen`.
    tokenizer: Option<TokenizerJson>,
    config: Value,
    template: Option<PathBuf>,
}

impl Files {
    fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let tokenizer = checkpoint.tokenizer()?;
        ensure!(
            tokenizer.is_some()
                || checkpoint.is_fauxpilot()
                    && CODEGEN_SIZES.contains(&checkpoint.card()?.vocab_size),
            "it has no tokenizer.json, vocab.json or tokenizer.model; name one with --tokenizer"
        );
        Ok(Self {
            tokenizer,
            config: checkpoint.tokenizer_config()?,
            template: checkpoint.file(TEMPLATE)?,
        })
    }

    /// `name` is the path of a `tokenizer.json`, or anything that `--model` accepts.
    fn named(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if !path.is_file() || is_gguf(name) {
            ensure!(!name.ends_with(".json"), "there is no such file");
            return Self::of(&Checkpoint::locate_tokenizer(name)?);
        }
        let beside = |file| Some(path.with_file_name(file)).filter(|path| path.is_file());
        Ok(Self {
            tokenizer: Some(TokenizerJson::File(path.into())),
            config: beside("tokenizer_config.json")
                .map_or(Ok(Value::Null), |path| read_json(&path))?,
            template: beside(TEMPLATE),
        })
    }

    fn read_tokenizer(&self) -> Result<tokenizers::Tokenizer> {
        let (json, origin) = match &self.tokenizer {
            None => return codegen(),
            Some(TokenizerJson::File(path)) => (read_text(path)?, path.display().to_string()),
            Some(TokenizerJson::Built(json)) => (json.to_string(), "the tokenizer".into()),
        };
        json.parse().map_err(|error| anyhow!("cannot read {origin}: {error}"))
    }
}

/// A model's tokenizer and template files, located but not yet parsed, since parsing is slow.
pub struct TextFiles {
    card: Card,
    files: Files,
}

impl TextFiles {
    /// Takes the checkpoint's own tokenizer unless `tokenizer` names another.
    pub fn find(checkpoint: &Checkpoint, tokenizer: Option<&str>) -> Result<Self> {
        let card = checkpoint.card()?;
        let files = match tokenizer {
            Some(name) => Files::named(name).with_context(|| format!("--tokenizer {name}"))?,
            None => Files::of(checkpoint)?,
        };
        Ok(Self { card, files })
    }

    /// Gives `None` for CodeGen's tokenizer, and for one that cannot be read.
    pub fn tokenizer_fingerprint(&self) -> Option<u64> {
        self.files.tokenizer.as_ref()?.fingerprint().ok()
    }

    pub fn read(self) -> Result<TextModel> {
        let Self { card, files } = self;
        let inner = files.read_tokenizer()?;
        // Added tokens do not count, since a checkpoint may have no embedding row for a padding
        // token.
        let size = inner.get_vocab_size(false);
        if size > card.vocab_size {
            log::warn!(
                "the tokenizer has {size} tokens and the model only {}, so prompts with the others are refused; name its own with --tokenizer",
                card.vocab_size
            );
        }
        let config = files.config;
        let template = files.template.as_deref().map(read_text).transpose()?;
        let start = start_tokens(&inner, &config, &card)?;
        let tokenizer = Tokenizer::new(inner, start, card.vocab_size)?;
        Ok(TextModel::new(card, tokenizer, ChatTemplate::new(template, &config)))
    }
}

impl Tokenizer {
    /// Loads a tokenizer without a model, and so with no start token. `name` is as for
    /// `--tokenizer`.
    pub fn alone(name: &str) -> Result<Self> {
        let inner = Files::named(name)?.read_tokenizer()?;
        let size = inner.get_vocab_size(true);
        Self::new(inner, Vec::new(), size)
    }
}

/// FauxPilot's model folders hold no tokenizer.
fn codegen() -> Result<tokenizers::Tokenizer> {
    log::info!("the model has no tokenizer.json, so CodeGen's is used; --tokenizer names another");
    let base = Files::named(CODEGEN_BASE).context("cannot fetch GPT-2's tokenizer")?;
    let mut tokenizer = base.read_tokenizer()?;
    let spaces = (2..=31).rev().map(|count| " ".repeat(count));
    let tabs = (2..=9).rev().map(|count| "\t".repeat(count));
    let runs = spaces.chain(tabs).map(|run| AddedToken::from(run, false));
    tokenizer.add_tokens(runs).map_err(|error| anyhow!(error))?;
    Ok(tokenizer)
}

/// The text of a token that `tokenizer_config.json` names, in either of its two forms.
pub(crate) fn configured_token<'a>(config: &'a Value, name: &str) -> Option<&'a str> {
    config[name].as_str().or(config[name]["content"].as_str())
}

/// The tokens that the tokenizer puts before a text. DeepSeek's tokenizer specifies them only in
/// its config.
fn start_tokens(inner: &tokenizers::Tokenizer, config: &Value, card: &Card) -> Result<Vec<u32>> {
    if config["add_bos_token"] == true {
        let named = configured_token(config, "bos_token").and_then(|name| inner.token_to_id(name));
        return Ok(named.or(card.start_token).into_iter().collect());
    }
    let sample = inner.encode_fast("a", true).map_err(|error| anyhow!(error))?;
    let marked = sample.get_ids().iter().zip(sample.get_special_tokens_mask());
    let padding = inner.get_padding().map(|padding| padding.pad_id);
    let added = marked.take_while(|&(_, &added)| added == 1).map(|(&id, _)| id);
    Ok(added.filter(|&id| Some(id) != padding).collect())
}
