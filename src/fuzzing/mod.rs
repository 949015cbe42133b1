//! The harnesses behind `scripts/fuzz`. Any input may be refused, but none may panic or hang.
//! Test builds compile them too, so that they keep up with the code.

pub mod bodies;
pub mod checkpoints;
pub mod tensors;

use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::Result;
use wingbeat_core::{Bounds, Event, Sink, ValidRequest};
use wingbeat_engine::Engine;
use wingbeat_model::Model;

/// Keeps whatever a request asks for quick.
const CONTEXT: usize = 96;

/// A path within the copies of the oracle's checkpoints.
fn data(name: &str) -> PathBuf {
    Path::new(&std::env::var("WINGBEAT_FUZZ_DATA").expect("run with scripts/fuzz")).join(name)
}

/// A name, a space, and the rest.
fn named(input: &[u8]) -> Option<(&str, &[u8])> {
    let space = input.iter().position(|&byte| byte == b' ')?;
    Some((str::from_utf8(&input[..space]).ok()?, &input[space + 1..]))
}

fn start(model: &Model) -> Result<Engine> {
    let settings = wingbeat_device::DeviceSettings {
        threads: Some(1),
        cache_bytes: Some(1 << 20),
        max_rows: Some(16),
        ..wingbeat_device::DeviceSettings::default()
    };
    let runner = wingbeat_cpu::open(model, &settings)?;
    let context_length = model.spec.context_length.min(CONTEXT);
    let bounds = Bounds { vocab_size: model.spec.vocab_size, context_length };
    let settings = wingbeat_engine::Settings {
        prefix_cache: true,
        speculation: true,
        max_requests: 16,
        idle_timeout: None,
        device_share: Default::default(),
    };
    Ok(Engine::start(runner, bounds, settings))
}

struct ChannelSink(mpsc::Sender<Event>);

impl Sink for ChannelSink {
    fn send(&mut self, event: Event) {
        self.0.send(event).unwrap();
    }

    fn is_cancelled(&self) -> bool {
        false
    }
}

fn generate(engine: &Engine, request: ValidRequest) -> Vec<Event> {
    let (sink, receiver) = mpsc::channel();
    engine.submit(vec![(request, Box::new(ChannelSink(sink)))]).unwrap();
    let mut events = Vec::<Event>::new();
    while events.last().is_none_or(|event| event.end.is_none()) {
        events.push(receiver.recv().unwrap());
    }
    events
}
