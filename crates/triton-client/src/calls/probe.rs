//! Finds the proxy's model in Triton, asks whether it would serve a request, and remembers the answer.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tokio::task::JoinError;
use tokio::time::{sleep, timeout};
use tonic::Code;
use wingbeat_core::{Bounds, Error};
use wingbeat_model::identity::{Fingerprint, Identity};
use wingbeat_system::sync::lock;
use wingbeat_wire::fields::earlier_backend;

use super::expected::{ExpectedModel, TritonModel};
use super::retry;
use crate::transport::connection::{CANCEL_TIMEOUT, Connection};
use crate::transport::grpc::ModelInferRequest;
use crate::transport::route::Route;

const PROBE_TIMEOUT: Duration = Duration::from_secs(4);
/// A cached answer is refreshed after this long, since Triton may come back with other settings.
const ANSWER_LIFETIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Probed {
    pub model: Arc<TritonModel>,
    pub bounds: Bounds,
    /// The default of `--editor-context` for Triton's device and model.
    pub editor_context: usize,
    pub fingerprint: Option<Fingerprint>,
}

/// Why one candidate cannot be used. The next candidate is then tried.
enum Rejection {
    /// Triton has not loaded a model of that name.
    Absent(Error),
    /// It is another model, or it cannot serve.
    Unusable(Error),
}

#[derive(Clone)]
pub struct Prober {
    connection: Connection,
    expected: Arc<ExpectedModel>,
    /// The fingerprints that the tokenizer of Triton's model may have.
    pub tokenizers: Arc<[u64]>,
    /// The last probe's answer, and its time.
    known: Arc<Mutex<Option<(Instant, Probed)>>>,
}

impl Prober {
    pub fn new(connection: Connection, expected: ExpectedModel, tokenizers: Arc<[u64]>) -> Self {
        Self { connection, expected: expected.into(), tokenizers, known: Arc::default() }
    }

    /// Gives the cached answer, and refreshes an old one in the background. A stale answer is safe,
    /// because each request also checks which model answers it.
    pub async fn latest(&self) -> Result<Probed, Error> {
        if let Some((read, answer)) = lock(&self.known).as_mut() {
            if read.elapsed() > ANSWER_LIFETIME {
                *read = Instant::now();
                self.connection.spawn(self.clone().probe());
            }
            return Ok(answer.clone());
        }
        self.fresh().await
    }

    pub async fn fresh(&self) -> Result<Probed, Error> {
        self.connection.spawn(self.clone().probe()).await.map_err(panicked)?
    }

    /// Checks the identity in the first reply to a request, and gives that model's fingerprint. The
    /// last probe may be out of date, or may have reached another replica.
    pub async fn check(
        &self,
        model: &TritonModel,
        identity: &str,
    ) -> Result<Option<Fingerprint>, Error> {
        self.identify(model, identity).await.inspect_err(|_| *lock(&self.known) = None)
    }

    async fn identify(
        &self,
        model: &TritonModel,
        identity: &str,
    ) -> Result<Option<Fingerprint>, Error> {
        let served: Identity =
            serde_json::from_str(identity).map_err(|error| self.connection.unreadable(&error))?;
        self.expected.check(model, &served).await.map(|()| served.fingerprint)
    }

    async fn probe(self) -> Result<Probed, Error> {
        let (connection, asked) = (&self.connection, Instant::now());
        // The call goes on after the timeout, because resetting a call can make Triton leak it.
        let asking = connection.spawn(timeout(CANCEL_TIMEOUT, self.clone().find_with_retries()));
        let answer = match timeout(PROBE_TIMEOUT, asking).await {
            Ok(Ok(Ok(answer))) => answer,
            Ok(Err(error)) => Err(panicked(error)),
            Ok(Ok(Err(_))) | Err(_) => Err(connection.hung(asked)),
        };
        *lock(&self.known) = answer.as_ref().ok().map(|answer| (Instant::now(), answer.clone()));
        answer
    }

    /// If the last probe succeeded, a failure may only mean that one replica is stopping. If Triton
    /// is already known to be down, clients get their error at once.
    async fn find_with_retries(self) -> Result<Probed, Error> {
        let was_up = lock(&self.known).is_some();
        let mut pauses = retry::pauses().filter(|_| was_up);
        loop {
            let found = self.find_model().await;
            match pauses.next().filter(|_| found.is_err()) {
                Some(pause) => sleep(pause).await,
                None => return found,
            }
        }
    }

    /// Gives the first candidate that is the expected model.
    async fn find_model(&self) -> Result<Probed, Error> {
        let (mut first_unusable, mut last_absent) = (None, None);
        for model in &self.expected.candidates {
            match self.ask(model).await? {
                Ok(probed) => return Ok(probed),
                Err(Rejection::Unusable(error)) => first_unusable = first_unusable.or(Some(error)),
                Err(Rejection::Absent(error)) => last_absent = Some(error),
            }
        }
        Err(first_unusable.or(last_absent).expect("there is a candidate"))
    }

    /// The outer error, such as a failed connection, would be the same for every candidate.
    async fn ask(&self, model: &Arc<TritonModel>) -> Result<Result<Probed, Rejection>, Error> {
        let (connection, route) = (&self.connection, Route::new(fastrand::u64(..)));
        let message = ModelInferRequest::new(model, wingbeat_wire::probe(&self.tokenizers));
        let mut responses = pin!(route.call(connection.channel(), message));
        let arrival = responses.next().await;
        responses.count().await;
        let is_refused = matches!(&arrival, Some(Ok(it)) if !it.error_message.is_empty());
        let reply = match arrival {
            // The server accepted the connection, but does not speak gRPC.
            Some(Err(status)) if status.code() != Code::Unavailable => {
                let hint = "check that this is its gRPC port, usually 8001";
                return Err(Error::Unavailable(format!("{}; {hint}", connection.broken(&status))));
            }
            arrival => match connection.reply(arrival) {
                Err(error) if is_refused => return Ok(Err(Rejection::Absent(error))),
                reply => reply?,
            },
        };
        let info = reply.model.ok_or_else(earlier_backend)?;
        let verdict = async {
            let fingerprint = self.identify(model, &info.identity).await?;
            let Some(bounds) = reply.bounds else {
                let error = reply.event.and_then(|event| event.end?.err());
                return Err(error.unwrap_or_else(|| connection.unreadable(&"it has no bounds")));
            };
            let editor_context = info.editor_context as usize;
            Ok(Probed { model: model.clone(), bounds, editor_context, fingerprint })
        };
        Ok(verdict.await.map_err(Rejection::Unusable))
    }
}

fn panicked(error: JoinError) -> Error {
    Error::Internal(error.to_string())
}
