//! Turns requests into steps. One thread owns all of its state.

use crate::device::Runner;
use crate::generation::{Bounds, Error, Sink, ValidRequest};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub prefix_cache: bool,
    pub speculation: bool,
    /// The most requests that may be waiting or running.
    pub max_requests: usize,
}

/// Dropping it ends every request with an error, stops the thread and frees the model.
pub struct Engine {}

impl Engine {
    pub fn start(_runner: Box<dyn Runner>, _model: Bounds, _settings: Settings) -> Self {
        todo!()
    }

    /// The model's bounds, with the context cut to what the KV cache can hold.
    pub fn bounds(&self) -> Bounds {
        todo!()
    }

    /// Queues all of the requests or none. Each one queued gets exactly one last event.
    pub fn submit(&self, _requests: Vec<(ValidRequest, Box<dyn Sink>)>) -> Result<(), Error> {
        todo!()
    }

    /// Whether a request would be served.
    pub fn health(&self) -> Result<(), Error> {
        todo!()
    }
}
