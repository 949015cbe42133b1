//! One request's call: its events, its heartbeats and its cancellation.
//!
//! The backend's heartbeats tell a slow Triton from a hung one. HTTP/2 pings would not do: Triton
//! hangs up on more than one in five minutes, and a balancer answers them itself.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures_util::StreamExt;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::timeout;
use wingbeat_core::{Error, Event, ValidRequest};
use wingbeat_model::identity::{Fingerprint, Identity};
use wingbeat_wire::probe::BackendInfo;
use wingbeat_wire::{
    HEARTBEAT_INTERVAL, MODEL_IDENTITY, WITH_HEARTBEATS, WireTensor, ending_in, event, schema,
};

use super::expected::TritonModel;
use super::probe::Prober;
use crate::transport::connection::{Arrival, CANCEL_TIMEOUT, Connection, parameter};
use crate::transport::grpc::ModelInferRequest;
use crate::transport::route::{Route, affinity};

/// After this many heartbeats are missed in a row, Triton has hung. They are counted, not timed
/// together, so that a pause of the proxy's own process is only one.
const MOST_MISSED_BEATS: usize = 5;

pub struct Relay {
    pub connection: Connection,
    pub prober: Prober,
    pub model: Arc<TritonModel>,
    /// This is set to the fingerprint of the model that answers, before its first event.
    pub fingerprint: Arc<OnceLock<Fingerprint>>,
    pub request: ValidRequest,
    pub events: UnboundedSender<Event>,
}

#[derive(PartialEq)]
enum Outcome {
    Ended,
    /// Nothing was generated, since the config or the backend lacks `wingbeat_fields`.
    FieldsRefused,
}

impl Relay {
    /// `backend` is what the last probe found. That may be out of date, or hold for another replica,
    /// so a request whose `wingbeat_fields` are refused is sent again without them.
    pub async fn run(self, backend: BackendInfo) {
        let mut outcome = self.call(backend).await;
        if outcome == Ok(Outcome::FieldsRefused) {
            outcome = self.call(BackendInfo { takes_fields: false, ..backend }).await;
        }
        if let Err(error) = outcome {
            self.events.send(ending_in(error)).ok();
        }
    }

    /// Relays events until the last. If their reader goes first, or Triton hangs, it cancels.
    async fn call(&self, backend: BackendInfo) -> Result<Outcome, Error> {
        let Self { connection, prober, model, request, events, .. } = self;
        let (ticket, started) = (fastrand::u64(..), Instant::now());
        let mut inputs = wingbeat_wire::request::encode(request, &prober.tokenizers, &backend)?;
        inputs.push(WireTensor::scalar(schema::TICKET, ticket));
        let route = Route::new(affinity(request));
        let asking = ModelInferRequest {
            id: WITH_HEARTBEATS.into(),
            ..ModelInferRequest::new(model, inputs)
        };
        let mut responses = pin!(route.call(connection.channel(), asking));
        let (mut missed_beats, mut is_taken) = (0, false);
        let mut outcome = Outcome::Ended;
        let still_running = loop {
            let arrival = tokio::select! {
                arrival = timeout(HEARTBEAT_INTERVAL, responses.next()) => arrival,
                () = events.closed() => break true,
            };
            missed_beats = if arrival.is_ok() { 0 } else { missed_beats + 1 };
            is_taken |= arrival.is_ok();
            if let Ok(arrival) = &arrival
                && let Err(error) = self.check_identity(arrival).await
            {
                events.send(ending_in(error)).ok();
                break true;
            }
            match arrival {
                Ok(arrival) if is_heartbeat(&arrival) => {}
                Ok(arrival) if backend.takes_fields && refuses_own_fields(&arrival) => {
                    outcome = Outcome::FieldsRefused;
                    break false;
                }
                Ok(arrival) => {
                    let event = read_event(connection, arrival).unwrap_or_else(ending_in);
                    let is_last = event.end.is_some();
                    events.send(event).ok();
                    if is_last {
                        break false;
                    }
                }
                Err(_) if missed_beats < MOST_MISSED_BEATS => {}
                Err(_) => {
                    events.send(ending_in(connection.hung(started))).ok();
                    break true;
                }
            }
        };
        let wind_down = async {
            // The first response shows that the backend knows the ticket, and at which replica.
            if still_running && (is_taken || matches!(responses.next().await, Some(Ok(_)))) {
                let message = ModelInferRequest::new(model, wingbeat_wire::cancellation(ticket));
                tokio::join!(route.call(connection.channel(), message).count(), responses.count());
            } else {
                responses.count().await;
            }
        };
        if timeout(CANCEL_TIMEOUT, wind_down).await.is_err() {
            log::warn!(
                "reset a call that Triton at {} did not end once cancelled",
                connection.address
            );
        }
        Ok(outcome)
    }

    /// A call's first response says which model is answering.
    async fn check_identity(&self, arrival: &Arrival) -> Result<(), Error> {
        let served = parameter::<Identity>(arrival, MODEL_IDENTITY);
        let Some(served) = served.map_err(|error| self.connection.unreadable(&error))? else {
            return Ok(());
        };
        self.prober.check(&self.model, &served).await?;
        if let Some(fingerprint) = served.fingerprint {
            self.fingerprint.get_or_init(|| fingerprint);
        }
        Ok(())
    }
}

fn read_event(connection: &Connection, arrival: Arrival) -> Result<Event, Error> {
    event::decode(&connection.outputs(arrival)?).map_err(|error| connection.unreadable(&error))
}

fn is_heartbeat(arrival: &Arrival) -> bool {
    let Some(Ok(response)) = arrival else { return false };
    let is_bare = response.infer_response.as_ref().is_some_and(|inner| inner.outputs.is_empty());
    is_bare && response.error_message.is_empty()
}

/// Triton names an input that the config lacks, and an older backend one that it does not know.
fn refuses_own_fields(arrival: &Arrival) -> bool {
    arrival
        .iter()
        .flatten()
        .any(|response| response.error_message.contains(schema::WINGBEAT_FIELDS.name))
}
