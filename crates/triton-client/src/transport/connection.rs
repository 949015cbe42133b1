//! The gRPC channel to Triton, the tasks that use it, and the errors for its failures.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};
use wingbeat_core::Error;
use wingbeat_system::sync::lock;
use wingbeat_wire::schema::OUTPUTS;
use wingbeat_wire::{Reply, WireTensor};

use super::grpc::{ModelStreamInferResponse, TensorHeader};

const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// A call whose request has been cancelled gets this long to end, and is then reset.
pub const CANCEL_TIMEOUT: Duration = Duration::from_secs(20);

/// The next item of a call: a response, an error, or `None` at its end.
pub type Arrival = Option<Result<ModelStreamInferResponse, Status>>;

#[derive(Clone)]
pub struct Connection {
    endpoint: Arc<Endpoint>,
    pub address: Arc<str>,
    /// The channel, and when it was made.
    channel: Arc<Mutex<(Instant, Channel)>>,
    /// Each task that has a call open holds a receiver.
    callers: watch::Sender<()>,
}

impl Connection {
    pub fn new(address: &str) -> anyhow::Result<Self> {
        let address = address.trim().trim_start_matches("grpc://").trim_start_matches("http://");
        let usage = || format!("--triton takes the HOST:PORT of Triton's gRPC, not {address:?}");
        let endpoint = Endpoint::from_shared(format!("http://{address}")).with_context(usage)?;
        ensure!(endpoint.uri().port().is_some() && endpoint.uri().path() == "/", usage());
        let endpoint = endpoint
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_keepalive(Some(Duration::from_secs(10)))
            .tcp_keepalive_interval(Some(Duration::from_secs(2)));
        Ok(Self {
            channel: Arc::new(Mutex::new((Instant::now(), endpoint.connect_lazy()))),
            endpoint: Arc::new(endpoint),
            address: address.into(),
            callers: watch::Sender::new(()),
        })
    }

    pub fn channel(&self) -> Channel {
        lock(&self.channel).1.clone()
    }

    /// Calls are made in tasks of their own, so that a client's disconnect does not reset them.
    pub fn spawn<T: Send + 'static>(
        &self,
        caller: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let running = self.callers.subscribe();
        tokio::spawn(async move {
            let _running = running;
            caller.await
        })
    }

    /// Waits until no task has a call open.
    pub async fn idle(&self) {
        self.callers.closed().await;
    }

    /// Fails if the call broke, or if Triton sent an error such as that of an unknown model. The
    /// engine's own errors come inside a reply.
    pub fn check(&self, arrival: &Arrival) -> Result<(), Error> {
        match arrival {
            None => Err(self.unavailable("it ended the call early")),
            Some(Err(status)) => Err(self.broken(status)),
            Some(Ok(response)) if response.error_message.is_empty() => Ok(()),
            Some(Ok(response)) => Err(self.unavailable(&response.error_message)),
        }
    }

    pub fn reply(&self, arrival: Arrival) -> Result<Reply, Error> {
        self.check(&arrival)?;
        let response = arrival.and_then(|outer| outer.ok()?.infer_response).unwrap_or_default();
        let outputs = response.outputs.into_iter().zip(response.raw_output_contents);
        outputs
            .map(|(TensorHeader { name, datatype, shape }, bytes)| {
                WireTensor::received(OUTPUTS, &name, &datatype, shape, bytes)
            })
            .collect::<Result<Vec<_>, _>>()
            .and_then(|outputs| Reply::read(&outputs))
            .map_err(|error| self.unreadable(&error))
    }

    /// The error for a call that got no answer. The connection itself may be dead, so this replaces
    /// it, unless that has been done since `call_began`.
    pub fn hung(&self, call_began: Instant) -> Error {
        let mut channel = lock(&self.channel);
        if channel.0 <= call_began {
            *channel = (Instant::now(), self.endpoint.connect_lazy());
        }
        self.unavailable("it does not answer")
    }

    pub fn broken(&self, status: &Status) -> Error {
        let causes = std::iter::successors(std::error::Error::source(status), |e| e.source());
        self.unavailable(&causes.last().map_or(status.message().into(), ToString::to_string))
    }

    pub fn unreadable(&self, error: &dyn Display) -> Error {
        Error::Internal(format!("Triton at {} gave an unreadable answer: {error}", self.address))
    }

    fn unavailable(&self, reason: &str) -> Error {
        Error::Unavailable(format!("Triton at {} is unavailable: {reason}", self.address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_address_needs_a_host_and_a_port() {
        for good in ["localhost:8001", "grpc://triton:8001", "http://[::1]:8001/"] {
            assert!(Connection::new(good).is_ok(), "{good}");
        }
        for bad in ["localhost", "8001", "a b:1", "https://triton:8001", "triton:8001/v2"] {
            let refused = Connection::new(bad).is_err_and(|e| e.to_string().contains("HOST:PORT"));
            assert!(refused, "{bad}");
        }
    }
}
