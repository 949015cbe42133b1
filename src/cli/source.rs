//! Where `serve` and `complete` get their completions.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use clap::Args;

use crate::editor_context;
use crate::model::Checkpoint;
use crate::options::EngineOptions;
use crate::proxy::{Completer, Defaults, Generator};
use crate::startup::start_engine;
use crate::text::{BegunLines, TextFiles};
use crate::triton_client::TritonClient;
use crate::wire::STREAMING_SUFFIX;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Source {
    /// Generate on this Triton server's gRPC port, and load only the tokenizer and configs here
    #[arg(long, env = "WINGBEAT_TRITON", value_name = "HOST:PORT")]
    pub triton: Option<String>,
    /// A hub id, a folder or a tokenizer.json [default: the model's own]
    #[arg(long, env = "WINGBEAT_TOKENIZER", value_name = "HUB_ID|PATH")]
    tokenizer: Option<String>,
    /// The most tokens around a cursor that go into a prompt; fewer make a file's first suggestion faster [default: 1024 to 8192, by device and model]
    #[arg(long, env = "WINGBEAT_EDITOR_CONTEXT", value_name = "TOKENS", value_parser = editor_context::parser())]
    editor_context: Option<usize>,
    /// Where the last lines before a cursor go in a fill-in-the-middle prompt
    #[arg(
        long,
        env = "WINGBEAT_BEGUN_LINES",
        value_name = "PLACE",
        default_value = "middle",
        ignore_case = true
    )]
    begun_lines: BegunLines,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Source {
    /// This must be called within a runtime. `temperature` is for the requests that name none.
    /// Through Triton, it is the model that the repository has under `triton_name`.
    pub fn open(&self, temperature: Option<f32>, triton_name: &str) -> Result<Completer> {
        let name = self.engine.source();
        let checkpoint = Checkpoint::locate(name)?;
        let failed = || format!("cannot load {name}");
        let files = TextFiles::find(&checkpoint, self.tokenizer.as_deref()).with_context(failed)?;
        let is_compared = self.tokenizer.is_some() && self.triton.is_some();
        let named = is_compared.then(|| files.tokenizer_fingerprint()).flatten();
        // The tokenizer takes about as long to load as the weights.
        let (generator, text) = thread::scope(|scope| {
            let text = scope.spawn(|| files.read().with_context(failed));
            (self.generator(&checkpoint, named, triton_name), text.join())
        });
        let (generator, text) = (generator?, text.expect("loading the tokenizer does not panic")?);
        // The tokenizer may have been read after the weights were checked.
        checkpoint.check_unchanged().with_context(failed)?;
        let Self { editor_context, begun_lines, .. } = *self;
        Ok(Completer::new(
            self.engine.name(),
            text,
            generator,
            Defaults { editor_context, begun_lines, temperature },
        ))
    }

    /// `named` is the fingerprint of a tokenizer that takes the place of the checkpoint's.
    fn generator(
        &self,
        checkpoint: &Checkpoint,
        named: Option<u64>,
        triton_name: &str,
    ) -> Result<Arc<dyn Generator>> {
        Ok(match &self.triton {
            Some(address) => {
                let model = format!("{triton_name}{STREAMING_SUFFIX}");
                Arc::new(TritonClient::new(address, &model, tokenizers(checkpoint, named))?)
            }
            None => Arc::new(start_engine(&self.engine, checkpoint)?),
        })
    }
}

/// Gives the fingerprints that Triton's model may have. `--tokenizer` need not match it, since the
/// option is there to replace the model's own. So a checkpoint with none leaves nothing to compare.
fn tokenizers(checkpoint: &Checkpoint, named: Option<u64>) -> Vec<u64> {
    let Some(own) = checkpoint.tokenizer_fingerprint() else { return Vec::new() };
    [own].into_iter().chain(named).collect()
}
