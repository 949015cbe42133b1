//! Anthropic's `/v1/messages`, and its count of a request's tokens.

use axum::Json;
use serde_json::{Value, json};
use wingbeat_text::{Chat, Cut, Ending, Message};

use super::blocks::{Block, Blocks, Change, Kind};
use super::{Body, Dialect, Framing, Reading, chat};
use crate::api::error::{ApiError, Result};
use crate::api::fields::{Fields, Names};
use crate::api::history::{Content, History};
use crate::api::lookups::Lookup;
use crate::api::{constraints, conversation};
use crate::completion::choice::{End, Part, Usage};
use crate::completion::job::Settings;
use crate::completion::run::Run;

const NAMES: Names = &[("stop", "stop_sequences"), ("prompt", "messages")];
/// Claude Code begins its system prompt with a block of this kind, which is meant for Anthropic's
/// billing. It varies between requests, so nothing after it would be found in the prefix cache.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";
/// Clients send a thinking block back only if it has a signature. It is never checked here.
const SIGNATURE: &str = "wingbeat";

struct Messages {
    /// A client that did not ask for thinking expects the answer in the first block.
    shows_thoughts: bool,
    /// If the request has no stop strings, a match is one of the model's own, and is reported as
    /// `end_turn`.
    has_stops: bool,
    blocks: Blocks,
    has_begun: bool,
}

pub fn read(body: Body) -> Result<Reading> {
    let mut fields = Fields::new(body, NAMES);
    fields.refuse(&["mcp_servers", "container"])?;
    let shows_thoughts = asks_for_thoughts(&fields);
    let mut output = fields.object("output_config")?;
    let format = constraints::read_nested(&mut output, "output_config.format")?;
    let chat = conversation(&mut fields, output)?;
    let settings = Settings::read(&mut fields)?;
    let constraint = constraints::either(&fields, format, settings.constraint)?;
    let (has_stops, blocks) = (!settings.stops.is_empty(), Blocks::default());
    Ok(Reading {
        dialect: Box::new(Messages { shows_thoughts, has_stops, blocks, has_begun: false }),
        jobs: vec![chat::job(chat, Settings { n: None, constraint, ..settings })],
        streamed: fields.is_set("stream")?,
    })
}

pub fn count_tokens(mut lookup: Lookup) -> Result<Json<Value>> {
    let output = lookup.fields.object("output_config")?;
    let chat = conversation(&mut lookup.fields, output)?;
    Ok(Json(json!({"input_tokens": lookup.prompt_tokens(&chat)?})))
}

fn asks_for_thoughts(fields: &Fields) -> bool {
    fields.peek("thinking")["type"].as_str().is_some_and(|kind| kind != "disabled")
}

/// `output` is the request's `output_config`.
fn conversation(fields: &mut Fields, mut output: Fields) -> Result<Chat> {
    let mut history = History::default();
    let system = system_prompt(fields)?;
    if !system.is_empty() {
        history.push(Message::new("system", ""), system);
    }
    for message in fields.objects("messages")? {
        add_message(&mut history, message)?;
    }
    let messages = history.finish(fields)?;
    let is_begun = |last: &Message| last.role == "assistant" && last.calls.is_empty();
    let ending =
        if messages.last().is_some_and(is_begun) { Ending::Continued } else { Ending::NewTurn };

    let mut variables = conversation::variables(fields)?;
    variables.entry("enable_thinking").or_insert(asks_for_thoughts(fields).into());
    conversation::add_effort(&mut variables, output.text("effort")?);

    let functions = fields.objects("tools")?.into_iter().map(function).collect::<Result<_>>()?;
    let has_one_call = fields.peek("tool_choice")["disable_parallel_tool_use"] == true;
    let choice = fields.read("tool_choice", "of the type auto, any, none or tool", |value| {
        conversation::tool_choice(value["type"].as_str(), value["name"].as_str())
    })?;
    let with_tools = conversation::with_tools(fields, functions, choice)?;
    Ok(Chat { messages, ending, variables, has_one_call, ..with_tools })
}

fn system_prompt(fields: &mut Fields) -> Result<Content> {
    if !fields.peek("system").is_array() {
        return Content::read(fields, "system");
    }
    let is_billing = |block: &Fields| {
        let text = block.peek("text").as_str().unwrap_or_default();
        text.starts_with(BILLING_BLOCK) && !text.trim_end().contains('\n')
    };
    let (blocks, mut content) = (fields.objects("system")?, Content::default());
    blocks
        .into_iter()
        .filter(|block| !is_billing(block))
        .try_for_each(|block| content.add(block))?;
    Ok(content)
}

/// Each tool result in a user's message becomes a separate message, ahead of the message's other
/// content.
fn add_message(history: &mut History, mut fields: Fields) -> Result<()> {
    let mut message = Message::new(conversation::role(&mut fields)?, "");
    if !fields.peek("content").is_array() {
        history.push(message, Content::read(&mut fields, "content")?);
        return Ok(());
    }
    let (mut content, mut has_results) = (Content::default(), false);
    for mut block in fields.objects("content")? {
        match block.peek("type").as_str().unwrap_or_default() {
            "thinking" => message.reasoning.get_or_insert_default().extend(block.text("thinking")?),
            "redacted_thinking" => {}
            "tool_use" => {
                message.calls.push(conversation::call(block.text("id")?, &mut block, "input")?)
            }
            "tool_result" => {
                let start = if block.is_set("is_error")? { "Error: " } else { "" };
                let result =
                    Message { call_id: block.text("tool_use_id")?, ..Message::new("tool", start) };
                history.push(result, Content::read(&mut block, "content")?);
                has_results = true;
            }
            _ => content.add(block)?,
        }
    }
    if !has_results || !content.is_empty() || !message.calls.is_empty() {
        history.push(message, content);
    }
    Ok(())
}

fn function(mut tool: Fields) -> Result<Fields> {
    if tool.text("type")?.is_some_and(|kind| kind != "custom") {
        return Err(tool.invalid(
            "type",
            "only tools that the client defines, with an input_schema, are supported",
        ));
    }
    Ok(conversation::function(tool, "input_schema"))
}

impl Dialect for Messages {
    fn names(&self) -> Names {
        NAMES
    }

    fn framing(&self) -> Framing {
        Framing::TypedEvents
    }

    fn whole(&self, run: &Run, mut choices: Vec<Part>) -> Value {
        let (part, mut blocks) = (self.shown(choices.pop().unwrap_or_default()), Blocks::default());
        blocks.push(&part);
        let content = blocks.all.iter().map(|each| block(each, &each.text));
        self.message(run, &part, content.collect())
    }

    fn chunk(&mut self, run: &Run, part: Part) -> Value {
        let (part, mut events) = (self.shown(part), Vec::new());
        if !std::mem::replace(&mut self.has_begun, true) {
            let start = Part { usage: part.usage, ..Part::default() };
            events.push(
                json!({"type": "message_start", "message": self.message(run, &start, Vec::new())}),
            );
        }
        for (index, change) in self.blocks.push(&part) {
            let changed = &self.blocks.all[index];
            let delta = |kind: &str, key: &str, text: &str| json!({"type": "content_block_delta", "index": index, "delta": {"type": kind, key: text}});
            let event = match (change, &changed.kind) {
                (Change::Began, _) => {
                    json!({"type": "content_block_start", "index": index, "content_block": block(changed, "")})
                }
                (Change::Grew(text), Kind::Thoughts) => delta("thinking_delta", "thinking", &text),
                (Change::Grew(text), Kind::Text) => delta("text_delta", "text", &text),
                (Change::Grew(text), Kind::Call(_)) => {
                    delta("input_json_delta", "partial_json", &text)
                }
                (Change::Ended, kind) => {
                    if *kind == Kind::Thoughts {
                        events.push(delta("signature_delta", "signature", SIGNATURE));
                    }
                    json!({"type": "content_block_stop", "index": index})
                }
            };
            events.push(event);
        }
        if part.end.is_some() {
            let (reason, sequence) = self.stop(&part);
            let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
            events
                .push(json!({"type": "message_delta", "delta": delta, "usage": usage(part.usage)}));
            events.push(json!({"type": "message_stop"}));
        }
        events.into()
    }

    fn failure(&mut self, _: &Run, error: &ApiError) -> Value {
        json!([error.anthropic_body()])
    }
}

impl Messages {
    fn shown(&self, part: Part) -> Part {
        if self.shows_thoughts { part } else { Part { thoughts: String::new(), ..part } }
    }

    fn message(&self, run: &Run, part: &Part, content: Vec<Value>) -> Value {
        let (reason, sequence) = self.stop(part);
        json!({
            "id": format!("msg_{}", run.id),
            "type": "message",
            "role": "assistant",
            "model": *run.model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": sequence,
            "usage": usage(part.usage),
        })
    }

    /// The `stop_reason` and the `stop_sequence`.
    fn stop<'a>(&self, part: &'a Part) -> (Option<&'static str>, Option<&'a str>) {
        match &part.end {
            None => (None, None),
            Some(End::Length) => (Some("max_tokens"), None),
            Some(End::Cut(Cut::Stop(sequence))) if self.has_stops => {
                (Some("stop_sequence"), Some(sequence))
            }
            Some(_) if part.has_calls => (Some("tool_use"), None),
            Some(_) => (Some("end_turn"), None),
        }
    }
}

/// The block's JSON, with `text` as its content.
fn block(Block { kind, id, .. }: &Block, text: &str) -> Value {
    match kind {
        Kind::Thoughts => {
            let signature = if text.is_empty() { "" } else { SIGNATURE };
            json!({"type": "thinking", "thinking": text, "signature": signature})
        }
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call(name) => {
            // The arguments of a truncated call are not a valid JSON object.
            let input = serde_json::from_str(text).unwrap_or(json!({}));
            json!({"type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": input})
        }
    }
}

/// Clients add up the three input token counts, so they must not overlap.
fn usage(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt.saturating_sub(usage.cached),
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
    })
}
