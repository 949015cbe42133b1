//! Opens a model for `serve` and `complete`, with its engine in this process or in Triton.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use clap::Arg;
use wingbeat_model::{Checkpoint, HubRefusal};
use wingbeat_server::{Completer, Generator};
use wingbeat_text::TextFiles;
use wingbeat_triton_client::{ExpectedModel, TritonClient};

use super::advice;
use crate::config::engine::EngineOptions;
use crate::config::{ModelConfig, Options, ProxyOptions};
use crate::startup::start_engine;

pub fn model_flags() -> impl Iterator<Item = Arg> {
    let flags = ProxyOptions::flags().into_iter().chain(EngineOptions::flags());
    flags.map(|flag| flag.help_heading("Model"))
}

/// This must be called within a runtime.
pub fn open(model: &ModelConfig) -> Result<Completer> {
    let advise = |error| advice::model_unavailable(&model.engine, error);
    let checkpoint = Checkpoint::locate(model.engine.source()).map_err(advise)?;
    // A hub may list a model and still refuse its files.
    load(model, checkpoint)
        .map_err(|error| if error.is::<HubRefusal>() { advise(error) } else { error })
}

fn load(model: &ModelConfig, checkpoint: Checkpoint) -> Result<Completer> {
    let ModelConfig { proxy, engine, .. } = model;
    let source = engine.source();
    let failed = || format!("cannot load {source}");
    let files = TextFiles::find(&checkpoint, proxy.tokenizer.as_deref()).with_context(failed)?;
    let is_compared = proxy.tokenizer.is_some() && proxy.triton.is_some();
    let named = is_compared.then(|| files.tokenizer_fingerprint()).flatten();
    // The tokenizer takes about as long to load as the weights.
    let (generator, text) = thread::scope(|scope| {
        let text = scope.spawn(|| files.read().with_context(failed));
        (generator(model, &checkpoint, named), text.join())
    });
    let (generator, text) = (generator?, text.expect("loading the tokenizer does not panic")?);
    // The tokenizer may have been read after the weights were checked.
    checkpoint.check_unchanged().with_context(failed)?;
    Ok(Completer::new(engine.name(), text, generator, proxy.defaults))
}

/// `named` is the fingerprint of the tokenizer that `--tokenizer` names, if any.
fn generator(
    ModelConfig { proxy, engine, .. }: &ModelConfig,
    checkpoint: &Checkpoint,
    named: Option<u64>,
) -> Result<Arc<dyn Generator>> {
    Ok(match &proxy.triton {
        Some(address) => {
            let expected = ExpectedModel::new(engine.name(), engine.source(), checkpoint)?;
            Arc::new(TritonClient::new(address, expected, tokenizers(checkpoint, named))?)
        }
        None => Arc::new(start_engine(engine, checkpoint)?),
    })
}

/// Returns the tokenizer fingerprints that Triton's model may have. `--tokenizer` need not match
/// it, since the option is there to replace the model's own. So a checkpoint with none leaves
/// nothing to compare.
fn tokenizers(checkpoint: &Checkpoint, named: Option<u64>) -> Vec<u64> {
    let Some(own) = checkpoint.tokenizer_fingerprint() else { return Vec::new() };
    [own].into_iter().chain(named).collect()
}
