//! Asks the backend whether it would serve a request, and remembers what it said of its model.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tokio::task::JoinError;
use tokio::time::timeout;
use tonic::Code;

use super::connection::{Arrival, CANCEL_TIMEOUT, Connection};
use super::grpc::ModelInferRequest;
use super::route::Route;
use crate::generation::{Bounds, Error};
use crate::sync::lock;
use crate::wire::probe::{BACKEND_INFO, BackendInfo, check_tokenizer};
use crate::wire::{self, event};

const PROBE_TIMEOUT: Duration = Duration::from_secs(4);
/// An older answer is asked for again, since Triton may come back with other settings.
const ANSWER_LIFETIME: Duration = Duration::from_secs(2);

type Probed = (Bounds, BackendInfo);

#[derive(Clone)]
pub struct Prober {
    connection: Connection,
    /// The fingerprints that the tokenizer of Triton's model may have.
    pub tokenizers: Arc<[u64]>,
    /// The last probe's answer, and its time.
    known: Arc<Mutex<Option<(Instant, Probed)>>>,
}

impl Prober {
    pub fn new(connection: Connection, tokenizers: Arc<[u64]>) -> Self {
        Self { connection, tokenizers, known: Arc::default() }
    }

    /// Once an answer is known no request waits for another: the backend checks each one itself.
    pub async fn latest(&self) -> Result<Probed, Error> {
        if let Some((read, answer)) = lock(&self.known).as_mut() {
            if read.elapsed() > ANSWER_LIFETIME {
                *read = Instant::now();
                self.connection.spawn(self.clone().probe());
            }
            return Ok(*answer);
        }
        self.fresh().await
    }

    pub async fn fresh(&self) -> Result<Probed, Error> {
        self.connection.spawn(self.clone().probe()).await.map_err(panicked)?
    }

    async fn probe(self) -> Result<Probed, Error> {
        let (connection, asked) = (&self.connection, Instant::now());
        // The call outlives the verdict, as a Triton that has only stalled will still answer it.
        let asking = connection.spawn(timeout(CANCEL_TIMEOUT, ask(connection.clone())));
        let answer = match timeout(PROBE_TIMEOUT, asking).await {
            Ok(Ok(Ok(answer))) => answer.and_then(|(bounds, backend)| {
                check_tokenizer(backend.tokenizer, &self.tokenizers).map(|()| (bounds, backend))
            }),
            Ok(Err(error)) => Err(panicked(error)),
            Ok(Ok(Err(_))) | Err(_) => Err(connection.hung(asked)),
        };
        *lock(&self.known) = answer.as_ref().ok().map(|&answer| (Instant::now(), answer));
        answer
    }
}

async fn ask(connection: Connection) -> Result<Probed, Error> {
    let route = Route::new(fastrand::u64(..));
    let message = ModelInferRequest::new(&connection.model, wire::probe());
    let mut responses = pin!(route.call(connection.channel(), message));
    let arrival = responses.next().await;
    let backend = backend_info(&arrival);
    let outputs = match arrival {
        // Something took the connection, and then did not speak gRPC.
        Some(Err(status)) if status.code() != Code::Unavailable => {
            let hint = "check that this is its gRPC port, usually 8001";
            Err(Error::Unavailable(format!("{}; {hint}", connection.broken(&status))))
        }
        arrival => connection.outputs(arrival),
    };
    responses.count().await;
    event::decode_health(&outputs?).and_then(|bounds| Ok((bounds, backend?))).map_err(|error| {
        match error {
            Error::Invalid { .. } => connection.unreadable(&error),
            other => other,
        }
    })
}

fn backend_info(arrival: &Arrival) -> Result<BackendInfo, Error> {
    let response = arrival.iter().flatten().find_map(|outer| outer.infer_response.as_ref());
    let Some(info) = response.and_then(|response| response.parameters.get(BACKEND_INFO)) else {
        return Ok(BackendInfo::default());
    };
    serde_json::from_str(&info.string_param)
        .map_err(|error| Error::invalid(BACKEND_INFO, error.to_string()))
}

fn panicked(error: JoinError) -> Error {
    Error::Internal(error.to_string())
}
