//! Generates on a Triton server, over gRPC.
//!
//! Each request has a call of its own. So a balancer can place it alone, and an idle proxy holds no
//! call that would keep Triton from exiting.
//!
//! A call carries one message only. Once Triton is draining it refuses any further one, and aborts
//! if that refusal meets a response. Nor is a call reset while it can be helped: when a reset races
//! a response, Triton leaks the request, and can then neither unload the model nor exit. So a
//! request is cancelled by its ticket, in another call.

mod connection;
mod expected;
mod grpc;
mod probe;
mod relay;
mod route;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::editor_context;
use crate::generation::{Error, ValidRequest};
use crate::proxy::{Description, Events, Generator, Submitted};
use connection::Connection;
pub use expected::ExpectedModel;
use probe::{Probed, Prober};
use relay::Relay;

/// The calls that are winding down may hold up the exit for this long.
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
}

impl Generator for TritonClient {
    fn describe(&self) -> BoxFuture<'_, Result<Description, Error>> {
        Box::pin(async {
            let Probed { bounds, backend, fingerprint, .. } = self.prober.latest().await?;
            // A backend that names none is of the first release, whose default was the largest.
            let editor_context = backend.editor_context.unwrap_or(editor_context::LARGEST);
            Ok(Description { bounds, editor_context, fingerprint })
        })
    }

    fn submit(&self, requests: Vec<ValidRequest>) -> BoxFuture<'_, Result<Submitted, Error>> {
        Box::pin(async {
            let Probed { model, backend, .. } = self.prober.latest().await?;
            let fingerprint = Arc::new(OnceLock::new());
            let start = |request: ValidRequest| -> Events {
                // The channel never holds more than the request's `max_tokens` events.
                let (events, mut receiver) = mpsc::unbounded_channel();
                let relay = Relay {
                    connection: self.connection.clone(),
                    prober: self.prober.clone(),
                    model: model.clone(),
                    fingerprint: fingerprint.clone(),
                    request,
                    events,
                };
                self.connection.spawn(relay.run(backend));
                Box::pin(stream::poll_fn(move |cx| receiver.poll_recv(cx)))
            };
            Ok(Submitted { events: requests.into_iter().map(start).collect(), fingerprint })
        })
    }

    /// Each sequence travels alone: as tensors, as a message, and again so inside Triton.
    fn prompt_copies(&self) -> usize {
        4
    }

    fn health(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { self.prober.fresh().await.map(drop) })
    }

    fn settle(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { timeout(SETTLE_TIMEOUT, self.connection.idle()).await.unwrap_or(()) })
    }
}
