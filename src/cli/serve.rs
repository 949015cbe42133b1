//! `wingbeat serve`.

use anyhow::Result;
use clap::Args;

use crate::options::EngineOptions;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    engine: EngineOptions,
}

pub fn run(_arguments: Arguments) -> Result<()> {
    todo!()
}
