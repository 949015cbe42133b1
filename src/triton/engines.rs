//! Models with the same weights and settings share one engine, which lives as long as any of them
//! is loaded.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::RecvTimeoutError;
use wingbeat_engine::Engine;
use wingbeat_model::identity::{Fingerprint, Identity};
use wingbeat_model::{Card, Checkpoint, WeightFiles};
use wingbeat_server::LocalEngine;
use wingbeat_system::os;
use wingbeat_system::sync::lock;

use super::grammars::GrammarThreads;
use super::metrics;
use super::owned_thread::OwnedThread;
use crate::config::engine::EngineOptions;
use crate::startup::start_engine;

/// Set this to 1 if a supervisor restarts Triton. It is off by default, since Triton may serve other
/// models too.
const EXIT_VARIABLE: &str = "WINGBEAT_EXIT_ON_FAULT";
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub struct SharedEngine {
    pub engine: Arc<Engine>,
    pub card: Card,
    /// The default of `--editor-context`, for the proxy.
    pub editor_context: usize,
    /// The fingerprint of the model's tokenizer, if it has one.
    pub tokenizer: Option<u64>,
    pub fingerprint: Fingerprint,
    weights: WeightFiles,
    pub grammars: GrammarThreads,
    _metrics: OwnedThread<()>,
    _watch: Option<OwnedThread<()>>,
}

/// The lock is held through a load, since Triton initializes its models in parallel.
static ENGINES: Mutex<Vec<(EngineOptions, Weak<SharedEngine>)>> = Mutex::new(Vec::new());

/// Also gives the model's identity, whose names may differ among the models that share an engine.
pub fn engine_for(options: &EngineOptions) -> Result<(Arc<SharedEngine>, Identity)> {
    let mut engines = lock(&ENGINES);
    engines.retain(|(_, engine)| engine.strong_count() > 0);
    let checkpoint = Checkpoint::locate(options.source())?;
    let (card, tokenizer) = (checkpoint.card()?, checkpoint.tokenizer_fingerprint());
    let identity = checkpoint.identity(options.name())?;
    let device = Some(options.device());
    let key = EngineOptions { name: None, source: None, device, ..options.clone() };
    let is_same_model = |shared: &Arc<SharedEngine>| {
        Some(shared.fingerprint) == identity.fingerprint
            && shared.tokenizer == tokenizer
            && shared.card == Card { name: shared.card.name.clone(), ..card.clone() }
            && checkpoint.weight_files().is_ok_and(|weights| weights.are_identical(&shared.weights))
    };
    let equal = engines.iter().filter(|(other, _)| *other == key);
    let live = equal.filter_map(|(_, engine)| engine.upgrade());
    if let Some(shared) = live.filter(|shared| shared.engine.health().is_ok()).find(is_same_model) {
        return Ok((shared, identity));
    }
    let LocalEngine { engine, editor_context, fingerprint, .. } =
        start_engine(options, &checkpoint)?;
    // The weights may have been downloaded only just now.
    let identity = Identity { fingerprint: Some(fingerprint), ..identity };
    let weights = checkpoint.weight_files()?;
    let label = options.name().unwrap_or(&card.name).into();
    let _metrics = metrics::publish(Arc::clone(&engine), label, fingerprint)?;
    let exits = std::env::var(EXIT_VARIABLE).is_ok_and(|value| value == "1");
    let _watch = exits.then(|| exit_on_fault(Arc::clone(&engine))).transpose()?;
    let grammars = GrammarThreads::new(Arc::clone(&engine), options);
    let shared = Arc::new(SharedEngine {
        engine,
        card,
        editor_context,
        tokenizer,
        fingerprint,
        weights,
        grammars,
        _metrics,
        _watch,
    });
    engines.push((key, Arc::downgrade(&shared)));
    Ok((shared, identity))
}

/// Stops Triton after a fatal engine error, because only a new process recovers from a CUDA fault.
fn exit_on_fault(engine: Arc<Engine>) -> Result<OwnedThread<()>> {
    OwnedThread::start("wingbeat-watch", move |stop| {
        while stop.recv_timeout(WATCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            if let Err(fault) = engine.health() {
                log::error!("stopping Triton, as {EXIT_VARIABLE} asks: {fault}");
                os::terminate_process();
                return;
            }
        }
    })
}
