//! `wingbeat pull`.

use anyhow::{Context, Result};
use clap::Args;
use wingbeat_model::Checkpoint;
use wingbeat_text::TextFiles;

#[derive(Args)]
#[command(after_help = "Examples:
  wingbeat pull Qwen/Qwen2.5-Coder-1.5B
  wingbeat pull Qwen/Qwen2.5-Coder-1.5B@COMMIT
  wingbeat pull OWNER/NAME-GGUF:Q4_K_M")]
pub struct Arguments {
    /// A hub id, maybe with a branch, a tag or a commit, and with the GGUF to take
    #[arg(value_name = "OWNER/NAME[@REVISION][:QUANTIZATION]")]
    model: String,
}

pub fn run(Arguments { model }: &Arguments) -> Result<()> {
    // The new commit is loaded first, so that one that is incomplete or unsupported never replaces
    // one that works.
    let fetch = |checkpoint: &Checkpoint| {
        TextFiles::find(checkpoint, None)?.read()?;
        checkpoint.model().map(drop)
    };
    let (commit, earlier) =
        Checkpoint::pull(model, fetch).with_context(|| format!("cannot pull {model}"))?;
    match earlier {
        Some(earlier) if earlier != commit => {
            println!("updated {model} from {earlier:.7} to {commit:.7}; restart any server of it");
        }
        _ => println!("{model} is here, at its latest commit, {commit:.7}"),
    }
    Ok(())
}
