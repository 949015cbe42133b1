//! llama.cpp's `/infill`, as llama.vim and llama.vscode use it, and its `/completion` and `/props`.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use serde_json::{Value, json};
use wingbeat_text::{BlockRule, Cursor, Cut, Snippet};

use super::{Body, Dialect, Framing, Reading, chat, completions};
use crate::Proxy;
use crate::api::error::Result;
use crate::api::fields::{Fields, Names};
use crate::api::models::Need;
use crate::completion::choice::{End, Part};
use crate::completion::job::{Job, Prompt, Settings};
use crate::completion::limits;
use crate::completion::run::Run;

const NAMES: Names = &[
    ("max_tokens", "n_predict"),
    ("n", "n_cmpl"),
    ("repetition_penalty", "repeat_penalty"),
    ("logprobs", "n_probs"),
];

struct LlamaCpp {
    /// These are paths such as `timings/prompt_n`. If there are any, the reply is a flat object
    /// with only those fields.
    response_fields: Vec<String>,
    with_logprobs: bool,
}

pub fn completion(body: Body) -> Result<Reading> {
    let mut fields = Fields::new(body, NAMES);
    let settings = Settings { clamps_max_tokens: true, ..settings(&mut fields)? };
    let jobs = completions::jobs(&mut fields, &settings, Cursor::default(), false)?;
    reading(fields, jobs)
}

pub fn infill(body: Body) -> Result<Reading> {
    let mut fields = Fields::new(body, NAMES);
    let mut settings = settings(&mut fields)?;
    let snippet = |mut chunk: Fields| {
        Ok(Snippet { path: chunk.text("filename")?, text: chunk.text("text")?.unwrap_or_default() })
    };
    let prefix = fields.text("input_prefix")?;
    let prefix = prefix.ok_or_else(|| fields.invalid("input_prefix", "is required"))?;
    let cursor = Cursor {
        before: prefix + &fields.text("prompt")?.unwrap_or_default(),
        after: Some(fields.text("input_suffix")?.unwrap_or_default()),
        snippets: fields.objects("input_extra")?.into_iter().map(snippet).collect::<Result<_>>()?,
        path: fields.text("filename")?,
        ..Cursor::default()
    };
    if fields.is_set("trim_by_indentation")? {
        settings.block = Some(BlockRule::AtCursor { next_indent: cursor.next_indent() });
    }
    reading(fields, vec![Job { prompt: Prompt::Cursor(cursor), settings }])
}

fn settings(fields: &mut Fields) -> Result<Settings> {
    let above_zero = |count: Option<usize>| count.filter(|&count| count > 0);
    let milliseconds = above_zero(fields.count_or_default("t_max_predict_ms")?);
    let logprobs = above_zero(fields.count_or_default("n_probs")?);
    if logprobs.is_some() && fields.is_set("post_sampling_probs")? {
        return Err(fields
            .invalid("post_sampling_probs", "is not supported; n_probs gives the model's own"));
    }
    Ok(Settings {
        logprobs,
        block: above_zero(fields.count("n_indent")?).map(BlockRule::AtLeast),
        time_limit: milliseconds.map(|limit| Duration::from_millis(limit as u64)),
        ..Settings::read(fields)?
    })
}

fn reading(mut fields: Fields, jobs: Vec<Job>) -> Result<Reading> {
    let response_fields = fields.texts("response_fields")?;
    limits::check("response_fields", response_fields.len(), limits::PARTS, "entries")?;
    let with_logprobs = jobs.iter().any(|job| job.settings.logprobs.is_some());
    Ok(Reading {
        dialect: Box::new(LlamaCpp { response_fields, with_logprobs }),
        jobs,
        streamed: fields.is_set("stream")?,
    })
}

pub async fn props(State(proxy): State<Arc<Proxy>>, uri: Uri) -> Result<Json<Value>> {
    let mut query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let name = query.find_map(|(key, value)| (key == "model").then_some(value));
    let model = proxy.models.choose(name.as_deref(), Need::Any)?;
    let (text, context) = (&model.text, model.planner().await?.bounds.context_length);
    let spelled = |id: Option<&u32>| {
        String::from_utf8_lossy(id.map_or(&[], |&id| text.vocabulary().bytes(id)))
    };
    Ok(Json(json!({
        "default_generation_settings": {"n_ctx": context},
        "model_path": text.card.name,
        "model_alias": *model.name,
        "chat_template": text.chat.source().unwrap_or_default(),
        "bos_token": spelled(text.card.start_token.as_ref()),
        "eos_token": spelled(text.card.end_tokens.first()),
        "modalities": {"vision": false, "audio": false},
        "build_info": concat!("wingbeat ", env!("CARGO_PKG_VERSION")),
    })))
}

impl Dialect for LlamaCpp {
    fn names(&self) -> Names {
        NAMES
    }

    fn framing(&self) -> Framing {
        Framing::Events
    }

    fn whole(&self, run: &Run, choices: Vec<Part>) -> Value {
        match &choices[..] {
            [only] => self.result(run, only),
            several => several.iter().map(|part| self.result(run, part)).collect(),
        }
    }

    fn chunk(&mut self, run: &Run, part: Part) -> Value {
        match part.end {
            Some(_) => self.result(run, &part),
            None => self.scored(
                run,
                &part,
                json!({"index": part.index, "content": part.text, "stop": false}),
            ),
        }
    }
}

impl LlamaCpp {
    /// Adds the log-probabilities of the part's tokens to `reply`, if they were asked for.
    fn scored(&self, run: &Run, part: &Part, mut reply: Value) -> Value {
        if self.with_logprobs {
            let entry = |token| chat::logprobs(token, run.text.vocabulary(), true);
            reply["completion_probabilities"] = part.tokens.iter().map(entry).collect();
        }
        reply
    }

    fn result(&self, run: &Run, part: &Part) -> Value {
        let (stop_type, stopping_word) = match &part.end {
            Some(End::Token(_)) => ("eos", ""),
            Some(End::Cut(Cut::Stop(word))) => ("word", word.as_str()),
            _ => ("limit", ""),
        };
        let (usage, (prompt_time, predicted_time)) = (part.usage, run.times());
        let mut timings = json!({"cache_n": usage.cached});
        for (phase, tokens, time) in [
            ("prompt", usage.prompt.saturating_sub(usage.cached), prompt_time),
            ("predicted", usage.completion, predicted_time),
        ] {
            let milliseconds = (time.as_secs_f64() * 1e3).max(1e-3);
            timings[format!("{phase}_n")] = tokens.into();
            timings[format!("{phase}_ms")] = milliseconds.into();
            timings[format!("{phase}_per_token_ms")] = (milliseconds / tokens.max(1) as f64).into();
            timings[format!("{phase}_per_second")] = (tokens as f64 * 1e3 / milliseconds).into();
        }
        let result = json!({
            "index": part.index,
            "content": part.text,
            "stop": true,
            "stop_type": stop_type,
            "stopping_word": stopping_word,
            "model": *run.model,
            "tokens_evaluated": usage.prompt,
            "tokens_predicted": usage.completion,
            "tokens_cached": usage.cached,
            "timings": timings,
        });
        let result = self.scored(run, part, result);
        if self.response_fields.is_empty() {
            return result;
        }
        let field =
            |path: &String| Some((path.clone(), result.pointer(&format!("/{path}"))?.clone()));
        self.response_fields.iter().filter_map(field).collect()
    }
}
