//! Something that generates: the engine in this process, or a Triton server.

mod local;
mod triton;

use std::future::ready;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
pub use local::LocalEngine;
use wingbeat_core::{Bounds, Error, Event, ValidRequest};
use wingbeat_engine::Stats;
use wingbeat_model::identity::Fingerprint;

/// One request's events, up to the one that has `end`. Dropping it cancels the request. A stream
/// that stops before that event was cut short, and the proxy reports it as an error.
pub type Events = BoxStream<'static, Event>;

/// What the proxy must know of a generator to lay out its prompts.
#[derive(Clone, Copy)]
pub struct Description {
    pub bounds: Bounds,
    /// The default of `--editor-context` for its model and device.
    pub editor_context: usize,
    pub fingerprint: Option<Fingerprint>,
}

/// What applies to all the requests that are submitted together.
#[derive(Clone, Default)]
pub struct CallInfo {
    /// The id of the client's request, for Triton's log and traces.
    pub id: Arc<str>,
    /// An engine in this process refuses a request that is still queued at this time.
    pub deadline: Option<Instant>,
}

/// Requests that have been started together.
pub struct Submitted {
    /// In the order of the requests.
    pub events: Vec<Events>,
    /// That of the model that answers. Behind Triton it is known only with the first event.
    pub fingerprint: Arc<OnceLock<Fingerprint>>,
}

pub trait Generator: Send + Sync {
    /// Every request asks for this, so it must be cheap once it is known.
    fn describe(&self) -> BoxFuture<'_, Result<Description, Error>>;

    /// Starts the requests together. A refusal may come from here or as a request's first event.
    fn submit(
        &self,
        requests: Vec<ValidRequest>,
        call: CallInfo,
    ) -> BoxFuture<'_, Result<Submitted, Error>>;

    /// About how many copies of its prompt a sequence that is waiting costs.
    fn prompt_copies(&self) -> usize {
        0
    }

    /// Whether a request would be served.
    fn health(&self) -> BoxFuture<'_, Result<(), Error>>;

    /// Gives ended and dropped requests a moment to wind down, before the process exits.
    fn settle(&self) -> BoxFuture<'_, ()> {
        Box::pin(ready(()))
    }

    /// Where the model runs, in words.
    fn device(&self) -> &str {
        "Triton"
    }

    /// The engine's metrics, unless another server exports them.
    fn stats(&self) -> Option<Stats> {
        None
    }
}
