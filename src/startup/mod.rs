//! From options to a running engine, for the program and the Triton backend alike.

pub mod devices;
mod editor_context;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use wingbeat_core::Bounds;
use wingbeat_device::{Kind, Quantization};
use wingbeat_engine::Engine;
use wingbeat_model::{Checkpoint, Dtype};
use wingbeat_server::LocalEngine;

use crate::config::engine::EngineOptions;

/// One editor's prompt of 2,048 tokens has this many checkpoints.
const FEW_STATES: usize = 32;

pub fn start_engine(options: &EngineOptions, checkpoint: &Checkpoint) -> Result<LocalEngine> {
    let started = Instant::now();
    let name = options.source();
    let (kind, cannot_load) = (options.device(), || format!("cannot load {name}"));
    check_room_before_download(kind, options, checkpoint).with_context(cannot_load)?;
    let open = |model| {
        let fingerprint = checkpoint.identity(None)?.fingerprint.context("it has no weights")?;
        let settings = options.device_settings(kind, &model);
        let runner = devices::open_checked(kind, &model, &settings)?;
        Ok((runner, settings.device_share, model, fingerprint))
    };
    let (runner, device_share, model, fingerprint) =
        checkpoint.load(open).with_context(cannot_load)?;
    let capacity = runner.capacity();
    log::info!(
        "loaded {name} ({} M parameters) in {:.2} s on {}; the KV cache holds {} tokens",
        model.parameters() / 1_000_000,
        started.elapsed().as_secs_f32(),
        runner.describe(),
        capacity.pages * capacity.page_tokens,
    );
    if let Some(wingbeat_device::States { count, .. }) = capacity.states {
        log::info!(
            "it also holds {count} states of the recurrent layers, one for each running sequence"
        );
        if count < FEW_STATES {
            log::warn!(
                "with so few states, an edit computes much of its prompt again; raise kv-cache-size"
            );
        }
    }
    let bounds =
        Bounds { vocab_size: model.spec.vocab_size, context_length: model.spec.context_length };
    if options.idle_timeout.is_some() && kind != Kind::Cpu {
        log::warn!("ignoring --idle-timeout, since only a CPU can release its KV cache");
    }
    let settings = wingbeat_engine::Settings {
        prefix_cache: !options.no_prefix_cache,
        speculation: !options.no_speculation,
        max_requests: options.max_requests,
        idle_timeout: options.idle_timeout.filter(|_| kind == Kind::Cpu),
        device_share,
    };
    let editor_context = editor_context::default_for(kind, model.active_parameters());
    Ok(LocalEngine {
        device: runner.describe(),
        engine: Engine::start(runner, bounds, settings).into(),
        editor_context,
        fingerprint,
    })
}

/// About what the weights will take. They are not downloaded for this if the hub has counted them.
pub fn weight_bytes(options: &EngineOptions) -> Result<usize> {
    let checkpoint = Checkpoint::locate(options.source())?;
    let (parameters, stored_bits) = match checkpoint.parameters_to_download() {
        Some(parameters) => (parameters, checkpoint.quantised_bits()),
        None => {
            let model =
                checkpoint.model().with_context(|| format!("cannot load {}", options.source()))?;
            (model.parameters(), model.usual_coding().map(|coding| coding.levels.bits()))
        }
    };
    Ok(estimate(options.device(), options, parameters, stored_bits))
}

fn estimate(
    kind: Kind,
    options: &EngineOptions,
    parameters: usize,
    stored_bits: Option<usize>,
) -> usize {
    let asked = match (options.quantize, options.dtype) {
        (Some(Quantization::Int4), _) => 4,
        (Some(Quantization::Int8), _) => 8,
        (None, None) if kind == Kind::Cpu => 8,
        (None, dtype) => 8 * dtype.unwrap_or(Dtype::Bf16).bytes(),
    };
    let stored = stored_bits.filter(|_| options.dtype != Some(Dtype::F32));
    (parameters / 8).saturating_mul(stored.map_or(asked, |stored| stored.min(asked)))
}

/// Refuses only a model that is far too large. The device counts exactly, once it has the weights.
fn check_room_before_download(
    kind: Kind,
    options: &EngineOptions,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let Some(parameters) = checkpoint.parameters_to_download() else { return Ok(()) };
    let Some(free) = devices::free_memory(kind)? else { return Ok(()) };
    let bytes = estimate(kind, options, parameters, checkpoint.quantised_bits());
    // The groups' scales, the buffers and a cache need room too.
    let more_gpus = || {
        let gpus = devices::extended_to(kind, bytes.saturating_add(bytes / 4))?;
        Some(format!("--device {gpus}, or else "))
    };
    // The hub also counts weights that are never loaded, such as a second copy of the embeddings.
    ensure!(
        bytes / 4 * 3 < free,
        "its weights need about {} MiB and {} MiB of memory are available, so they were not \
         downloaded; use {}--quantize int8 or int4, or a smaller model{}",
        bytes >> 20,
        free >> 20,
        more_gpus().unwrap_or_default(),
        if kind == Kind::Cpu { "" } else { ", or --device cpu" },
    );
    Ok(())
}
