//! The generation settings in a checkpoint's config files: context length, special tokens and
//! sampling defaults.

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::config::Config;
use super::files::Files;
use super::read::read_json;

/// A checkpoint's metadata for generation. Reading it needs no weights.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Card {
    /// The hub id, or the folder's name.
    pub name: String,
    /// The config's `_name_or_path`, which is the model's name at the time that it was saved.
    pub saved_as: String,
    /// As in `config.json`.
    pub model_type: String,
    /// The config's `mlp_bias`.
    pub has_mlp_bias: bool,
    pub vocab_size: usize,
    pub context_length: usize,
    pub start_token: Option<u32>,
    /// Every end id that any of the checkpoint's config files names, the main one first.
    pub end_tokens: Vec<u32>,
    /// The `end_tokens` that a GGUF does not declare, and that were inferred from their text.
    pub guessed_end_tokens: Vec<u32>,
    /// The fill-in-the-middle prefix, suffix and middle tokens, if a GGUF declares them.
    pub fim_tokens: Option<[u32; 3]>,
    pub sampling: SamplingDefaults,
    /// The default stop strings. Only Ollama's models have these, or a `system`.
    pub stops: Vec<String>,
    /// The default system message.
    pub system: Option<String>,
    /// Whether the model has an Ollama chat template. Those are Go templates, which are not
    /// supported.
    pub has_ollama_template: bool,
}

/// The sampling settings of `generation_config.json`, of a GGUF or of Ollama's parameters.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
}

impl Card {
    /// Whether one of the model's names contains `word`, which must be in lower case.
    pub fn is_named(&self, word: &str) -> bool {
        [&self.name, &self.saved_as].iter().any(|name| name.to_lowercase().contains(word))
    }

    pub(crate) fn read(name: &str, config: &Config, files: &Files) -> Result<Self> {
        let generation = Config::optional(files, "generation_config.json")?;
        let tokenizer = Config::optional(files, "tokenizer_config.json")?;
        let vocab_size = config.size("vocab_size")?;
        let tokens = |role: &str| -> Result<Vec<u32>> {
            let key = format!("{role}_token_id");
            let mut ids = Vec::new();
            for file in [config, &generation, &tokenizer] {
                if file.states(&key) {
                    ids.extend(token_ids(file, &key)?);
                }
            }
            ids.extend(named_token(files, &tokenizer, &format!("{role}_token"))?);
            // The family's default id may be wrong for this model, so it is used only if no file
            // names one.
            if ids.is_empty() {
                ids = token_ids(config, &key)?;
            }
            let mut seen = std::collections::HashSet::new();
            let in_vocabulary = ids.into_iter().filter_map(|id| u32::try_from(id).ok());
            Ok(in_vocabulary.filter(|&id| (id as usize) < vocab_size && seen.insert(id)).collect())
        };
        Ok(Self {
            name: name.into(),
            saved_as: config.get("_name_or_path").ok().flatten().unwrap_or_default(),
            model_type: config.get("model_type")?.unwrap_or_default(),
            has_mlp_bias: config.flag("mlp_bias").unwrap_or(false),
            vocab_size,
            context_length: crate::architecture::rope::context_length(config)?,
            start_token: tokens("bos")?.first().copied(),
            end_tokens: tokens("eos")?,
            guessed_end_tokens: config.get("gguf_guessed_end_ids")?.unwrap_or_default(),
            fim_tokens: (config.get::<[u32; 3]>("gguf_fim_token_ids").ok().flatten())
                .filter(|ids| ids.iter().all(|&id| (id as usize) < vocab_size)),
            sampling: SamplingDefaults::of_generation_config(&generation)?,
            ..Self::default()
        })
    }
}

impl SamplingDefaults {
    fn of_generation_config(generation: &Config) -> Result<Self> {
        let mut this = Self::read(generation, "", ["temperature", "repetition_penalty"])?;
        // OpenAI clients expect sampling by default, so a model's preference for greedy decoding is
        // ignored.
        let is_greedy = generation.get("do_sample")? == Some(false);
        this.temperature = this.temperature.filter(|&temperature| temperature > 0.0 && !is_greedy);
        Ok(this)
    }

    /// Reads the settings whose keys begin with `prefix`. The last argument gives this format's
    /// names for the temperature and the repetition penalty.
    pub(crate) fn read(
        file: &Config,
        prefix: &str,
        [temperature, repetition]: [&str; 2],
    ) -> Result<Self> {
        let within = |name: &str, range| file.within(&format!("{prefix}{name}"), range);
        Ok(Self {
            temperature: within(temperature, 0.0..=1e4)?,
            // -1 is a common way to write "off".
            top_k: file
                .get::<i64>(&format!("{prefix}top_k"))?
                .map(|k| u32::try_from(k).unwrap_or(0)),
            top_p: within("top_p", 0.0..=1.0)?,
            min_p: within("min_p", 0.0..=1.0)?,
            // Ollama's users write 0 for "off".
            repetition_penalty: within(repetition, 0.0..=1e4)?.filter(|&penalty| penalty >= 1e-4),
            presence_penalty: within("presence_penalty", -1e4..=1e4)?,
            frequency_penalty: within("frequency_penalty", -1e4..=1e4)?,
        })
    }

    /// Fills in the missing settings from `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            temperature: self.temperature.or(other.temperature),
            top_k: self.top_k.or(other.top_k),
            top_p: self.top_p.or(other.top_p),
            min_p: self.min_p.or(other.min_p),
            repetition_penalty: self.repetition_penalty.or(other.repetition_penalty),
            presence_penalty: self.presence_penalty.or(other.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(other.frequency_penalty),
        }
    }
}

fn token_ids(file: &Config, key: &str) -> Result<Vec<i64>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a token id or a list of them")]
    enum Ids {
        One(i64),
        Several(Vec<i64>),
    }
    Ok(match file.get(key)? {
        None => Vec::new(),
        Some(Ids::One(id)) => vec![id],
        Some(Ids::Several(ids)) => ids,
    })
}

#[derive(Deserialize)]
struct AddedToken {
    id: Option<i64>,
    content: String,
}

/// The id of a token that the tokenizer's config gives as text.
fn named_token(files: &Files, tokenizer: &Config, key: &str) -> Result<Option<i64>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a token's text")]
    enum Named {
        Text(String),
        Added(AddedToken),
    }
    let named = match tokenizer.get(key)? {
        None => Config::optional(files, "special_tokens_map.json")?.get(key)?,
        named => named,
    };
    let Some(Named::Text(text) | Named::Added(AddedToken { content: text, .. })) = named else {
        return Ok(None);
    };
    let added: HashMap<String, AddedToken> =
        tokenizer.get("added_tokens_decoder")?.unwrap_or_default();
    let ids = added.iter().filter(|(_, token)| token.content == text);
    match ids.filter_map(|(id, _)| id.parse().ok()).min() {
        Some(id) => Ok(Some(id)),
        None => find_in_tokenizer(files, &text).with_context(|| format!("cannot find the {key}")),
    }
}

fn find_in_tokenizer(files: &Files, text: &str) -> Result<Option<i64>> {
    #[derive(Deserialize)]
    struct Added {
        #[serde(default)]
        added_tokens: Vec<AddedToken>,
    }
    let Some(path) = files.get("tokenizer.json")? else { return Ok(None) };
    let Added { added_tokens } = read_json(&path)?;
    // It is nearly always an added token, which avoids building the whole vocabulary.
    match added_tokens.iter().find(|token| token.content == text) {
        Some(token) => Ok(token.id),
        None => Ok(read_json::<Value>(&path)?["model"]["vocab"][text].as_i64()),
    }
}
