//! `wingbeat bench perplexity`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use wingbeat_device::conformance::scoring;
use wingbeat_model::{Checkpoint, read_text};
use wingbeat_text::TextFiles;

use crate::config::engine::EngineOptions;
use crate::startup::devices;

/// Only the second half of each window is scored, as llama.cpp does, so that figures compare.
const WINDOW: usize = 512;

#[derive(Args)]
pub struct Arguments {
    /// UTF-8 text, such as source files joined together
    file: PathBuf,
    /// A hub id, a folder or a tokenizer.json [default: the model's own]
    #[arg(long, env = "WINGBEAT_TOKENIZER", value_name = "HUB_ID|PATH")]
    tokenizer: Option<String>,
    #[command(flatten)]
    engine: EngineOptions,
}

pub fn run(Arguments { file, tokenizer, engine }: &Arguments) -> Result<()> {
    let text = read_text(file)?.replace("\r\n", "\n");
    let name = engine.source();
    let checkpoint = Checkpoint::locate(name)?;
    let failed = || format!("cannot load {name}");
    let files = TextFiles::find(&checkpoint, tokenizer.as_deref());
    let tokenizer = files.and_then(TextFiles::read).with_context(failed)?.tokenizer;
    let tokens = tokenizer.encode(&tokenizer.escape(&text), b"")?;
    let model = checkpoint.model().with_context(failed)?;
    let window = WINDOW.min(model.spec.context_length);
    ensure!(tokens.len() >= window, "{file:?} has {} tokens; it needs {window}", tokens.len());

    let mut runner =
        devices::open(engine.device(), &model, &engine.device_settings(engine.device(), &model))?;
    let mut scores = Vec::new();
    for tokens in tokens.chunks_exact(window) {
        let all = scoring::score_alone(runner.as_mut(), tokens)?;
        scores.extend(all[window / 2..].iter().map(|(logprob, _)| f64::from(*logprob)));
    }
    let perplexity = (-scores.iter().sum::<f64>() / scores.len() as f64).exp();
    println!("perplexity {perplexity:.4} over {} tokens on {}", scores.len(), runner.describe());
    Ok(())
}
