//! OpenAI's chat completions, text only, and Mistral's infilling, which answers in the same form.

use std::collections::HashSet;

use serde_json::{Value, json};
use wingbeat_text::{CallPart, Cursor, Vocabulary, unchanged_reply};

use super::openai::{Envelope, label};
use super::{Body, Dialect, Reading, completions, openai};
use crate::api::conversation;
use crate::api::error::Result;
use crate::api::fields::{Fields, Names};
use crate::completion::choice::{Part, Token};
use crate::completion::job::{Job, Prompt, Settings};
use crate::completion::run::Run;

const CHUNK: &str = "chat.completion.chunk";

struct Chat {
    names: Names,
    envelope: Envelope,
    with_logprobs: bool,
    /// The choices whose role has been sent.
    begun: HashSet<usize>,
}

pub fn read(body: Body) -> Result<Reading> {
    read_with(body, &[("prompt", "messages")], |fields, settings| {
        Ok(vec![job(conversation::read(fields)?, settings)])
    })
}

pub fn read_infill(body: Body) -> Result<Reading> {
    read_with(body, &[], |fields, settings| {
        completions::jobs(fields, &settings, Cursor::default(), true)
    })
}

fn read_with(
    body: Body,
    names: Names,
    jobs: fn(&mut Fields, Settings) -> Result<Vec<Job>>,
) -> Result<Reading> {
    let mut fields = Fields::new(body, names);
    let streamed = fields.is_set("stream")?;
    let mut settings = Settings::read(&mut fields)?;
    settings.max_tokens = fields.count_or_default("max_completion_tokens")?.or(settings.max_tokens);
    let top = fields.count("top_logprobs")?;
    settings.logprobs = fields.is_set("logprobs")?.then_some(top.unwrap_or(0));
    let dialect = Chat {
        names,
        envelope: Envelope::read(&mut fields, "chatcmpl")?,
        with_logprobs: settings.logprobs.is_some(),
        begun: HashSet::new(),
    };
    Ok(Reading { dialect: Box::new(dialect), jobs: jobs(&mut fields, settings)?, streamed })
}

pub fn job(chat: wingbeat_text::Chat, settings: Settings) -> Job {
    let unchanged =
        chat.messages.last().and_then(|last| unchanged_reply(&last.content)).map(Into::into);
    Job {
        prompt: Prompt::Chat(chat),
        settings: Settings { unchanged, clamps_max_tokens: true, ..settings },
    }
}

impl Dialect for Chat {
    fn names(&self) -> Names {
        self.names
    }

    fn whole(&self, run: &Run, choices: Vec<Part>) -> Value {
        let choice = |part: &Part| self.choice(run, part, "message", message(part, true, true));
        self.envelope.whole(run, "chat.completion", choices.iter().map(choice).collect())
    }

    fn chunk(&mut self, run: &Run, part: Part) -> Value {
        let delta = message(&part, self.begun.insert(part.index), false);
        self.envelope.chunk(run, CHUNK, self.choice(run, &part, "delta", delta))
    }

    fn last_chunk(&self, run: &Run) -> Option<Value> {
        self.envelope.last_chunk(run, CHUNK)
    }
}

impl Chat {
    fn choice(&self, run: &Run, part: &Part, key: &str, content: Value) -> Value {
        let tokens = part.tokens.iter().map(|token| logprobs(token, run.text.vocabulary(), false));
        let logprobs =
            self.with_logprobs.then(|| Value::from_iter([("content", Value::from_iter(tokens))]));
        openai::choice(part, key, content, logprobs)
    }
}

/// Writes a whole message, or a stream's delta.
fn message(part: &Part, has_role: bool, is_whole: bool) -> Value {
    let mut message = if has_role { json!({"role": "assistant"}) } else { json!({}) };
    let has_only_more =
        part.text.is_empty() && (!part.calls.is_empty() || !is_whole && !part.thoughts.is_empty());
    message["content"] = (!has_only_more).then_some(part.text.as_str()).into();
    if !part.thoughts.is_empty() {
        message["reasoning_content"] = part.thoughts.as_str().into();
    }
    let call = |CallPart { index, name, arguments }: &CallPart| {
        let mut call = match name {
            Some(name) => {
                json!({"id": call_id(), "type": "function", "function": {"name": name, "arguments": arguments}})
            }
            None => json!({"function": {"arguments": arguments}}),
        };
        if !is_whole {
            call["index"] = (*index).into();
        }
        call
    };
    if !part.calls.is_empty() {
        message["tool_calls"] = part.calls.iter().map(call).collect();
    }
    message
}

/// Mistral's models require tool call ids of this form, and other models accept any.
pub fn call_id() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(9).collect()
}

/// A token's log-probability and its alternatives. llama.cpp's format also has token ids
/// (`with_ids`).
pub fn logprobs(token: &Token, vocabulary: &Vocabulary, with_ids: bool) -> Value {
    let entry = |id: u32, bytes: &[u8], score| {
        let mut entry = json!({"token": label(bytes), "logprob": score, "bytes": bytes});
        if with_ids {
            entry["id"] = id.into();
        }
        entry
    };
    let mut chosen = entry(token.id, token.bytes(vocabulary), token.logprob());
    let top =
        token.alternatives(vocabulary).map(|(id, bytes, score)| entry(id, bytes, Some(score)));
    chosen["top_logprobs"] = top.collect();
    chosen
}
