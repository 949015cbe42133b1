//! Handles every request that generates, whatever its dialect.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::block_in_place;

use super::Proxy;
use super::body::{Received, parse};
use super::choice::Part;
use super::dialects::{Dialect, Reading};
use super::error::{ApiError, Result};
use super::fields::{Fields, rename};
use super::job::is_keystroke;
use super::lanes::Waiting;
use super::run::Run;
use crate::generation::Error;
use crate::sync::lock;

/// A reply or a chunk is large if it has more than `MANY_TOKENS` tokens, or follows a chunk of more
/// than `MANY_BYTES`.
const MANY_TOKENS: usize = 1024;
const MANY_BYTES: usize = 64 << 10;
/// Searching this much of an echo costs about as much as writing one token.
const BYTES_PER_TOKEN: usize = 8;

pub async fn answer<D: Dialect>(State(proxy): State<Arc<Proxy>>, body: Body) -> Result<Response> {
    let Received { bytes, share } = proxy.intake.receive(body, proxy.client_timeout).await?;
    let received = Instant::now();
    let planner = proxy.completer.planner().await?;
    let size = bytes.len();
    let read = proxy.lanes.parsing(size).run(move || {
        let mut fields = Fields::new(parse(bytes)?, D::NAMES);
        let streamed = fields.is_set("stream")?;
        Ok((D::read(fields, streamed)?, streamed, share))
    });
    let (Reading { dialect, jobs }, streamed, share) = read.await?;
    let (from_editor, rest) = (is_keystroke(&jobs), proxy.lanes.rest(size));
    let waiting = from_editor.then(|| proxy.lanes.editor_waits());
    let planned = proxy.lanes.tokenising(size, from_editor).run(move || {
        let _share = share;
        planner.plan(jobs, rest).map_err(refusal::<D>)
    });
    let plan = planned.await?;
    let run = proxy.completer.start(plan).await.map_err(refusal::<D>)?;

    // Triton's refusals come as a first event, and must still get their status.
    let mut answer = AnswerWriter { proxy, dialect, run, _waiting: waiting, last_chunk_bytes: 0 };
    let first = answer.next().await?;
    answer.proxy.metrics.first_token(received.elapsed());
    let mut response = if streamed { answer.stream(first) } else { answer.whole(first).await? };
    let milliseconds = received.elapsed().as_millis() as u64;
    response.headers_mut().insert("openai-processing-ms", milliseconds.into());
    Ok(response)
}

fn refusal<D: Dialect>(error: Error) -> ApiError {
    match error {
        Error::Invalid { field: "end_tokens", problem } => {
            ApiError::invalid("stop_token_ids", &problem)
        }
        Error::Invalid { field, problem } => ApiError::invalid(rename(D::NAMES, field), &problem),
        other => other.into(),
    }
}

struct AnswerWriter<D> {
    proxy: Arc<Proxy>,
    dialect: D,
    run: Run,
    _waiting: Option<Waiting>,
    /// This predicts the next chunk's size, since SGLang's chunks repeat all that came before.
    last_chunk_bytes: usize,
}

impl<D: Dialect> AnswerWriter<D> {
    async fn next(&mut self) -> Result<Option<Part>> {
        let part = self.run.next().await.map_err(refusal::<D>)?;
        if let Some(end) = part.as_ref().and_then(|part| part.end.as_ref()) {
            self.proxy.metrics.choice_ended(end);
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
        let events = stream::unfold(Some((self, first)), |state| async {
            let (mut answer, first) = state?;
            let (text, more) = match answer.events(first).await {
                Ok(text) => (text, !answer.run.is_done()),
                Err(error) => (event(&error.body()), false),
            };
            Some((Ok::<_, Infallible>(answer.unsent(text)), more.then_some((answer, None))))
        });
        let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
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
        let mut text = write(large, || event(&self.dialect.chunk(&self.run, part)));
        self.last_chunk_bytes = text.len();
        if self.run.is_done() {
            text.extend(self.dialect.last_chunk(&self.run).as_ref().map(event));
            text += D::END_OF_STREAM;
        }
        Ok(text)
    }
}

/// Text that counts against the working memory until its client has taken it.
struct Unsent {
    text: String,
    _memory: Arc<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

fn event(json: &Value) -> String {
    format!("data: {json}\n\n")
}

/// In tokens. A scored echo is searched for its tokens, and may be far longer than they are.
fn size(part: &Part) -> usize {
    let searched = if part.prompt.is_empty() { 0 } else { part.echoed / BYTES_PER_TOKEN };
    part.prompt.len().max(searched) + part.tokens.len()
}

/// A large text is written off the runtime's worker, so that other streams go on, and only one at a
/// time, to bound the memory.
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
