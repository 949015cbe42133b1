//! Tabby's completions, health and events.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};
use wingbeat_text::{BlockRule, Cursor, Snippet};

use super::{Body, Dialect, Reading};
use crate::Proxy;
use crate::api::error::Result;
use crate::api::fields::Fields;
use crate::api::lookups::Lookup;
use crate::api::models::Need;
use crate::completion::choice::Part;
use crate::completion::job::{Job, Prompt, Settings};
use crate::completion::run::Run;

/// Tabby's plugins send no token limit, so this is the one that Tabby's own server uses.
const DEFAULT_MAX_TOKENS: usize = 64;
/// The least relevant kind is first. Each list has its most relevant entry first.
const SNIPPET_LISTS: [&str; 3] = [
    "relevant_snippets_from_recently_opened_files",
    "relevant_snippets_from_changed_files",
    "declarations",
];

struct Tabby;

/// Whether a body is Tabby's, since Tabby uses the same route as OpenAI's completions.
pub fn is_tabby_request(body: &Body) -> bool {
    let has = |name| body.get(name).is_some_and(|value| !value.is_null());
    has("segments") && !has("prompt")
}

pub fn read(body: Body) -> Result<Reading> {
    let mut fields = Fields::new(body, &[]);
    if fields.text("mode")?.is_some_and(|mode| mode != "standard") {
        return Err(fields.invalid("mode", "only standard is supported"));
    }
    let (mut segments, mut snippets) = (fields.object("segments")?, Vec::new());
    for list in SNIPPET_LISTS {
        for mut snippet in segments.objects(list)?.into_iter().rev() {
            snippets.push(Snippet {
                path: snippet.text("filepath")?,
                text: snippet.text("body")?.unwrap_or_default(),
            });
        }
    }
    let cursor = Cursor {
        before: segments
            .text("prefix")?
            .ok_or_else(|| segments.invalid("prefix", "is required"))?,
        after: Some(segments.text("suffix")?.unwrap_or_default()),
        path: segments.text("filepath")?,
        snippets,
        ..Cursor::default()
    };
    let block = Some(BlockRule::AtCursor { next_indent: cursor.next_indent() });
    let settings =
        Settings { block, ..Settings::read(&mut fields)?.or_max_tokens(DEFAULT_MAX_TOKENS) };
    let jobs = vec![Job { prompt: Prompt::Cursor(cursor), settings }];
    Ok(Reading { dialect: Box::new(Tabby), jobs, streamed: false })
}

impl Dialect for Tabby {
    fn whole(&self, run: &Run, choices: Vec<Part>) -> Value {
        let choices = choices.iter().map(|part| json!({"index": part.index, "text": part.text}));
        json!({"id": format!("cmpl-{}", run.id), "model": *run.model, "choices": Value::from_iter(choices)})
    }

    fn chunk(&mut self, run: &Run, part: Part) -> Value {
        self.whole(run, vec![part])
    }
}

pub async fn health(State(proxy): State<Arc<Proxy>>) -> Result<Json<Value>> {
    let [code, chat] = [Need::Middle, Need::Chat].map(|need| proxy.models.suiting(need));
    code.health().await?;
    Ok(Json(json!({
        "model": *code.name,
        "chat_model": chat.text.chat.source().map(|_| &*chat.name),
        "device": "wingbeat",
        "arch": std::env::consts::ARCH,
        "cpu_info": "",
        "cpu_count": std::thread::available_parallelism().map_or(1, usize::from),
        "cuda_devices": [],
        "version": {
            "build_date": "",
            "build_timestamp": "",
            "git_sha": "",
            "git_describe": concat!("v", env!("CARGO_PKG_VERSION")),
        },
    })))
}

pub fn event(mut lookup: Lookup) -> Result<()> {
    let event = match lookup.fields.text("type")?.as_deref() {
        Some("view") => "shown",
        Some("select") => "accepted",
        Some("dismiss") => "dismissed",
        _ => return Err(lookup.fields.invalid("type", "must be view, select or dismiss")),
    };
    lookup.proxy.metrics.count_suggestion_event(event);
    Ok(())
}
