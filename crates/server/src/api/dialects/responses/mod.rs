//! OpenAI's `/v1/responses`. Nothing is stored, so each request holds its whole conversation.

mod request;

use request::{CUSTOM_ARGUMENT, ClientTools, STATELESS};
use serde_json::{Value, json};

use super::blocks::{Block, Blocks, Change, Kind};
use super::{Body, Dialect, Framing, Reading, chat};
use crate::api::constraints;
use crate::api::error::{ApiError, Result};
use crate::api::fields::{Fields, Names};
use crate::completion::choice::{End, Part};
use crate::completion::job::Settings;
use crate::completion::limits;
use crate::completion::run::Run;

const NAMES: Names =
    &[("max_tokens", "max_output_tokens"), ("prompt", "input"), ("messages", "input")];

struct Responses {
    /// The request fields that a response echoes. They are kept as text, since parsed JSON is many
    /// times larger.
    repeated: Vec<(&'static str, String)>,
    tools: ClientTools,
    blocks: Blocks,
    /// The reply so far.
    reply: Part,
    /// How many events have been sent.
    events: usize,
}

pub fn read(body: Body) -> Result<Reading> {
    let is_asked =
        |name: &&str| body.get(*name).is_some_and(|value| !value.is_null() && *value != false);
    if let Some(name) =
        ["previous_response_id", "conversation", "prompt", "background"].into_iter().find(is_asked)
    {
        return Err(ApiError::invalid(name, STATELESS));
    }
    let mut fields = Fields::new(body, NAMES);
    if fields.count("top_logprobs")? > Some(0) {
        return Err(
            fields.invalid("top_logprobs", "is not supported here; use /v1/chat/completions")
        );
    }
    let repeated = repeated_fields(&fields);
    let (chat, tools) = request::read(&mut fields)?;
    let format = constraints::read_nested(&mut fields.object("text")?, "text.format")?;
    let settings = Settings::read(&mut fields)?;
    let constraint = constraints::either(&fields, format, settings.constraint)?;
    let (blocks, reply) = Default::default();
    Ok(Reading {
        dialect: Box::new(Responses { repeated, tools, blocks, reply, events: 0 }),
        jobs: vec![chat::job(chat, Settings { n: None, constraint, ..settings })],
        streamed: fields.is_set("stream")?,
    })
}

/// A field that is absent, or that does not fit within the limit, has its default.
fn repeated_fields(fields: &Fields) -> Vec<(&'static str, String)> {
    let defaults = [
        ("max_output_tokens", "null"),
        ("temperature", "null"),
        ("top_p", "null"),
        ("parallel_tool_calls", "true"),
        ("tool_choice", "\"auto\""),
        ("metadata", "{}"),
        ("tools", "[]"),
        ("instructions", "null"),
    ];
    let mut room = limits::REPEATED_BYTES;
    let repeated = |(name, default): (&'static str, &str)| {
        let given = Some(fields.peek(name)).filter(|value| !value.is_null()).map(Value::to_string);
        let given = given.filter(|json| json.len() <= room).inspect(|json| room -= json.len());
        (name, given.unwrap_or_else(|| default.into()))
    };
    defaults.map(repeated).into()
}

impl Dialect for Responses {
    fn names(&self) -> Names {
        NAMES
    }

    fn framing(&self) -> Framing {
        Framing::TypedEvents
    }

    fn whole(&self, run: &Run, mut choices: Vec<Part>) -> Value {
        let (reply, mut blocks) = (choices.pop().unwrap_or_default(), Blocks::default());
        blocks.push(&reply);
        self.response(run, &reply, &blocks.all)
    }

    fn chunk(&mut self, run: &Run, part: Part) -> Value {
        let mut events = Vec::new();
        if self.events == 0 {
            let response = self.response(run, &self.reply, &[]);
            let event = |kind| json!({"type": kind, "response": response});
            events.extend(["response.created", "response.in_progress"].map(event));
        }
        let changes = self.blocks.push(&part);
        self.reply.append(part);
        for (index, change) in changes {
            events.extend(self.item_events(index, change));
        }
        if self.reply.end.is_some() {
            let response = self.response(run, &self.reply, &self.blocks.all);
            events.push(
                json!({"type": format!("response.{}", status(&self.reply)), "response": response}),
            );
        }
        self.numbered(events)
    }

    /// Two events are sent: the `openai` package reports the error from the first, and Codex from
    /// the second.
    fn failure(&mut self, run: &Run, error: &ApiError) -> Value {
        let error = error.body()["error"].take();
        let mut event = error.clone();
        event["type"] = "error".into();
        let mut response = self.response(run, &self.reply, &self.blocks.all);
        response["status"] = "failed".into();
        response["error"] = json!({"code": "server_error", "message": error["message"]});
        event["error"] = error;
        self.numbered(vec![event, json!({"type": "response.failed", "response": response})])
    }
}

impl Responses {
    fn numbered(&mut self, mut events: Vec<Value>) -> Value {
        for event in &mut events {
            event["sequence_number"] = self.events.into();
            self.events += 1;
        }
        events.into()
    }

    fn response(&self, run: &Run, reply: &Part, blocks: &[Block]) -> Value {
        let usage = reply.usage;
        // This ignores the tags around the reasoning, so it may be off by a token or two.
        let characters = reply.thoughts.chars().count();
        let thought = reply.tokens.partition_point(|token| token.offset < characters);
        let output = (0..blocks.len()).map(|index| self.item(reply, blocks, index));
        let mut response = json!({
            "id": format!("resp_{}", run.id),
            "object": "response",
            "created_at": run.created,
            "model": *run.model,
            "status": status(reply),
            "error": null,
            "incomplete_details": (reply.end == Some(End::Length)).then(|| json!({"reason": "max_output_tokens"})),
            "store": false,
            "output": Value::from_iter(output),
            "usage": reply.end.as_ref().map(|_| json!({
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": thought},
                "total_tokens": usage.prompt + usage.completion,
            })),
        });
        for (name, json) in &self.repeated {
            response[name] = serde_json::from_str(json).expect("it was written as JSON");
        }
        response
    }

    /// The output item for a finished block. Only the last block can be incomplete.
    fn item(&self, reply: &Part, blocks: &[Block], index: usize) -> Value {
        let status = if index + 1 == blocks.len() { status(reply) } else { "completed" };
        self.item_with(&blocks[index], Some(&blocks[index].text), status)
    }

    /// Without `text`, this is the empty item that announces the block.
    fn item_with(&self, block: &Block, text: Option<&str>, status: &str) -> Value {
        let content = Vec::from_iter(text.map(|text| content_part(&block.kind, text)));
        let text = text.unwrap_or_default();
        let mut item = match &block.kind {
            Kind::Thoughts => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call(name) => {
                let mut call = match self.is_custom(block) {
                    true => json!({"type": "custom_tool_call", "input": custom_input(text)}),
                    false => json!({"type": "function_call", "arguments": text}),
                };
                let tool = self.tools.get(name);
                call["call_id"] = format!("call_{}", block.id).into();
                call["name"] = tool.map_or(name, |tool| &tool.name).as_str().into();
                if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_deref()) {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        item["id"] = item_id(block).into();
        item["status"] = status.into();
        item
    }

    fn is_custom(&self, block: &Block) -> bool {
        matches!(&block.kind, Kind::Call(name) if self.tools.get(name).is_some_and(|tool| tool.is_custom))
    }

    fn item_events(&self, index: usize, change: Change) -> Vec<Value> {
        let block = &self.blocks.all[index];
        let (text, has_part) = (&*block.text, !matches!(block.kind, Kind::Call(_)));
        // What the events of the block's text are called, and the field that holds all of it.
        let (stream, field) = match block.kind {
            Kind::Thoughts => ("reasoning_text", "text"),
            Kind::Text => ("output_text", "text"),
            Kind::Call(_) if self.is_custom(block) => ("custom_tool_call_input", "input"),
            Kind::Call(_) => ("function_call_arguments", "arguments"),
        };
        let event = |subject: &str, step: &str, key: &str, value: Value| {
            let mut event =
                json!({"type": format!("response.{subject}.{step}"), "output_index": index});
            if key != "item" {
                event["item_id"] = item_id(block).into();
            }
            if key != "item" && has_part {
                event["content_index"] = 0.into();
            }
            if subject == "output_text" {
                event["logprobs"] = json!([]);
            }
            event[key] = value;
            event
        };
        let part = |step, text| {
            has_part.then(|| event("content_part", step, "part", content_part(&block.kind, text)))
        };
        let events = match change {
            Change::Began => {
                let item = self.item_with(block, None, "in_progress");
                vec![Some(event("output_item", "added", "item", item)), part("added", "")]
            }
            // A custom tool's input is a string inside incomplete JSON until the call ends, so it
            // is sent only then.
            Change::Grew(_) if self.is_custom(block) => Vec::new(),
            Change::Grew(more) => vec![Some(event(stream, "delta", "delta", more.into()))],
            Change::Ended => {
                let input = self.is_custom(block).then(|| custom_input(text));
                let item = self.item(&self.reply, &self.blocks.all, index);
                vec![
                    input.clone().map(|input| event(stream, "delta", "delta", input.into())),
                    Some(event(stream, "done", field, input.as_deref().unwrap_or(text).into())),
                    part("done", text),
                    Some(event("output_item", "done", "item", item)),
                ]
            }
        };
        events.into_iter().flatten().collect()
    }
}

fn status(reply: &Part) -> &'static str {
    match reply.end {
        None => "in_progress",
        Some(End::Length) => "incomplete",
        Some(_) => "completed",
    }
}

fn item_id(Block { kind, id, .. }: &Block) -> String {
    match kind {
        Kind::Thoughts => format!("rs_{id}"),
        Kind::Text => format!("msg_{id}"),
        Kind::Call(_) => format!("fc_{id}"),
    }
}

fn content_part(kind: &Kind, text: &str) -> Value {
    match kind {
        Kind::Thoughts => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

/// It is empty if the call was cut short.
fn custom_input(arguments: &str) -> String {
    let arguments: Value = serde_json::from_str(arguments).unwrap_or_default();
    arguments[CUSTOM_ARGUMENT].as_str().unwrap_or_default().into()
}
