//! Where `serve` and `complete` get their completions.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::RangedU64ValueParser;

use crate::model::Checkpoint;
use crate::options::EngineOptions;
use crate::proxy::{Completer, Generator};
use crate::startup::start_engine;
use crate::text::TextFiles;
use crate::triton_client::TritonClient;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Source {
    /// Generate on this Triton server's gRPC port, and load only the tokenizer and configs here
    #[arg(long, env = "WINGBEAT_TRITON", value_name = "HOST:PORT")]
    triton: Option<String>,
    /// A hub id, a folder or a tokenizer.json [default: the model's own]
    #[arg(long, env = "WINGBEAT_TOKENIZER", value_name = "HUB_ID|PATH")]
    tokenizer: Option<String>,
    /// The most tokens around a cursor that go into a prompt; fewer make a file's first suggestion faster
    #[arg(long, env = "WINGBEAT_EDITOR_CONTEXT", value_name = "TOKENS", default_value = "8192", value_parser = RangedU64ValueParser::<usize>::from(16..=1 << 24))]
    editor_context: usize,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Source {
    /// This must be called within a runtime.
    pub fn open(&self) -> Result<Completer> {
        let name = self.engine.model_name();
        let checkpoint = Checkpoint::locate(name)?;
        let failed = || format!("cannot load {name}");
        let files = TextFiles::find(&checkpoint, self.tokenizer.as_deref()).with_context(failed)?;
        // The tokenizer takes about as long to load as the weights.
        let (generator, text) = thread::scope(|scope| {
            let text = scope.spawn(|| files.read().with_context(failed));
            (self.generator(&checkpoint), text.join())
        });
        let (generator, text) = (generator?, text.expect("loading the tokenizer does not panic")?);
        Ok(Completer::new(text, generator, self.editor_context))
    }

    fn generator(&self, checkpoint: &Checkpoint) -> Result<Arc<dyn Generator>> {
        Ok(match &self.triton {
            Some(address) => Arc::new(TritonClient::new(address)?),
            None => Arc::new(start_engine(&self.engine, checkpoint)?),
        })
    }
}
