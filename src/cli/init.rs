//! `wingbeat init`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use crate::model::{Checkpoint, read_text};
use crate::options::EngineOptions;
use crate::triton::config::{self, engine_parameters, render};
use crate::wire::{STREAMING_MODEL, UNARY_MODEL};

#[derive(Args)]
pub struct Arguments {
    /// Where to write the repository
    #[arg(value_name = "DIR")]
    repository: PathBuf,
    /// Replace configs that are already there
    #[arg(long)]
    force: bool,
    /// Add what this release needs to the configs that are there, and keep all that they say
    #[arg(long, conflicts_with = "force")]
    upgrade: bool,
    #[command(flatten)]
    parameters: Parameters,
}

struct Parameters {
    /// The engine flags that were given, checked, and kept as they were typed.
    values: Vec<(String, String)>,
    /// Whether any came from the command line, and not from its variable.
    any_flag: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { repository, force, upgrade, parameters } = arguments;
    if upgrade {
        ensure!(
            !parameters.any_flag,
            "--upgrade keeps the configs' parameters, and takes no others"
        );
        return upgrade_configs(&repository);
    }
    let mut parameters = parameters.values;
    if let Some((_, model)) = parameters.iter_mut().find(|(name, _)| name == "model") {
        Checkpoint::locate(model)?.card().with_context(|| format!("cannot use {model}"))?;
        // Triton will run in another folder.
        // A file is not followed to where its link leads, since its name finds a GGUF's other parts.
        let path = Path::new(model);
        let whole = if path.is_file() { std::path::absolute(path) } else { path.canonicalize() };
        if let Ok(whole) = whole {
            *model = whole.to_str().context("the model's path is not UTF-8")?.into();
        }
    }
    let configs = [UNARY_MODEL, STREAMING_MODEL]
        .map(|name| (repository.join(name).join("config.pbtxt"), render(name, &parameters)));
    for (path, text) in &configs {
        // What an earlier release wrote for the same flags holds nothing that would be lost.
        let differs = fs::read(path).is_ok_and(|present| {
            !config::upgrade(&String::from_utf8_lossy(&present)).is_ok_and(|new| new == *text)
        });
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

/// A repository may lack the streaming model, as FauxPilot's do, or the other one.
fn upgrade_configs(repository: &Path) -> Result<()> {
    let paths =
        [UNARY_MODEL, STREAMING_MODEL].map(|name| repository.join(name).join("config.pbtxt"));
    ensure!(paths.iter().any(|path| path.exists()), "there is no {}", paths[0].display());
    for path in paths.iter().filter(|path| path.exists()) {
        let (present, shown) = (read_text(path)?, path.display());
        let text = config::upgrade(&present).with_context(|| format!("{shown} is malformed"))?;
        if text == present {
            println!("{shown} is up to date");
        } else {
            fs::write(path, text).with_context(|| format!("cannot write {shown}"))?;
            println!("upgraded {shown}");
        }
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
        let is_flag = |flag: &clap::Arg| {
            matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        let flags = engine_parameters();
        Ok(Self {
            values: flags.get_arguments().filter_map(given).collect(),
            any_flag: flags.get_arguments().any(is_flag),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parameters| *self = parameters)
    }
}
