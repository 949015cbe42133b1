//! What OpenAI's completions and chat have in common.

use serde_json::{Value, json};

use crate::api::error::Result;
use crate::api::fields::Fields;
use crate::completion::choice::{End, Part};
use crate::completion::run::Run;

/// The fields of a reply that surround its choices.
pub struct Envelope {
    id_prefix: &'static str,
    usage_at_end: bool,
    usage_in_each: bool,
}

impl Envelope {
    pub fn read(fields: &mut Fields, id_prefix: &'static str) -> Result<Self> {
        let mut options = fields.object("stream_options")?;
        let usage_at_end = options.is_set("include_usage")?;
        let usage_in_each = options.is_set("continuous_usage_stats")? && usage_at_end;
        Ok(Self { id_prefix, usage_at_end, usage_in_each })
    }

    pub fn whole(&self, run: &Run, object: &str, choices: Vec<Value>) -> Value {
        self.wrap(run, object, choices, true)
    }

    pub fn chunk(&self, run: &Run, object: &str, choice: Value) -> Value {
        self.wrap(run, object, vec![choice], self.usage_in_each)
    }

    pub fn last_chunk(&self, run: &Run, object: &str) -> Option<Value> {
        self.usage_at_end.then(|| self.wrap(run, object, Vec::new(), true))
    }

    fn wrap(&self, run: &Run, object: &str, choices: Vec<Value>, with_usage: bool) -> Value {
        let mut reply = json!({
            "id": format!("{}-{}", self.id_prefix, run.id),
            "object": object,
            "created": run.created,
            "model": *run.model,
            "system_fingerprint": run.fingerprint.get(),
        });
        reply["choices"] = choices.into();
        if with_usage {
            let usage = run.usage();
            reply["usage"] = json!({
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.completion,
                "total_tokens": usage.prompt + usage.completion,
                "prompt_tokens_details": {"cached_tokens": usage.cached},
            });
            if usage.predicted > 0 {
                reply["usage"]["completion_tokens_details"] = json!({
                    "accepted_prediction_tokens": usage.accepted,
                    "rejected_prediction_tokens": usage.predicted - usage.accepted,
                });
            }
        }
        reply
    }
}

/// Writes one choice, with `content` under `key`.
pub fn choice(part: &Part, key: &str, content: Value, logprobs: Option<Value>) -> Value {
    let reason = part.end.as_ref().map(|end| match end {
        End::Length => "length",
        End::Token(_) if part.has_calls => "tool_calls",
        _ => "stop",
    });
    let entries = [
        ("index", part.index.into()),
        (key, content),
        ("logprobs", logprobs.into()),
        ("finish_reason", reason.into()),
    ];
    Value::from_iter::<[(&str, Value); 4]>(entries)
}

/// A token as it is shown beside its log-probability.
pub fn label(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
    }
}
