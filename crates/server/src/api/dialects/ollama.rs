//! Ollama's `/api/generate` and `/api/chat`, and the routes that describe its models.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use wingbeat_text::{CallPart, Chat, Cursor, Message};

use super::{Body, Dialect, Framing, Reading, chat, completions};
use crate::Proxy;
use crate::api::error::{ApiError, Result};
use crate::api::fields::{Fields, Names};
use crate::api::lookups::Lookup;
use crate::api::models::Need;
use crate::api::{constraints, conversation};
use crate::completion::choice::{End, Part};
use crate::completion::completer::Completer;
use crate::completion::job::{Job, Prompt, Settings};
use crate::completion::run::Run;

/// Clients refuse a server that is older than the features that they use.
const API_VERSION: &str = "0.12.0";
const NAMES: Names = &[("max_tokens", "num_predict"), ("repetition_penalty", "repeat_penalty")];

struct Ollama {
    is_chat: bool,
    /// A tool call is sent only once it is complete.
    calls: Vec<CallPart>,
}

pub fn generate(body: Body) -> Result<Reading> {
    let mut fields = Fields::new(body, NAMES);
    fields.refuse(&["template", "context", "images"])?;
    let mut settings = settings(&mut fields)?;
    let is_raw = fields.is_set("raw")?;
    // Clients in Go send every field, even an empty one. From other clients, an empty suffix means
    // that the cursor is at the end of the file.
    if fields.peek("suffix") == "" && (is_raw || fields.peek("template") == "") {
        fields.take("suffix");
    }
    let jobs = if fields.peek("suffix").is_null()
        && matches!(fields.peek("prompt").as_str(), None | Some(""))
    {
        // This only asks for the model to be loaded.
        fields.text("prompt")?;
        Vec::new()
    } else if is_raw || !fields.peek("suffix").is_null() {
        let prompt = fields.text("prompt")?.unwrap_or_default();
        vec![completions::job(
            Prompt::Text(prompt),
            fields.text("suffix")?,
            &settings,
            Cursor::default(),
            false,
        )]
    } else {
        let system = fields.text("system")?.filter(|text| !text.is_empty());
        let said = [("system", system), ("user", fields.text("prompt")?)];
        let messages =
            said.into_iter().filter_map(|(role, content)| Some(Message::new(role, content?)));
        settings.is_plain_unless_tuned = true;
        let chat = Chat { variables: conversation::variables(&mut fields)?, ..Chat::of(messages) };
        vec![Job { prompt: Prompt::Chat(chat), settings }]
    };
    reading(false, jobs, fields)
}

pub fn chat(body: Body) -> Result<Reading> {
    let mut fields = Fields::new(body, NAMES);
    let settings = settings(&mut fields)?;
    let only_loads =
        fields.peek("messages").as_array().map_or(fields.peek("messages").is_null(), Vec::is_empty);
    let jobs = if only_loads {
        Vec::new()
    } else {
        vec![chat::job(conversation::read(&mut fields)?, settings)]
    };
    reading(true, jobs, fields)
}

fn reading(is_chat: bool, jobs: Vec<Job>, mut fields: Fields) -> Result<Reading> {
    let streamed = fields.flag("stream")?.unwrap_or(true);
    Ok(Reading { dialect: Box::new(Ollama { is_chat, calls: Vec::new() }), jobs, streamed })
}

fn settings(fields: &mut Fields) -> Result<Settings> {
    if fields.is_set("logprobs")? {
        return Err(fields.invalid("logprobs", "is not supported here; use /v1/completions"));
    }
    let mut options = fields.object("options")?;
    // In Ollama, any count below 1 means no limit.
    if options.peek("max_tokens").as_f64().is_some_and(|count| count <= 0.0) {
        options.take("max_tokens");
    }
    let settings = Settings::read(&mut options)?;
    let (format, other) = (constraints::read_format(fields)?, constraints::read(fields)?);
    let constraint = constraints::either(
        &options,
        constraints::either(fields, format, other)?,
        settings.constraint,
    )?;
    Ok(Settings { n: None, clamps_max_tokens: true, constraint, ..settings })
}

impl Dialect for Ollama {
    fn names(&self) -> Names {
        NAMES
    }

    fn framing(&self) -> Framing {
        Framing::Lines
    }

    fn whole(&self, run: &Run, mut choices: Vec<Part>) -> Value {
        self.reply(run, &choices.pop().unwrap_or_default(), true)
    }

    fn chunk(&mut self, run: &Run, mut part: Part) -> Value {
        part.calls.drain(..).for_each(|call| call.join(&mut self.calls));
        let unfinished = usize::from(!run.is_done());
        part.calls = self.calls.drain(..self.calls.len().saturating_sub(unfinished)).collect();
        self.reply(run, &part, run.is_done())
    }

    fn failure(&mut self, _: &Run, error: &ApiError) -> Value {
        error.ollama_body()
    }
}

impl Ollama {
    fn reply(&self, run: &Run, part: &Part, done: bool) -> Value {
        let mut reply = json!({"model": *run.model, "created_at": now(), "done": done});
        match self.is_chat {
            true => reply["message"] = json!({"role": "assistant", "content": part.text}),
            false => reply["response"] = part.text.as_str().into(),
        }
        let said = if self.is_chat { &mut reply["message"] } else { &mut reply };
        if !part.thoughts.is_empty() {
            said["thinking"] = part.thoughts.as_str().into();
        }
        // The arguments of a truncated call are not a valid JSON object.
        let call = |CallPart { index, name, arguments }: &CallPart| {
            let arguments: Value = serde_json::from_str(arguments).ok()?;
            Some(
                json!({"id": chat::call_id(), "function": {"index": index, "name": name, "arguments": arguments}}),
            )
        };
        if !part.calls.is_empty() {
            said["tool_calls"] = part.calls.iter().filter_map(call).collect();
        }
        if done {
            reply["done_reason"] = match part.end {
                None => "load",
                Some(End::Length) => "length",
                Some(_) => "stop",
            }
            .into();
            let (prompt_time, answer_time) = run.times();
            for (name, count) in [
                ("total_duration", (prompt_time + answer_time).as_nanos() as usize),
                ("load_duration", 0),
                ("prompt_eval_count", part.usage.prompt),
                ("prompt_eval_duration", prompt_time.as_nanos() as usize),
                ("eval_count", part.usage.completion),
                ("eval_duration", answer_time.as_nanos() as usize),
            ] {
                reply[name] = count.into();
            }
        }
        reply
    }
}

pub async fn version() -> Json<Value> {
    Json(json!({"version": API_VERSION, "wingbeat": env!("CARGO_PKG_VERSION")}))
}

pub async fn tags(State(proxy): State<Arc<Proxy>>) -> Json<Value> {
    let entry = |model: &Completer| {
        let hash = digest(&SHA256, model.text.card.name.as_bytes());
        json!({
            "name": *model.name,
            "model": *model.name,
            "modified_at": now(),
            "size": 0,
            "digest": String::from_iter(hash.as_ref().iter().map(|byte| format!("{byte:02x}"))),
            "details": details(model),
        })
    };
    Json(json!({"models": Value::from_iter(proxy.models.0.iter().map(entry))}))
}

pub fn model_to_show(mut lookup: Lookup) -> Result<Option<String>> {
    Ok(lookup.fields.text("model")?.or(lookup.fields.text("name")?))
}

pub async fn show(proxy: &Proxy, name: Option<&str>) -> Result<Json<Value>> {
    let model = proxy.models.choose(name, Need::Middle)?;
    let (family, context) =
        (&model.text.card.model_type, model.planner().await?.bounds.context_length);
    // Plugins fill in the middle only if the template mentions the suffix.
    let (template, mut capabilities) = match model.text.fim_family() {
        Some(_) => ("{{ .Prompt }}{{ .Suffix }}", vec!["completion", "insert"]),
        None => ("{{ .Prompt }}", vec!["completion"]),
    };
    capabilities.extend(model.text.chat.call_family().map(|_| "tools"));
    capabilities.extend(model.text.chat.thinks().then_some("thinking"));
    Ok(Json(json!({
        "template": template,
        "parameters": format!("num_ctx {context}"),
        "capabilities": capabilities,
        "details": details(model),
        "model_info": {
            "general.architecture": family,
            "general.basename": *model.name,
            format!("{family}.context_length"): context,
        },
        "modified_at": now(),
    })))
}

/// Some clients need every one of these, even if it is empty.
fn details(model: &Completer) -> Value {
    let family = &model.text.card.model_type;
    json!({
        "parent_model": "",
        "format": "",
        "family": family,
        "families": [family],
        "parameter_size": "",
        "quantization_level": "",
    })
}

fn now() -> String {
    format!("{:.6}", Timestamp::now())
}
