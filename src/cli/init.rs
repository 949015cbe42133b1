//! `wingbeat init`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use crate::model::Checkpoint;
use crate::options::EngineOptions;
use crate::triton::config::{engine_parameters, render};
use crate::wire::{STREAMING_MODEL, UNARY_MODEL};

#[derive(Args)]
pub struct Arguments {
    /// Where to write the repository
    #[arg(value_name = "DIR")]
    repository: PathBuf,
    /// Replace configs that are already there
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    parameters: Parameters,
}

/// The engine flags that were given, checked, and kept as they were typed.
struct Parameters(Vec<(String, String)>);

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { repository, force, parameters: Parameters(mut parameters) } = arguments;
    if let Some((_, model)) = parameters.iter_mut().find(|(name, _)| name == "model") {
        Checkpoint::locate(model)?.card().with_context(|| format!("cannot use {model}"))?;
        // Triton will run in another folder.
        if let Ok(folder) = Path::new(model).canonicalize() {
            *model = folder.to_str().context("the model's path is not UTF-8")?.into();
        }
    }
    let configs = [UNARY_MODEL, STREAMING_MODEL]
        .map(|name| (repository.join(name).join("config.pbtxt"), render(name, &parameters)));
    for (path, text) in &configs {
        let differs = fs::read(path).is_ok_and(|present| present != text.as_bytes());
        ensure!(force || !differs, "{} is already there; --force replaces it", path.display());
    }
    for (path, text) in &configs {
        // Triton wants a folder for version 1, even an empty one.
        fs::create_dir_all(path.with_file_name("1"))
            .and_then(|()| fs::write(path, text))
            .with_context(|| format!("cannot write {}", path.display()))?;
        println!("wrote {}", path.display());
    }
    Ok(())
}

impl Args for Parameters {
    fn augment_args(command: Command) -> Command {
        EngineOptions::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        EngineOptions::augment_args_for_update(command)
    }
}

impl FromArgMatches for Parameters {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |flag: &clap::Arg| {
            let id = flag.get_id().as_str();
            matches.value_source(id).filter(|&source| source != ValueSource::DefaultValue)?;
            let value = matches.get_raw(id)?.next()?.to_string_lossy();
            Some((flag.get_long()?.into(), value.into()))
        };
        Ok(Self(engine_parameters().get_arguments().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parameters| *self = parameters)
    }
}
