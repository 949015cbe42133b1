//! Generates on a Triton server, over gRPC.
//!
//! Each request has a call of its own. So a balancer can place it alone, and an idle proxy holds no
//! call that would keep Triton from exiting.
//!
//! A call carries one message only. Once Triton is draining it refuses any further one, and aborts
//! if that refusal meets a response. Nor is a call reset while it can be helped: when a reset races
//! a response, Triton leaks the request, and can then neither unload the model nor exit. So a
//! request is cancelled by its ticket, in another call.
//!
//! The backend's heartbeats tell a slow Triton from a hung one. HTTP/2 pings would not do: Triton
//! hangs up on more than one in five minutes, and a balancer answers them itself.

use std::future::ready;
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::future::BoxFuture;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::sync::watch;
use tokio::task::{JoinError, JoinHandle};
use tokio::time::timeout;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use super::generator::{Events, Generator};
use crate::generation::{Bounds, Error, Event, Request, ValidRequest, random_bits};
use crate::sync::lock;
use crate::wire::{
    self, HEARTBEAT_INTERVAL, STREAMING_MODEL, Tensor, WITH_HEARTBEATS, ending_in, event, schema,
};
use grpc::grpc_inference_service_client::GrpcInferenceServiceClient;
use grpc::{ModelInferRequest, ModelStreamInferResponse, TensorHeader};

mod grpc {
    tonic::include_proto!("inference");
}

const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(4);
/// After this many heartbeats are missed in a row, Triton has hung. They are counted, not timed
/// together, so that a pause of the proxy's own process is only one.
const MOST_MISSED_BEATS: usize = 5;
/// How long a call may go on with no reader before it is reset after all.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the calls that are winding down may hold up the exit.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(3);
/// Older bounds are read again, since Triton may come back with other settings.
const BOUNDS_LIFETIME: Duration = Duration::from_secs(2);
/// Prompt log-probabilities can be far larger than gRPC's usual 4 MiB.
const MAX_RESPONSE_BYTES: usize = 256 << 20;
/// A balancer hashes this header to pick a replica.
const AFFINITY_HEADER: &str = "x-wingbeat-affinity";
/// Prompts that differ within this many tokens have no cached prefix worth keeping together.
const AFFINITY_TOKENS: usize = 64;

#[derive(Clone)]
pub struct Triton {
    endpoint: Arc<Endpoint>,
    address: Arc<str>,
    /// The channel, and when it was made.
    channel: Arc<Mutex<(Instant, Channel)>>,
    /// The last probe's answer, and its time.
    bounds: Arc<Mutex<Option<(Instant, Bounds)>>>,
    /// Each task that has a call open holds a receiver.
    callers: watch::Sender<()>,
}

/// A response, or the fault or end of its call.
type Arrival = Option<Result<ModelStreamInferResponse, Status>>;

impl Triton {
    /// Connects when first used, and again after a fault. Must be called within the runtime.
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
            bounds: Arc::default(),
            callers: watch::Sender::new(()),
        })
    }

    /// Calls are made in tasks of their own, so that a client's leaving does not reset them.
    fn spawn<T: Send + 'static>(
        &self,
        caller: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let running = self.callers.subscribe();
        tokio::spawn(async move {
            let _running = running;
            caller.await
        })
    }

    async fn probed(&self) -> Result<Bounds, Error> {
        self.spawn(self.clone().probe()).await.map_err(panicked)?
    }

    async fn probe(self) -> Result<Bounds, Error> {
        let asked = Instant::now();
        // The call outlives the verdict, as a Triton that has only stalled will still answer it.
        let asking = self.spawn(timeout(CANCEL_TIMEOUT, self.clone().ask_bounds()));
        let bounds = match timeout(PROBE_TIMEOUT, asking).await {
            Ok(Ok(Ok(answer))) => answer,
            Ok(Err(error)) => Err(panicked(error)),
            Ok(Ok(Err(_))) | Err(_) => Err(self.hung(asked)),
        };
        *lock(&self.bounds) = bounds.as_ref().ok().map(|&bounds| (Instant::now(), bounds));
        bounds
    }

    async fn ask_bounds(self) -> Result<Bounds, Error> {
        let route = Route::new(fastrand::u64(..));
        let mut responses = pin!(route.call(self.channel(), message(wire::probe())));
        let outputs = match responses.next().await {
            // Something took the connection, and then did not speak gRPC.
            Some(Err(status)) if status.code() != Code::Unavailable => {
                let hint = "check that this is its gRPC port, usually 8001";
                Err(Error::Unavailable(format!("{}; {hint}", self.broken(&status))))
            }
            arrival => self.outputs(arrival),
        };
        responses.count().await;
        event::decode_health(&outputs?).map_err(|error| match error {
            Error::Invalid { .. } => self.unreadable(&error),
            other => other,
        })
    }

    /// Relays events until the last. If their reader goes first, or Triton hangs, it cancels.
    async fn generate(self, request: ValidRequest, events: UnboundedSender<Event>) {
        let (ticket, started) = (fastrand::u64(..), Instant::now());
        let mut inputs = wire::request::encode(&request);
        inputs.push(Tensor::scalar(schema::TICKET, ticket));
        let route = Route::new(affinity(&request));
        let asking = ModelInferRequest { id: WITH_HEARTBEATS.into(), ..message(inputs) };
        let mut responses = pin!(route.call(self.channel(), asking));
        let (mut missed_beats, mut is_taken) = (0, false);
        let still_running = loop {
            let arrival = tokio::select! {
                arrival = timeout(HEARTBEAT_INTERVAL, responses.next()) => arrival,
                () = events.closed() => break true,
            };
            missed_beats = if arrival.is_ok() { 0 } else { missed_beats + 1 };
            is_taken |= arrival.is_ok();
            match arrival {
                Ok(arrival) if is_heartbeat(&arrival) => {}
                Ok(arrival) => {
                    let event = self.event(arrival).unwrap_or_else(ending_in);
                    let is_last = event.end.is_some();
                    events.send(event).ok();
                    if is_last {
                        break false;
                    }
                }
                Err(_) if missed_beats < MOST_MISSED_BEATS => {}
                Err(_) => {
                    events.send(ending_in(self.hung(started))).ok();
                    break true;
                }
            }
        };
        let wind_down = async {
            // The first response shows that the backend knows the ticket, and at which replica.
            if still_running && (is_taken || matches!(responses.next().await, Some(Ok(_)))) {
                let cancelling = route.call(self.channel(), message(wire::cancellation(ticket)));
                tokio::join!(cancelling.count(), responses.count());
            } else {
                responses.count().await;
            }
        };
        if timeout(CANCEL_TIMEOUT, wind_down).await.is_err() {
            log::warn!("reset a call that Triton at {} did not end once cancelled", self.address);
        }
    }

    fn channel(&self) -> Channel {
        lock(&self.channel).1.clone()
    }

    fn event(&self, arrival: Arrival) -> Result<Event, Error> {
        event::decode(&self.outputs(arrival)?).map_err(|error| self.unreadable(&error))
    }

    fn outputs(&self, arrival: Arrival) -> Result<Vec<Tensor>, Error> {
        let response = arrival.ok_or_else(|| self.unavailable("it ended the call early"))?;
        let response = response.map_err(|status| self.broken(&status))?;
        // The backend's own errors come as outputs. This one is Triton's: no such model, say.
        if !response.error_message.is_empty() {
            return Err(self.unavailable(&response.error_message));
        }
        let response = response.infer_response.unwrap_or_default();
        (response.outputs.into_iter().zip(response.raw_output_contents))
            // A later backend may add outputs.
            .filter(|(header, _)| schema::OUTPUTS.iter().any(|port| port.name == header.name))
            .map(|(TensorHeader { name, datatype, shape }, bytes)| {
                Tensor::received(schema::OUTPUTS, &name, &datatype, shape, bytes)
            })
            .collect::<Result<_, _>>()
            .map_err(|error| self.unreadable(&error))
    }

    fn unavailable(&self, reason: &str) -> Error {
        Error::Unavailable(format!("Triton at {} is unavailable: {reason}", self.address))
    }

    /// The fault may lie in the connection alone, so later calls get a newer one than `call_began`.
    fn hung(&self, call_began: Instant) -> Error {
        let mut channel = lock(&self.channel);
        if channel.0 <= call_began {
            *channel = (Instant::now(), self.endpoint.connect_lazy());
        }
        self.unavailable("it does not answer")
    }

    fn broken(&self, status: &Status) -> Error {
        let causes = std::iter::successors(std::error::Error::source(status), |e| e.source());
        self.unavailable(&causes.last().map_or(status.message().into(), ToString::to_string))
    }

    fn unreadable(&self, error: &Error) -> Error {
        Error::Internal(format!("Triton at {} gave an unreadable answer: {error}", self.address))
    }
}

/// The way to one replica, for a request and then for its cancellation.
struct Route {
    affinity: u64,
    /// A balancer's, from the first call. Under load the affinity alone may lead elsewhere.
    cookies: OnceLock<AsciiMetadataValue>,
}

impl Route {
    fn new(affinity: u64) -> Self {
        Self { affinity, cookies: OnceLock::new() }
    }

    /// The responses must be read to their end, since dropping them sooner resets the call.
    fn call(
        &self,
        channel: Channel,
        message: ModelInferRequest,
    ) -> impl Stream<Item = Result<ModelStreamInferResponse, Status>> {
        let mut call = tonic::Request::new(stream::iter([message]));
        call.metadata_mut().insert(AFFINITY_HEADER, self.affinity.into());
        if let Some(cookies) = self.cookies.get() {
            call.metadata_mut().insert("cookie", cookies.clone());
        }
        let mut client =
            GrpcInferenceServiceClient::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES);
        let begun = async move {
            let response = client.model_stream_infer(call).await?;
            if let Some(cookies) = cookies(response.metadata()) {
                self.cookies.set(cookies).ok();
            }
            Ok::<_, Status>(response.into_inner())
        };
        stream::once(begun).try_flatten().fuse()
    }
}

/// The `cookie` header that returns what a response has set.
fn cookies(headers: &MetadataMap) -> Option<AsciiMetadataValue> {
    let set = headers.get_all("set-cookie").into_iter();
    let pairs: Vec<_> = set.filter_map(|line| line.to_str().ok()?.split(';').next()).collect();
    pairs.join("; ").parse().ok().filter(|_| !pairs.is_empty())
}

impl Generator for Triton {
    /// Once they are known no request waits for them. The backend checks every request itself.
    fn bounds(&self) -> BoxFuture<'_, Result<Bounds, Error>> {
        let mut known = lock(&self.bounds);
        let Some((read, bounds)) = known.as_mut() else { return Box::pin(self.probed()) };
        if read.elapsed() > BOUNDS_LIFETIME {
            *read = Instant::now();
            self.spawn(self.clone().probe());
        }
        Box::pin(ready(Ok(*bounds)))
    }

    fn submit(&self, requests: Vec<ValidRequest>) -> BoxFuture<'_, Result<Vec<Events>, Error>> {
        let start = |request: ValidRequest| -> Events {
            // Never holds more than the request's `max_tokens` events.
            let (sender, mut receiver) = mpsc::unbounded_channel();
            self.spawn(self.clone().generate(request, sender));
            Box::pin(stream::poll_fn(move |cx| receiver.poll_recv(cx)))
        };
        Box::pin(ready(Ok(requests.into_iter().map(start).collect())))
    }

    fn health(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { self.probed().await.map(drop) })
    }

    fn settle(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { timeout(SETTLE_TIMEOUT, self.callers.closed()).await.unwrap_or(()) })
    }
}

fn message(inputs: Vec<Tensor>) -> ModelInferRequest {
    let header = |tensor: &Tensor| TensorHeader {
        name: tensor.port.name.into(),
        datatype: tensor.data_type.name().into(),
        shape: tensor.shape.clone(),
    };
    ModelInferRequest {
        model_name: STREAMING_MODEL.into(),
        id: String::new(),
        inputs: inputs.iter().map(header).collect(),
        raw_input_contents: inputs.iter().map(|tensor| tensor.bytes().to_vec()).collect(),
    }
}

fn panicked(error: JoinError) -> Error {
    Error::Internal(error.to_string())
}

fn is_heartbeat(arrival: &Arrival) -> bool {
    let Some(Ok(response)) = arrival else { return false };
    let is_bare = response.infer_response.as_ref().is_some_and(|inner| inner.outputs.is_empty());
    is_bare && response.error_message.is_empty()
}

/// Equal for requests that could share a cached prefix, on every proxy and in every release.
fn affinity(request: &Request) -> u64 {
    let salt = request.cache_salt.iter().map(|&byte| byte.into());
    let start = request.prompt.iter().take(AFFINITY_TOKENS).map(|&token| token as usize);
    salt.chain(start).fold(0, random_bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keystrokes_share_an_affinity_and_other_files_or_users_do_not() {
        let key = |prompt: &[u32], salt: &[u8]| {
            affinity(&Request {
                prompt: prompt.into(),
                cache_salt: salt.into(),
                ..Request::default()
            })
        };
        let file: Vec<u32> = (0..200).collect();
        assert_eq!(key(&file[..100], b""), key(&file, b""));
        assert_ne!(key(&file[1..], b""), key(&file, b""));
        assert_ne!(key(&file, b"other"), key(&file, b""));
    }

    #[test]
    fn cookies_go_back_without_their_attributes() {
        let mut headers = MetadataMap::new();
        assert_eq!(cookies(&headers), None);
        for line in ["replica=a1; path=/; HttpOnly", "zone=b"] {
            headers.append("set-cookie", line.parse().unwrap());
        }
        assert_eq!(cookies(&headers).unwrap(), "replica=a1; zone=b");
    }

    #[tokio::test]
    async fn an_address_needs_a_host_and_a_port() {
        for good in ["localhost:8001", "grpc://triton:8001", "http://[::1]:8001/"] {
            assert!(Triton::new(good).is_ok(), "{good}");
        }
        for bad in ["localhost", "8001", "a b:1", "https://triton:8001", "triton:8001/v2"] {
            assert!(Triton::new(bad).is_err_and(|e| e.to_string().contains("HOST:PORT")), "{bad}");
        }
    }
}
