//! From options to a running engine, for the program and the Triton backend alike.

use std::time::Instant;

use anyhow::{Context, Result};

use crate::device;
use crate::engine::{self, Engine};
use crate::generation::Bounds;
use crate::model::Checkpoint;
use crate::options::EngineOptions;

pub fn start_engine(options: &EngineOptions, checkpoint: &Checkpoint) -> Result<Engine> {
    let started = Instant::now();
    let name = options.model_name();
    let model = checkpoint.model().with_context(|| format!("cannot load {name}"))?;
    let runner = device::open(options.device(), &model, &options.device_settings())
        .with_context(|| format!("cannot load {name}"))?;
    let capacity = runner.capacity();
    log::info!(
        "loaded {name} ({} M parameters) in {:.2} s on {}; the KV cache holds {} tokens",
        model.parameters() / 1_000_000,
        started.elapsed().as_secs_f32(),
        runner.describe(),
        capacity.pages * capacity.page_tokens,
    );
    let bounds =
        Bounds { vocab_size: model.spec.vocab_size, context_length: model.spec.context_length };
    let settings = engine::Settings {
        prefix_cache: !options.no_prefix_cache,
        speculation: !options.no_speculation,
        max_requests: options.max_requests,
    };
    Ok(Engine::start(runner, bounds, settings))
}
