//! Generates on a Triton server, over gRPC.
//!
//! Each request has a call of its own. So a balancer can place it alone, and an idle proxy holds no
//! call that would keep Triton from exiting.
//!
//! The client works around two bugs in Triton. A Triton that is shutting down can abort if a stream
//! sends a second request, so each call carries one message. And if a client resets a call just as
//! a response is sent, Triton leaks the request and can no longer unload the model or exit. So a
//! request is cancelled by a second call, which names the request's random ticket.

mod calls;
mod transport;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use calls::expected::ExpectedModel;
pub use calls::probe::Probed;
use calls::probe::Prober;
use calls::relay::Relay;
use futures_util::stream::{self, BoxStream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use transport::connection::Connection;
use wingbeat_core::{Error, Event, ValidRequest};
use wingbeat_model::identity::Fingerprint;

/// At exit, the proxy waits this long for its cancellations to be delivered.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct TritonClient {
    connection: Connection,
    prober: Prober,
}

impl TritonClient {
    /// Connects when first used, and again after a fault. It must be called within the runtime.
    /// Triton's model must have one of the `tokenizers`, if any fingerprints are given.
    pub fn new(
        address: &str,
        expected: ExpectedModel,
        tokenizers: Vec<u64>,
    ) -> anyhow::Result<Self> {
        let connection = Connection::new(address)?;
        Ok(Self {
            prober: Prober::new(connection.clone(), expected, tokenizers.into()),
            connection,
        })
    }

    /// What the latest probe found out about the model. Only the first call waits for a probe.
    pub async fn describe(&self) -> Result<Probed, Error> {
        self.prober.latest().await
    }

    /// Starts a call for each request, with `id` as Triton's request id. The first event of any of
    /// them sets `fingerprint` to that of the model that answers.
    pub async fn submit(
        &self,
        requests: Vec<ValidRequest>,
        id: &Arc<str>,
        fingerprint: &Arc<OnceLock<Fingerprint>>,
    ) -> Result<Vec<BoxStream<'static, Event>>, Error> {
        let Probed { model, .. } = self.prober.latest().await?;
        let start = |request| -> BoxStream<'static, Event> {
            // The channel never holds more than the request's `max_tokens` events.
            let (events, mut receiver) = mpsc::unbounded_channel();
            let relay = Relay {
                connection: self.connection.clone(),
                prober: self.prober.clone(),
                model: model.clone(),
                fingerprint: fingerprint.clone(),
                id: id.clone(),
                request,
                events,
            };
            self.connection.spawn(relay.run());
            Box::pin(stream::poll_fn(move |cx| receiver.poll_recv(cx)))
        };
        Ok(requests.into_iter().map(start).collect())
    }

    /// Asks Triton whether it would serve a request.
    pub async fn health(&self) -> Result<(), Error> {
        self.prober.fresh().await.map(drop)
    }

    /// Waits briefly for the calls that are still ending.
    pub async fn settle(&self) {
        timeout(SETTLE_TIMEOUT, self.connection.idle()).await.unwrap_or(());
    }
}
