//! `wingbeat bench perplexity`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;

use crate::device::{self, check};
use crate::model::Checkpoint;
use crate::options::EngineOptions;

/// Only the second half of each window is scored, as llama.cpp does, so that figures compare.
const WINDOW: usize = 512;

#[derive(Args)]
pub struct Arguments {
    /// UTF-8 text, such as source files joined together
    file: PathBuf,
    #[command(flatten)]
    engine: EngineOptions,
}

pub fn run(Arguments { file, engine }: &Arguments) -> Result<()> {
    let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {file:?}"))?;
    let checkpoint = Checkpoint::locate(engine.model_name())?;
    let tokenizer =
        checkpoint.file("tokenizer.json")?.context("the model has no tokenizer.json")?;
    let encoded = tokenizers::Tokenizer::from_file(tokenizer)
        .and_then(|tokenizer| tokenizer.encode(text, false))
        .map_err(|error| anyhow!(error))?;
    let model = checkpoint.model()?;
    let window = WINDOW.min(model.spec.context_length);
    ensure!(encoded.len() >= window, "{file:?} has {} tokens; it needs {window}", encoded.len());

    let mut runner = device::open(engine.device(), &model, &engine.device_settings())?;
    let mut scores = Vec::new();
    for tokens in encoded.get_ids().chunks_exact(window) {
        let all = check::score_alone(runner.as_mut(), tokens)?;
        scores.extend(all[window / 2..].iter().map(|(logprob, _)| f64::from(*logprob)));
    }
    let perplexity = (-scores.iter().sum::<f64>() / scores.len() as f64).exp();
    println!("perplexity {perplexity:.4} over {} tokens on {}", scores.len(), runner.describe());
    Ok(())
}
