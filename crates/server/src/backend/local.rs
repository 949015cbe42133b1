//! The engine in this process.

use std::future::ready;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream;
use tokio::sync::mpsc;
use wingbeat_core::{Error, Event, Sink, ValidRequest};
use wingbeat_engine::{Engine, Stats};
use wingbeat_model::identity::Fingerprint;

use super::{CallInfo, Description, Events, Generator, Submitted};

/// A running engine, and what the server must know about its model.
pub struct LocalEngine {
    pub engine: Arc<Engine>,
    /// The default of `--editor-context` for this model on this device.
    pub editor_context: usize,
    pub fingerprint: Fingerprint,
    /// The hardware and the number format, for `/status`.
    pub device: String,
}

impl Generator for LocalEngine {
    fn describe(&self) -> BoxFuture<'_, Result<Description, Error>> {
        let (bounds, editor_context) = (self.engine.bounds(), self.editor_context);
        Box::pin(ready(Ok(Description {
            bounds,
            editor_context,
            fingerprint: Some(self.fingerprint),
        })))
    }

    fn submit(
        &self,
        requests: Vec<ValidRequest>,
        call: CallInfo,
    ) -> BoxFuture<'_, Result<Submitted, Error>> {
        let (requests, events) = requests
            .into_iter()
            .map(|request| {
                // The channel never holds more than the request's `max_tokens` events.
                let (sender, mut receiver) = mpsc::unbounded_channel();
                let sink: Box<dyn Sink> = Box::new(ChannelSink(sender));
                let events: Events = Box::pin(stream::poll_fn(move |cx| receiver.poll_recv(cx)));
                ((request, sink), events)
            })
            .unzip();
        let submitted = Submitted { events, fingerprint: Arc::new(self.fingerprint.into()) };
        Box::pin(ready(self.engine.submit_by(requests, call.deadline).map(|()| submitted)))
    }

    fn health(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(ready(self.engine.health()))
    }

    fn device(&self) -> &str {
        &self.device
    }

    fn stats(&self) -> Option<Stats> {
        Some(self.engine.stats())
    }
}

struct ChannelSink(mpsc::UnboundedSender<Event>);

impl Sink for ChannelSink {
    fn send(&mut self, event: Event) {
        // It fails only if the reader has gone, which `is_cancelled` reports.
        let _ = self.0.send(event);
    }

    fn is_cancelled(&self) -> bool {
        self.0.is_closed()
    }
}
