//! Handles every request that generates, whatever its dialect.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::block_in_place;
use wingbeat_system::sync::lock;

use super::body::{Received, parse};
use super::caller::Caller;
use super::field_names::FieldNames;
use super::lanes::{Waiting, fits_editors_lane};
use super::metrics::Latencies;
use super::recent::Recorder;
use crate::Proxy;
use crate::api::dialects::{Dialect, Framing, Reader, Reading};
use crate::api::error::Result;
use crate::api::models::Need;
use crate::completion::choice::{Part, Usage};
use crate::completion::job::{Job, is_from_editor};
use crate::completion::planner::Planner;
use crate::completion::precompute::{CursorRequest, InProgress};
use crate::completion::run::Run;

/// A reply or a chunk is large if it has more than `MANY_TOKENS` tokens, or follows a chunk of more
/// than `MANY_BYTES`.
const MANY_TOKENS: usize = 1024;
const MANY_BYTES: usize = 64 << 10;
/// Computing offsets for this much echoed text costs about as much as serialising one token.
const BYTES_PER_TOKEN: usize = 8;

/// `engine` is the name of a model that the route itself gives.
pub async fn answer(
    proxy: Arc<Proxy>,
    request: Request,
    read: Reader,
    engine: Option<String>,
) -> Result<Response> {
    let caller = Caller::of(&request);
    // The rest of an engine's path is the client's own text.
    let route = if engine.is_some() { "/v1/engines" } else { request.uri().path() };
    let recorder = Arc::new(proxy.recent.begin(&caller, route, request.headers()));
    let response = respond(proxy, request, read, engine, caller, recorder.clone()).await;
    response.inspect_err(|error| recorder.fail(error))
}

async fn respond(
    proxy: Arc<Proxy>,
    request: Request,
    read: Reader,
    engine: Option<String>,
    caller: Caller,
    recorder: Arc<Recorder>,
) -> Result<Response> {
    let Received { bytes, share } = proxy.bodies.receive(request, proxy.client_timeout).await?;
    let (received, size) = (Instant::now(), bytes.len());
    let read = proxy.lanes.parsing(size).run(move || {
        let body = parse(bytes)?;
        let model = body.get("model").and_then(Value::as_str).map(str::to_owned);
        let reading = read(body)?;
        Ok((Need::of(&reading.jobs), reading, model, share))
    });
    let (need, Reading { dialect, mut jobs, streamed }, named, share) = read.await?;
    let model = proxy.models.choose(engine.iter().chain(&named).map(String::as_str), need)?;
    recorder.update(|record| record.model = Some(model.name.clone()));
    let is_editor = is_from_editor(&jobs, &model.text);
    let (group, sender) = (caller.group(), caller.sender());
    let planner = Planner { group, sender, ..model.planner().await? };
    for Job { settings, .. } in &mut jobs {
        settings.cache_salt = caller.salt(std::mem::take(&mut settings.cache_salt));
    }
    let from_editor = is_editor && fits_editors_lane(&jobs);
    let pause = proxy.lanes.pause_for_editors(size);
    let field_names = FieldNames::new(&*dialect, &jobs);
    let is_awaited = !jobs.iter().any(|job| job.settings.precomputes);
    let waiting = from_editor.then(|| proxy.lanes.editor_waits());
    let planned = proxy.lanes.tokenising(size, from_editor).run(move || {
        let _share = share;
        let at_cursor = CursorRequest::of(&jobs, &planner);
        let plan = planner.plan(jobs, pause).map_err(|error| field_names.refusal(error))?;
        Ok((plan, at_cursor, planner))
    });
    let (mut plan, at_cursor, planner) = planned.await?;
    plan.call.id = caller.request_id.clone();
    let latencies = proxy.metrics.latencies(&model.name, is_editor);
    let quota =
        caller.user.as_ref().map(|user| user.reserve_sequences(plan.requests.len(), is_editor));
    let quota = quota.transpose()?;
    let in_progress = at_cursor.and_then(|request| {
        let prompt = plan.requests.first()?.prompt.clone();
        model.precomputer.follow(request, prompt, planner, model.generator.clone())
    });
    let run = model.start(plan).await.map_err(|error| field_names.refusal(error))?;

    // Triton reports a rejected request in its first event, so the HTTP status waits for that
    // event.
    let mut answer = AnswerWriter {
        proxy,
        caller,
        dialect,
        field_names,
        run,
        received,
        first_token: None,
        latencies,
        recorder,
        _held: (waiting, quota, in_progress),
        last_chunk_bytes: 0,
    };
    let first = answer.next().await?;
    if first.is_some() && is_awaited {
        answer.first_token = Some(received.elapsed());
        answer.latencies.first_token.observe(received.elapsed().as_secs_f64());
    }
    let mut response = if streamed { answer.stream(first) } else { answer.whole(first).await? };
    let milliseconds = received.elapsed().as_millis() as u64;
    response.headers_mut().insert("openai-processing-ms", milliseconds.into());
    Ok(response)
}

struct AnswerWriter {
    proxy: Arc<Proxy>,
    caller: Caller,
    dialect: Box<dyn Dialect>,
    field_names: FieldNames,
    run: Run,
    received: Instant,
    first_token: Option<Duration>,
    latencies: Latencies,
    recorder: Arc<Recorder>,
    _held: (Option<Waiting>, Option<OwnedSemaphorePermit>, Option<InProgress>),
    /// This predicts the next chunk's size, since SGLang's chunks repeat all that came before.
    last_chunk_bytes: usize,
}

/// Usage is recorded even if the client has disconnected.
impl Drop for AnswerWriter {
    fn drop(&mut self) {
        let usage = self.run.usage();
        if let Some(user) = &self.caller.user {
            self.proxy.metrics.count_usage(&user.name, usage);
        }
        self.recorder.update(|record| {
            (record.usage, record.first_token) = (usage, self.first_token);
            if self.run.is_done() {
                record.result = Some(if usage.completion > 0 { "done" } else { "precomputed" });
            }
        });
        if self.proxy.logs_requests {
            self.log();
        }
    }
}

impl AnswerWriter {
    fn log(&self) {
        let Usage { prompt, cached, completion, .. } = self.run.usage();
        let first_token =
            self.first_token.map_or("none".into(), |it| format!("{} ms", it.as_millis()));
        log::info!(
            "request {} from {} to {} {} after {} ms: {prompt} prompt tokens ({cached} cached), \
             {completion} new, first token {first_token}",
            self.caller.request_id,
            self.caller.user.as_ref().map_or("no user", |user| &user.name),
            self.run.model,
            if self.run.is_done() { "finished" } else { "was cut short" },
            self.received.elapsed().as_millis(),
        );
    }

    async fn next(&mut self) -> Result<Option<Part>> {
        let part = self.run.next().await.map_err(|error| self.field_names.refusal(error));
        let part = part.inspect_err(|error| self.recorder.fail(error))?;
        if let Some(end) = part.as_ref().and_then(|part| part.end.as_ref()) {
            self.proxy.metrics.choice_ended(end);
            if self.run.is_done() {
                self.latencies.whole.observe(self.received.elapsed().as_secs_f64());
            }
        }
        Ok(part)
    }

    async fn whole(mut self, mut next: Option<Part>) -> Result<Response> {
        let mut choices = self.run.blank_choices();
        while let Some(part) = next {
            choices[part.index].append(part);
            next = self.next().await?;
        }
        let choices = self.run.keep_best(choices);
        let large = choices.iter().map(size).sum::<usize>() > MANY_TOKENS;
        let json = write(large, || self.dialect.whole(&self.run, choices).to_string());
        Ok(([(CONTENT_TYPE, "application/json")], self.unsent(json)).into_response())
    }

    fn stream(self, first: Option<Part>) -> Response {
        let framing = self.dialect.framing();
        let events = stream::unfold(Some((self, first)), move |state| async move {
            let (mut answer, first) = state?;
            let (text, more) = match answer.events(first).await {
                Ok(text) => (text, !answer.run.is_done()),
                Err(error) => (frame(framing, &answer.dialect.failure(&answer.run, &error)), false),
            };
            Some((Ok::<_, Infallible>(answer.unsent(text)), more.then_some((answer, None))))
        });
        let kind =
            if framing == Framing::Lines { "application/x-ndjson" } else { "text/event-stream" };
        let headers = [(CONTENT_TYPE, kind), (CACHE_CONTROL, "no-cache")];
        // nginx would otherwise hold the stream back.
        (headers, [("x-accel-buffering", "no")], Body::from_stream(events)).into_response()
    }

    fn unsent(&self, text: String) -> Bytes {
        Bytes::from_owner(Unsent { text, _memory: self.run.memory.clone() })
    }

    /// Gives the next chunk that is not empty. After the last one it adds what closes the stream.
    async fn events(&mut self, first: Option<Part>) -> Result<String> {
        let mut part = first.unwrap_or_default();
        while part.is_empty() && !self.run.is_done() {
            part = self.next().await?.unwrap_or_default();
        }
        let large = size(&part) > MANY_TOKENS || self.last_chunk_bytes > MANY_BYTES;
        let framing = self.dialect.framing();
        let mut text = write(large, || frame(framing, &self.dialect.chunk(&self.run, part)));
        self.last_chunk_bytes = text.len();
        if self.run.is_done() {
            text.extend(self.dialect.last_chunk(&self.run).map(|last| frame(framing, &last)));
            text.extend((framing == Framing::EventsThenDone).then_some("data: [DONE]\n\n"));
        }
        Ok(text)
    }
}

/// Response text, which counts against the working memory budget until it has been written to the
/// socket.
struct Unsent {
    text: String,
    _memory: Arc<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

fn frame(framing: Framing, json: &Value) -> String {
    if let (Framing::TypedEvents, Value::Array(events)) = (framing, json) {
        let named = |event: &Value| {
            let kind = event["type"].as_str().unwrap_or_default();
            format!("event: {kind}\n{}", frame(Framing::Events, event))
        };
        return events.iter().map(named).collect();
    }
    let mut line = json.to_string();
    // JSON allows these characters unescaped, but Python's `splitlines` treats them as line breaks.
    for separator in ['\u{85}', '\u{2028}', '\u{2029}'] {
        if line.contains(separator) {
            line = line.replace(separator, &format!("\\u{:04x}", u32::from(separator)));
        }
    }
    if framing == Framing::Lines { line + "\n" } else { format!("data: {line}\n\n") }
}

/// Estimates the cost of serialising a part, in tokens. An echo's text may be far longer than its
/// tokens.
fn size(part: &Part) -> usize {
    let searched = if part.prompt.is_empty() { 0 } else { part.echoed / BYTES_PER_TOKEN };
    part.prompt.len().max(searched) + part.tokens.len()
}

/// Serialises large responses off the async worker, so that other streams are not delayed, and one
/// at a time, to bound the memory.
fn write(large: bool, work: impl FnOnce() -> String) -> String {
    static TURN: Mutex<()> = Mutex::new(());
    if !large {
        return work();
    }
    block_in_place(|| {
        let _turn = lock(&TURN);
        work()
    })
}
