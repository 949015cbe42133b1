//! Something that generates: the engine in this process, or a Triton server.

use std::future::ready;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use tokio::sync::mpsc;

use crate::engine::{Engine, Stats};
use crate::generation::{Bounds, Error, Event, Sink, ValidRequest};

/// One request's events, up to the one that has `end`. Dropping it cancels the request. A stream
/// that stops before that event was cut short, and the proxy reports it as an error.
pub type Events = BoxStream<'static, Event>;

pub trait Generator: Send + Sync {
    /// Gives the model's limits. Every request asks for them, so this must be cheap once they are
    /// known.
    fn bounds(&self) -> BoxFuture<'_, Result<Bounds, Error>>;

    /// Starts the requests together, and gives their events in the same order. A refusal may come
    /// from here or as a request's first event.
    fn submit(&self, requests: Vec<ValidRequest>) -> BoxFuture<'_, Result<Vec<Events>, Error>>;

    /// Whether a request would be served.
    fn health(&self) -> BoxFuture<'_, Result<(), Error>>;

    /// Gives ended and dropped requests a moment to wind down, before the process exits.
    fn settle(&self) -> BoxFuture<'_, ()> {
        Box::pin(ready(()))
    }

    /// The engine's metrics, unless another server exports them.
    fn stats(&self) -> Option<Stats> {
        None
    }
}

impl Generator for Engine {
    fn bounds(&self) -> BoxFuture<'_, Result<Bounds, Error>> {
        Box::pin(ready(Ok(Engine::bounds(self))))
    }

    fn submit(&self, requests: Vec<ValidRequest>) -> BoxFuture<'_, Result<Vec<Events>, Error>> {
        let (requests, streams) = requests
            .into_iter()
            .map(|request| {
                // The channel never holds more than the request's `max_tokens` events.
                let (sender, mut receiver) = mpsc::unbounded_channel();
                let sink: Box<dyn Sink> = Box::new(sender);
                let events: Events = Box::pin(stream::poll_fn(move |cx| receiver.poll_recv(cx)));
                ((request, sink), events)
            })
            .unzip();
        Box::pin(ready(Engine::submit(self, requests).map(|()| streams)))
    }

    fn health(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(ready(Engine::health(self)))
    }

    fn stats(&self) -> Option<Stats> {
        Some(Engine::stats(self))
    }
}

impl Sink for mpsc::UnboundedSender<Event> {
    fn send(&mut self, event: Event) {
        // It fails only if the reader has gone, which `is_cancelled` reports.
        let _ = mpsc::UnboundedSender::send(self, event);
    }

    fn is_cancelled(&self) -> bool {
        self.is_closed()
    }
}
