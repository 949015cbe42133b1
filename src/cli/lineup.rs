//! Works out each model's flags from the command line, the config file and the variables, which
//! outrank each other in that order.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::path::PathBuf;

use anyhow::{Context, Error, Result, anyhow, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};

use super::config_file::ConfigFile;
use crate::device::Kind;
use crate::flags::{self, Flags, command_of};
use crate::model::Checkpoint;
use crate::model_list;
use crate::options::EngineOptions;
use crate::startup::weight_bytes;
use crate::wire::UNARY_MODEL;

/// The flags of `T` that were given, checked, and kept as they were typed. It adds `--config`, and
/// lets `--model` be repeated.
pub struct Given<T> {
    typed: Layer,
    variables: Layer,
    config: Option<PathBuf>,
    _of: PhantomData<T>,
}

#[derive(Default)]
struct Layer {
    flags: Flags,
    models: Vec<Flags>,
}

#[derive(Clone)]
pub struct Lineup {
    /// The flags that hold for all models, and for the server.
    pub shared: Flags,
    /// Each model's own. There is at least one.
    own: Vec<Flags>,
    /// Each flag that was not typed, and where it was set.
    origins: Vec<(String, String)>,
}

impl<T> Given<T> {
    pub fn has_typed_flags(&self) -> bool {
        !self.typed.flags.is_empty() || !self.typed.models.is_empty()
    }

    pub fn has_config(&self) -> bool {
        self.config.is_some()
    }

    pub fn lineup(self) -> Result<Lineup> {
        let Self { typed, variables, config, .. } = self;
        let file = config.as_deref().map(ConfigFile::read).transpose()?.unwrap_or_default();
        let unshadowed = variables.flags.keys().filter(|flag| !file.flags.contains_key(*flag));
        let origins =
            unshadowed.map(|flag| (flag.clone(), flags::variable(flag))).chain(file.origins);
        let origins = origins.filter(|(flag, _)| !typed.flags.contains_key(flag)).collect();
        let mut lists = [typed.models, file.models, variables.models].into_iter();
        Ok(Lineup {
            shared: [variables.flags, file.flags, typed.flags].into_iter().flatten().collect(),
            own: lists.find(|models| !models.is_empty()).unwrap_or(vec![Flags::new()]),
            origins,
        })
    }
}

impl Lineup {
    pub fn has_several(&self) -> bool {
        self.own.len() > 1
    }

    pub fn forget(&mut self, flag: &str) {
        self.own.iter_mut().chain([&mut self.shared]).for_each(|flags| drop(flags.remove(flag)));
    }

    pub fn first(&self) -> Flags {
        self.with_shared(&self.own[0])
    }

    /// Gives each model's flags. Where there are several it looks at their checkpoints, so that each
    /// has a name and its part of the memory.
    pub fn models(&self) -> Result<Vec<Flags>> {
        let mut own = self.own.clone();
        if self.has_several() {
            name_all(&mut own)?;
            self.share_memory(&mut own)?;
        }
        Ok(own.iter().map(|own| self.with_shared(own)).collect())
    }

    /// Adds to an error where the flags that it names were set.
    pub fn explain(&self, error: Error) -> Error {
        let text = format!("{error:#}");
        let words: HashSet<&str> =
            text.split(|letter: char| !letter.is_alphanumeric() && letter != '-').collect();
        let named = self.origins.iter().filter(|(flag, _)| words.contains(&*format!("--{flag}")));
        let notes = named.map(|(flag, origin)| format!(" (--{flag} is set by {origin})"));
        anyhow!("{text}{}", String::from_iter(notes))
    }

    fn with_shared(&self, own: &Flags) -> Flags {
        self.shared.clone().into_iter().chain(own.clone()).collect()
    }

    /// A shared `--kv-cache-size` or `--memory-share` is the total of a device's models.
    fn share_memory(&self, own: &mut [Flags]) -> Result<()> {
        let total: EngineOptions = parse(&self.shared)?;
        let mut local = Vec::new();
        for own in own {
            let all = self.with_shared(own);
            if !all.contains_key("triton") {
                local.push((parse::<EngineOptions>(&all)?, own));
            }
        }
        check_overlaps(&Vec::from_iter(local.iter().map(|(options, _)| options)))?;
        while let Some(device) = local.first().map(|(options, _)| options.device()) {
            let (sharing, others) =
                local.into_iter().partition(|(options, _)| options.device() == device);
            share_device(&total, sharing)?;
            local = others;
        }
        Ok(())
    }
}

/// Reads the flags that `T` has, and leaves the others.
pub fn parse<T: Args>(all: &Flags) -> Result<T> {
    flags::parse(&flags::of::<T>(all)).map_err(Error::msg)
}

/// The name of a model in a Triton repository, less the suffix of the one that streams.
pub fn triton_name(model: &Flags, is_first: bool) -> String {
    let name = model.get("model").and_then(|entry| model_list::name_and_source(entry).0);
    name.filter(|_| !is_first).map_or(UNARY_MODEL.into(), |name| name.replace(['/', ':'], "-"))
}

fn name_all(models: &mut [Flags]) -> Result<()> {
    let mut taken = HashSet::new();
    for entry in models.iter_mut().flat_map(|flags| flags.get_mut("model")) {
        let (name, source) = model_list::name_and_source(entry);
        let name = match name {
            Some(name) => name.into(),
            None => {
                let card = Checkpoint::locate(source)?.card();
                model_list::to_name(&card.with_context(|| format!("cannot load {source}"))?.name)
            }
        };
        ensure!(!name.is_empty(), "give {source} a name, as NAME=SOURCE");
        let is_new = taken.insert(name.to_ascii_lowercase());
        ensure!(is_new, "two models are named {name}; give each its own, as NAME=SOURCE");
        *entry = format!("{name}={source}");
    }
    Ok(())
}

/// Only models with the same `--device` divide its memory. Any other would find none left.
fn check_overlaps(models: &[&EngineOptions]) -> Result<()> {
    for model in models.iter().filter(|model| model.kv_cache_size.is_none()) {
        for other in models {
            let (Kind::Cuda(own), Kind::Cuda(others)) = (model.device(), other.device()) else {
                continue;
            };
            ensure!(
                own == others || !own.overlap(&others),
                "models on {own} and on {others} would meet on one GPU; give them the same device, separate ones, or a kv-cache-size each"
            );
        }
    }
    Ok(())
}

/// Shares in proportion to the weights hold every model, if the device can hold them all.
fn share_device(total: &EngineOptions, mut models: Vec<(EngineOptions, &mut Flags)>) -> Result<()> {
    const CACHE: &str = "kv-cache-size";
    const SHARE: &str = "memory-share";
    let sharing_cache = models.iter().filter(|(_, own)| !own.contains_key(CACHE)).count();
    if let Some(bytes) = total.kv_cache_size {
        for (_, own) in &mut models {
            own.entry(CACHE.into()).or_insert_with(|| (bytes / sharing_cache).to_string());
        }
    }
    let (mut left, mut sized) = (total.memory_share.unwrap_or(100) as isize, Vec::new());
    for (options, own) in models {
        match own.contains_key(SHARE) {
            true => left -= options.memory_share.unwrap_or(0) as isize,
            false => sized.push((weight_bytes(&options)?.max(1), own)),
        }
    }
    sized.sort_by_key(|(bytes, _)| *bytes);
    let mut all_bytes: usize = sized.iter().map(|(bytes, _)| bytes).sum();
    ensure!(
        left >= sized.len() as isize,
        "the models' own --memory-share add up to more than there is"
    );
    for (bytes, own) in sized {
        let percent = (left.max(1) as usize * bytes).div_ceil(all_bytes);
        own.insert(SHARE.into(), percent.to_string());
        (left, all_bytes) = (left - percent as isize, all_bytes - bytes);
    }
    Ok(())
}

impl<T: Args> Args for Given<T> {
    fn augment_args(command: Command) -> Command {
        let config = Arg::new("config")
            .long("config")
            .env("WINGBEAT_CONFIG")
            .value_name("FILE")
            .value_parser(value_parser!(PathBuf))
            .help("A TOML file with any flags of `wingbeat serve`, and a [[model]] table for each model");
        T::augment_args(command.arg(config))
            .mut_arg("model", |model| model.action(ArgAction::Append))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Args> FromArgMatches for Given<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let [mut typed, mut variables] = Default::default();
        for flag in command_of::<T>().get_arguments() {
            let (id, Some(name)) = (flag.get_id().as_str(), flag.get_long()) else { continue };
            let layer: &mut Layer = match matches.value_source(id) {
                Some(ValueSource::CommandLine) => &mut typed,
                Some(ValueSource::EnvVariable) => &mut variables,
                _ => continue,
            };
            let values = Vec::from_iter(
                matches.get_raw(id).into_iter().flatten().map(|value| value.to_string_lossy()),
            );
            if name == "model" {
                let entries = values.iter().flat_map(|list| model_list::split(list));
                layer.models =
                    entries.map(|entry| Flags::from([(name.into(), entry.into())])).collect();
            } else {
                layer.flags.insert(name.into(), values.join(","));
            }
        }
        Ok(Self { typed, variables, config: matches.get_one("config").cloned(), _of: PhantomData })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}
