//! Connects the settings to clap, which only splits the command line and prints the help.

use std::marker::PhantomData;
use std::path::PathBuf;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};

use super::Config;
use super::engine::EngineOptions;
use super::file::ConfigFile;
use super::setting::{Layer, Options, from_command_line, from_variables};

/// The flags that a command takes. It reads only their variables.
pub trait Flags {
    fn all() -> Vec<Arg>;
}

impl Flags for EngineOptions {
    fn all() -> Vec<Arg> {
        Self::flags()
    }
}

/// A command line with the flags of `F`, and `--config`.
pub struct CommandLine<F> {
    given: Layer,
    file: Option<PathBuf>,
    _flags: PhantomData<F>,
}

impl<F: Flags> CommandLine<F> {
    /// For a command that takes its settings from variables alone.
    pub fn empty() -> Self {
        let file = std::env::var_os("WINGBEAT_CONFIG").filter(|path| !path.is_empty());
        Self { given: Layer::new(), file: file.map(Into::into), _flags: PhantomData }
    }

    pub fn has_flags(&self) -> bool {
        !self.given.is_empty()
    }

    pub fn has_config_file(&self) -> bool {
        self.file.is_some()
    }

    pub fn resolve(self) -> Result<Config> {
        let file = self.file.as_deref().map(ConfigFile::read).transpose()?.unwrap_or_default();
        Config::resolve(self.given, file, from_variables(&F::all()))
    }
}

impl<F: Flags> Args for CommandLine<F> {
    fn augment_args(command: Command) -> Command {
        let config = Arg::new("config")
            .long("config")
            .env("WINGBEAT_CONFIG")
            .value_name("FILE")
            .value_parser(value_parser!(PathBuf))
            .help("A TOML file with any flags of `wingbeat serve`, and a [[model]] table for each model");
        command.arg(config).args(F::all())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<F: Flags> FromArgMatches for CommandLine<F> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let (given, file) = (from_command_line(&F::all(), matches), matches.get_one("config"));
        Ok(Self { given, file: file.cloned(), _flags: PhantomData })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}

/// For the benchmarks, which run one engine and take no config file.
impl Args for EngineOptions {
    fn augment_args(command: Command) -> Command {
        command.args(Self::flags())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for EngineOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut layer = from_variables(&Self::flags());
        layer.extend(from_command_line(&Self::flags(), matches));
        Self::from_layer(&layer).map_err(|error| clap::Error::raw(ErrorKind::InvalidValue, error))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}
