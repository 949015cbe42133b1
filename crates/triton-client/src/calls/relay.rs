//! One request's call: its events, its heartbeats and its cancellation.
//!
//! The backend's heartbeats tell a slow Triton from a hung one. HTTP/2 pings cannot: Triton closes
//! a connection that pings more than once in five minutes, and a balancer answers pings itself.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures_util::StreamExt;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{sleep, timeout};
use wingbeat_core::{Error, Event, ValidRequest};
use wingbeat_model::identity::Fingerprint;
use wingbeat_wire::fields::earlier_backend;
use wingbeat_wire::{HEARTBEAT_INTERVAL, ending_in};

use super::expected::TritonModel;
use super::probe::Prober;
use super::retry;
use crate::transport::connection::{Arrival, CANCEL_TIMEOUT, Connection};
use crate::transport::grpc::ModelInferRequest;
use crate::transport::route::{Route, affinity};

/// After this many heartbeats are missed in a row, Triton has hung. Counting them, in place of
/// one long timeout, means that a pause of the proxy's own process counts as only one.
const MOST_MISSED_BEATS: usize = 5;

pub struct Relay {
    pub connection: Connection,
    pub prober: Prober,
    pub model: Arc<TritonModel>,
    /// This is set to the fingerprint of the model that answers, before its first event.
    pub fingerprint: Arc<OnceLock<Fingerprint>>,
    pub id: Arc<str>,
    pub request: ValidRequest,
    pub events: UnboundedSender<Event>,
}

impl Relay {
    pub async fn run(self) {
        let (mut affinity, mut pauses) = (affinity(&self.request), retry::pauses());
        while let Err(error) = self.call(affinity).await {
            let Some(pause) = pauses.next().filter(|_| !self.events.is_closed()) else {
                self.events.send(ending_in(error)).ok();
                return;
            };
            log::debug!("retrying request {}, which never began: {error}", self.id);
            sleep(pause).await;
            // The same affinity would lead the balancer to the same replica again.
            affinity = fastrand::u64(..);
        }
    }

    /// Relays events until the last. It cancels the request if their reader leaves first, or if
    /// Triton hangs. It returns an error only if no backend took the call.
    async fn call(&self, affinity: u64) -> Result<(), Error> {
        let Self { connection, prober, model, request, events, .. } = self;
        let (ticket, started) = (fastrand::u64(..), Instant::now());
        let inputs = wingbeat_wire::request::encode(request, &prober.tokenizers, ticket);
        let route = Route::new(affinity);
        let asking =
            ModelInferRequest { id: self.id.to_string(), ..ModelInferRequest::new(model, inputs) };
        let mut responses = pin!(route.call(connection.channel(), asking));
        let (mut missed_beats, mut is_taken, mut outcome) = (0, false, Ok(()));
        let still_running = loop {
            let arrival = tokio::select! {
                arrival = timeout(HEARTBEAT_INTERVAL, responses.next()) => arrival,
                () = events.closed() => break true,
            };
            missed_beats = if arrival.is_ok() { 0 } else { missed_beats + 1 };
            let is_first = !is_taken;
            if let (Ok(first), false) = (&arrival, is_taken) {
                outcome = connection.check(first);
                if outcome.is_err() {
                    break false;
                }
                is_taken = true;
            }
            let (event, would_go_on) = match arrival {
                Ok(arrival) => self.read(arrival, is_first).await,
                Err(_) if missed_beats < MOST_MISSED_BEATS => continue,
                Err(_) => (Some(ending_in(connection.hung(started))), true),
            };
            let Some(event) = event else { continue };
            let is_last = event.end.is_some();
            events.send(event).ok();
            if is_last {
                break would_go_on;
            }
        };
        let wind_down = async {
            // A cancellation must wait for the first response. Only then has the backend registered
            // the ticket, and the balancer set the cookie that names the replica.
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
        outcome
    }

    /// Gives a response's event, or `None` for a heartbeat. The flag is true if the proxy ends the
    /// request while Triton is still running it, so that it must be cancelled.
    async fn read(&self, arrival: Arrival, is_first: bool) -> (Option<Event>, bool) {
        let reply = match self.connection.reply(arrival) {
            Ok(reply) => reply,
            Err(error) => return (Some(ending_in(error)), false),
        };
        if is_first {
            let Some(info) = &reply.model else {
                return (Some(ending_in(earlier_backend())), true);
            };
            match self.prober.check(&self.model, &info.identity).await {
                Ok(fingerprint) => _ = fingerprint.map(|it| self.fingerprint.set(it)),
                Err(error) => return (Some(ending_in(error)), true),
            }
        }
        (reply.event, false)
    }
}
