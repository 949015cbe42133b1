//! Turns requests into steps. One thread owns all of its state.

mod beams;
mod cache;
mod draft;
mod prompt_scores;
mod reply;
mod sample;
mod schedule;
mod sequence;
mod stats;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use crossbeam_channel::Sender;

pub use stats::{Finished, Histogram, Stats};

use crate::device::Runner;
use crate::generation::{Bounds, Error, Sink, ValidRequest};
use reply::Reply;
use sequence::Sequence;
use stats::Meter;
use worker::Worker;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub prefix_cache: bool,
    pub speculation: bool,
    /// The most requests that may be waiting or running.
    pub max_requests: usize,
}

/// Dropping it ends every request with an error, stops the thread and frees the model.
pub struct Engine {
    bounds: Bounds,
    settings: Settings,
    meter: Meter,
    fault: Arc<OnceLock<Error>>,
    /// This is `None` only while the engine is being dropped.
    worker: Option<(Sender<Vec<Sequence>>, JoinHandle<()>)>,
}

impl Engine {
    pub fn start(runner: Box<dyn Runner>, model: Bounds, settings: Settings) -> Self {
        let capacity = runner.capacity();
        let context_length = model.context_length.min(capacity.pages * capacity.page_tokens);
        if context_length < model.context_length {
            log::warn!(
                "the KV cache limits a request to {context_length} of the model's {} tokens; \
                 raise kv-cache-size for more",
                model.context_length
            );
        }
        let (meter, fault) = (Meter::default(), Arc::default());
        let worker = Worker::new(runner, settings.prefix_cache, Arc::clone(&fault), meter.clone());
        let (outbox, inbox) = crossbeam_channel::unbounded();
        let thread = thread::Builder::new()
            .name("wingbeat-engine".into())
            .spawn(move || worker.run(&inbox))
            .expect("the system can start a thread");
        let bounds = Bounds { context_length, ..model };
        Self { bounds, settings, meter, fault, worker: Some((outbox, thread)) }
    }

    /// The model's bounds, with the context cut to what the KV cache can hold.
    pub fn bounds(&self) -> Bounds {
        self.bounds
    }

    /// Queues all of the requests or none. Each one queued gets exactly one last event.
    /// They must have been validated against [`Self::bounds`].
    pub fn submit(&self, requests: Vec<(ValidRequest, Box<dyn Sink>)>) -> Result<(), Error> {
        let outbox = self.outbox()?;
        self.reserve(requests.len())?;
        // Sequences are built on the caller's thread, so that a large one delays no running stream.
        let sequences = requests.into_iter().map(|(request, sink)| {
            let reply = Reply::new(sink, self.meter.clone());
            Sequence::new(request, reply, self.bounds.vocab_size, self.settings.speculation)
        });
        // If the thread has just gone, dropping the sequences ends them.
        outbox.send(sequences.collect()).ok();
        Ok(())
    }

    /// Whether a request would be served.
    pub fn health(&self) -> Result<(), Error> {
        self.outbox().map(drop)
    }

    /// This is cheap, and any thread may call it.
    pub fn stats(&self) -> Stats {
        self.meter.lock().clone()
    }

    fn outbox(&self) -> Result<&Sender<Vec<Sequence>>, Error> {
        match (self.fault.get(), &self.worker) {
            (Some(fault), _) => Err(fault.clone()),
            (None, Some((outbox, thread))) if !thread.is_finished() => Ok(outbox),
            (None, _) => Err(Error::Unavailable("the engine has stopped".into())),
        }
    }

    fn reserve(&self, count: usize) -> Result<(), Error> {
        let limit = self.settings.max_requests;
        if count > limit {
            let problem =
                format!("{count} sequences at once exceed max-requests, which is {limit}");
            return Err(Error::invalid("prompt", problem));
        }
        let mut stats = self.meter.lock();
        if stats.queued + stats.running + count > limit {
            return Err(Error::QueueFull { limit });
        }
        stats.queued += count;
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let Some((outbox, thread)) = self.worker.take() else { return };
        drop(outbox);
        // A sink may hold the last handle, and a thread cannot wait for itself.
        if thread.thread().id() != thread::current().id() && thread.join().is_err() {
            log::error!("the engine's thread panicked");
        }
    }
}
