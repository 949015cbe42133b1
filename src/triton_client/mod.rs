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
mod grpc;
mod probe;
mod relay;
mod route;

use std::future::ready;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::generation::{Bounds, Error, ValidRequest};
use crate::proxy::{Events, Generator};
use connection::Connection;
use probe::Prober;

/// The calls that are winding down may hold up the exit for this long.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct TritonClient {
    connection: Connection,
    prober: Prober,
}

impl TritonClient {
    /// Connects when first used, and again after a fault. It must be called within the runtime.
    pub fn new(address: &str) -> anyhow::Result<Self> {
        let connection = Connection::new(address)?;
        Ok(Self { prober: Prober::new(connection.clone()), connection })
    }
}

impl Generator for TritonClient {
    fn bounds(&self) -> BoxFuture<'_, Result<Bounds, Error>> {
        Box::pin(self.prober.latest())
    }

    fn submit(&self, requests: Vec<ValidRequest>) -> BoxFuture<'_, Result<Vec<Events>, Error>> {
        let start = |request: ValidRequest| -> Events {
            // The channel never holds more than the request's `max_tokens` events.
            let (sender, mut receiver) = mpsc::unbounded_channel();
            self.connection.spawn(relay::generate(self.connection.clone(), request, sender));
            Box::pin(stream::poll_fn(move |cx| receiver.poll_recv(cx)))
        };
        Box::pin(ready(Ok(requests.into_iter().map(start).collect())))
    }

    fn health(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { self.prober.fresh().await.map(drop) })
    }

    fn settle(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { timeout(SETTLE_TIMEOUT, self.connection.idle()).await.unwrap_or(()) })
    }
}
