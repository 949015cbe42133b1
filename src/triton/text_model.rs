//! The text model, which runs the proxy's completion code inside Triton. Tokenising and decoding
//! happen on its own threads, so the engine never waits for them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use serde_json::{Map, Value};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use wingbeat_core::Error;
use wingbeat_model::Checkpoint;
use wingbeat_server::{ApiError, CallInfo, Completer, EmbeddedCompletions, End, LocalEngine, Part};
use wingbeat_text::TextFiles;
use wingbeat_wire::text::{TextDelta, TextRequest};
use wingbeat_wire::{Failure, schema};

use super::api::Code;
use super::engines::SharedEngine;
use super::pending::PendingRequest;
use super::responder::HeldRequest;
use super::scheduling::Scheduling;
use crate::config::ProxyOptions;
use crate::config::engine::EngineOptions;

/// Triton does not announce a cancellation, so it is looked for this often.
const CANCELLATION_POLL: Duration = Duration::from_millis(10);

pub struct TextModel {
    runtime: Runtime,
    /// A checkpoint with no tokenizer must not stop Triton, whose other models can serve it.
    completions: Result<Arc<EmbeddedCompletions>, Error>,
    /// Triton sends requests without limit, so this bounds those that wait to be tokenised.
    waiting: Arc<Semaphore>,
    max_requests: usize,
}

impl TextModel {
    pub fn new(
        shared: &SharedEngine,
        engine: &EngineOptions,
        proxy: &ProxyOptions,
    ) -> Result<Self> {
        let completions = open(shared, engine, proxy).map(Arc::new).map_err(|error| {
            let problem = format!("the text model cannot read its tokenizer: {error:#}");
            log::warn!("{problem}");
            Error::Unavailable(problem)
        });
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("wingbeat-text")
            .enable_time()
            .build()?;
        let max_requests = engine.max_requests;
        let waiting = Semaphore::new(max_requests.min(Semaphore::MAX_PERMITS)).into();
        Ok(Self { runtime, completions, waiting, max_requests })
    }

    pub fn execute(
        &self,
        pending: HeldRequest,
        parameters: Map<String, Value>,
        scheduling: Scheduling,
    ) {
        let full = Error::QueueFull { limit: self.max_requests };
        let (completions, place) =
            match (&self.completions, self.waiting.clone().try_acquire_owned()) {
                (Ok(completions), Ok(place)) => (completions.clone(), place),
                (Err(error), _) => return pending.refuse(Failure::Error(error.clone())),
                (_, Err(_)) => return pending.refuse(Failure::Error(full)),
            };
        self.runtime.spawn(async move {
            // Dropping the answer's future cancels the request in the engine.
            let outcome = tokio::select! {
                outcome = answer(&completions, &pending, parameters, scheduling, place) => outcome,
                () = cancelled(&pending) => return pending.refuse(Failure::Cancelled),
            };
            if let Err(error) = outcome {
                let code = match error.status.as_u16() {
                    400..500 => Code::InvalidArgument,
                    503 => Code::Unavailable,
                    _ => Code::Internal,
                };
                pending.refuse_with(code, &error.message);
            }
        });
    }
}

fn open(
    shared: &SharedEngine,
    engine: &EngineOptions,
    proxy: &ProxyOptions,
) -> Result<EmbeddedCompletions> {
    let checkpoint = Checkpoint::locate(engine.source())?;
    let text = TextFiles::find(&checkpoint, proxy.tokenizer.as_deref())?.read()?;
    let generator = Arc::new(LocalEngine {
        engine: shared.engine.clone(),
        editor_context: shared.editor_context,
        fingerprint: shared.fingerprint,
        device: "Triton".into(),
    });
    Ok(EmbeddedCompletions::new(Completer::new(engine.name(), text, generator, proxy.defaults)))
}

async fn cancelled(pending: &PendingRequest) {
    while !pending.is_cancelled() {
        tokio::time::sleep(CANCELLATION_POLL).await;
    }
}

async fn answer(
    completions: &EmbeddedCompletions,
    pending: &PendingRequest,
    parameters: Map<String, Value>,
    Scheduling { priority, deadline }: Scheduling,
    place: OwnedSemaphorePermit,
) -> Result<(), ApiError> {
    let mut request = TextRequest::read(&pending.inputs(schema::text::INPUTS)?, parameters)?;
    let mut body = std::mem::take(&mut request.body);
    // If `sampling_parameters` has a priority too, the lower one applies, as it does for token ids.
    if body.get("priority").and_then(Value::as_f64).unwrap_or(0.0) < f64::from(priority) {
        body.insert("priority".into(), priority.into());
    }
    let started = completions.start(body, CallInfo { deadline, ..CallInfo::default() }).await;
    let mut run = started.map_err(|mut error| {
        error.message = request.with_client_name(&error.message);
        error
    })?;
    drop(place);
    let (streams, mut sent_tokens) = (request.streams && pending.streams, 0);
    while !run.is_done() {
        let mut part = Part::default();
        while !run.is_done() && (!streams || part.text.is_empty()) {
            part.append(run.next().await?.unwrap_or_default());
        }
        // Triton's `/generate_stream` loses events in a burst, so all that is ready goes together.
        while let Some(next) = run.next().now_or_never().transpose()?.flatten() {
            part.append(next);
        }
        let usage = run.usage();
        let outputs = request.outputs(TextDelta {
            text: &part.text,
            prompt_tokens: usage.prompt,
            new_tokens: usage.completion.saturating_sub(sent_tokens),
            finish_reason: part.end.map(|end| if end == End::Length { "length" } else { "stop" }),
        });
        sent_tokens = sent_tokens.max(usage.completion);
        pending.respond(outputs, run.is_done());
    }
    Ok(())
}
