//! Reads the prompt and the settings that all dialects have in common.

use std::sync::Arc;

use clap::ValueEnum;
use serde_json::Value;
use wingbeat_core::{EDITOR_CONTEXT_RANGE, MAX_BIAS_ENTRIES, MAX_SALT_BYTES, MAX_WORD_LIST_TOKENS};
use wingbeat_text::BegunLines;

use super::constraints;
use super::error::Result;
use super::fields::{Fields, list, string, whole};
use crate::completion::job::{Prompt, Settings};
use crate::completion::limits;

impl Settings {
    /// Some dialects have other names for these fields, which `fields` knows.
    pub(crate) fn read(fields: &mut Fields) -> Result<Self> {
        let stops = fields.texts("stop")?;
        limits::check("stop", stops.len(), limits::STOP_STRINGS, "strings")?;
        let longest = stops.iter().map(String::len).max().unwrap_or(0);
        limits::check("stop", longest, limits::STOP_BYTES, "bytes in one string")?;
        let biases = "an object of token ids and numbers";
        let seed = |value: Value| {
            let signed = value.as_i64().map(|seed| seed as u64);
            value.as_u64().or(signed).or_else(|| whole(value).map(u64::from))
        };
        let tokens =
            |value| Some(whole(value)? as usize).filter(|n| EDITOR_CONTEXT_RANGE.contains(n));
        let begun_lines = |value: Value| BegunLines::from_str(value.as_str()?, true).ok();
        // llama.cpp's clients use its name on OpenAI's routes too, and make it negative for no limit.
        let n_predict = whole(fields.peek("n_predict").clone());
        let is_unlimited = *fields.peek("max_tokens") == -1;
        let unseeded = *fields.peek("seed") == -1;
        let settings = Self {
            n: fields.count("n")?,
            max_tokens: fields
                .count_or_default("max_tokens")?
                .or(n_predict.map(|count| count as usize)),
            is_unlimited,
            min_tokens: fields.count("min_tokens")?.unwrap_or(0),
            temperature: fields.number("temperature")?,
            top_k: match *fields.peek("top_k") == -1 {
                true => Some(0),
                false => fields.count("top_k")?.map(|k| k as u32),
            },
            top_p: fields.number("top_p")?,
            min_p: fields.number("min_p")?,
            repetition_penalty: fields.number("repetition_penalty")?,
            presence_penalty: fields.number("presence_penalty")?,
            frequency_penalty: fields.number("frequency_penalty")?,
            logit_bias: fields.read("logit_bias", biases, logit_bias)?.unwrap_or_default(),
            seed: fields.read("seed", "a 64-bit whole number", seed)?.filter(|_| !unseeded),
            stops: stops.into(),
            stop_tokens: fields
                .read("stop_token_ids", "a list of token ids", |value| list(value, whole))?
                .unwrap_or_default(),
            ignore_eos: fields.is_set("ignore_eos")?,
            constraint: constraints::read(fields)?,
            no_healing: fields.flag("token_healing")? == Some(false),
            editor_context: fields.read(
                "editor_context",
                "a whole number from 16 to 16777216",
                tokens,
            )?,
            begun_lines: fields.read("begun_lines", "middle or prefix", begun_lines)?,
            skips_markers: fields.flag("skip_special_tokens")?,
            prediction: prediction(fields)?,
            cache_salt: cache_salt(fields)?.unwrap_or_default(),
            priority: priority(fields).unwrap_or(0),
            precomputes: fields.is_set("precompute")?,
            ..Self::default()
        };
        // Validation would catch these too, but only once they had been copied for each prompt.
        limits::check("logit_bias", settings.logit_bias.len(), MAX_BIAS_ENTRIES, "entries")?;
        limits::check("stop_token_ids", settings.stop_tokens.len(), MAX_WORD_LIST_TOKENS, "ids")?;
        Ok(settings)
    }
}

/// OpenAI's predicted output.
fn prediction(fields: &mut Fields) -> Result<Option<Arc<str>>> {
    let mut prediction = fields.object("prediction")?;
    if prediction.text("type")?.is_some_and(|kind| kind != "content") {
        return Err(prediction.invalid("type", "must be content"));
    }
    let content = prediction.text_parts("content")?.concat();
    Ok((!content.is_empty()).then(|| content.into()))
}

pub(crate) fn cache_salt(fields: &mut Fields) -> Result<Option<Vec<u8>>> {
    let salt = fields.text("cache_salt")?;
    limits::check("cache_salt", salt.as_ref().map_or(0, String::len), MAX_SALT_BYTES, "bytes")?;
    Ok(salt.map(String::into_bytes))
}

/// A request may lower its rank but not raise it, so a negative number is taken as 0. It is only a
/// hint, and some clients put a word there, so whatever is not a number is ignored.
pub(crate) fn priority(fields: &Fields) -> Option<u32> {
    fields.peek("priority").as_f64().map(|number| number.ceil() as u32)
}

/// OpenAI's `{"id": bias}`, or llama.cpp's `[[id, bias]]`.
fn logit_bias(value: Value) -> Option<Vec<(u32, f32)>> {
    let bias = |value: &Value| Some(value.as_f64()? as f32);
    match value {
        Value::Object(map) => {
            map.iter().map(|(id, value)| Some((id.parse().ok()?, bias(value)?))).collect()
        }
        pairs => list(pairs, |pair| Some((whole(pair.get(0)?.clone())?, bias(pair.get(1)?)?))),
    }
}

impl Prompt {
    /// A string, a list of ids, or a list of either. Also says whether it was such a list.
    pub(crate) fn read(
        fields: &mut Fields,
        name: &'static str,
    ) -> Result<Option<(Vec<Self>, bool)>> {
        let one = |value: Value| match value.is_string() {
            true => string(value).map(Self::Text),
            false => list(value, whole).map(Self::Tokens),
        };
        let expected = "a string, a list of token ids (whole numbers from 0), or a list of either";
        let prompts = fields.read(name, expected, |value| match value.get(0) {
            Some(Value::String(_) | Value::Array(_)) => Some((list(value, one)?, true)),
            _ => Some((vec![one(value)?], false)),
        })?;
        let count = prompts.as_ref().map_or(0, |(prompts, _)| prompts.len());
        limits::check(name, count, limits::SEQUENCES, "prompts")?;
        Ok(prompts)
    }
}
