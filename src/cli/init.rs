//! `wingbeat init`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::lineup::{Given, Lineup, triton_name};
use crate::model::{Checkpoint, pbtxt, read_text};
use crate::model_list;
use crate::options::EngineOptions;
use crate::triton::config::{self, OTHER_MODELS, engine_parameters, render};
use crate::wire::{STREAMING_MODEL, STREAMING_SUFFIX, UNARY_MODEL};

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
    parameters: Given<EngineOptions>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { repository, force, upgrade, parameters } = arguments;
    if upgrade {
        ensure!(
            !parameters.has_typed_flags(),
            "--upgrade keeps the configs' parameters, and takes no others"
        );
        return upgrade_configs(&repository);
    }
    let configs = configs(&parameters.lineup()?)?.into_iter();
    let configs = Vec::from_iter(
        configs.map(|(name, text)| (repository.join(name).join("config.pbtxt"), text)),
    );
    for (path, text) in &configs {
        // What an earlier release wrote for the same flags holds nothing that would be lost.
        let differs = fs::read(path).is_ok_and(|present| {
            !config::upgrade(&String::from_utf8_lossy(&present)).is_ok_and(|new| new == *text)
        });
        ensure!(force || !differs, "{} is already there; --force replaces it", path.display());
    }
    for path in dropped(&repository, &configs) {
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        // Triton fails on a model's folder with no config. One that holds more is the user's to clear.
        let folder = path.parent().expect("a config is in a folder");
        fs::remove_dir(folder.join("1"))
            .and_then(|()| fs::remove_dir(folder))
            .with_context(|| format!("cannot remove {}", folder.display()))?;
        println!("removed {}", folder.display());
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

/// The configs of models that an earlier `init` wrote there, and that `configs` no longer has.
fn dropped(repository: &Path, configs: &[(PathBuf, String)]) -> Vec<PathBuf> {
    let config = |name: &str| repository.join(name).join("config.pbtxt");
    let earlier = read_text(&config(UNARY_MODEL)).and_then(|text| pbtxt::parameters(&text));
    let others = earlier.ok().and_then(|mut flags| flags.remove(OTHER_MODELS)).unwrap_or_default();
    let names = others.split(',').map(str::trim);
    let names = names.filter(|name| !name.is_empty() && !name.contains('/') && *name != "..");
    let paths = names.flat_map(|name| [config(name), config(&format!("{name}{STREAMING_SUFFIX}"))]);
    paths.filter(|path| path.is_file() && configs.iter().all(|(kept, _)| kept != path)).collect()
}

/// The name and the config of each Triton model. Each of ours has two, of which one streams.
pub fn configs(lineup: &Lineup) -> Result<Vec<(String, String)>> {
    let mut lineup = lineup.clone();
    // Triton runs them all, wherever a proxy with the same flags would look for them.
    lineup.forget("triton");
    let models = lineup.models()?;
    let names = Vec::from_iter(
        models.iter().enumerate().map(|(index, flags)| triton_name(flags, index == 0)),
    );
    let mut configs = Vec::<(String, String)>::new();
    for (mut flags, name) in models.into_iter().zip(&names) {
        if let Some(entry) = flags.get_mut("model") {
            *entry = checked(entry)?;
        }
        let known = engine_parameters();
        let given = known.get_arguments().filter_map(|flag| flags.remove_entry(flag.get_long()?));
        let mut parameters = Vec::from_iter(given);
        if configs.is_empty() && names.len() > 1 {
            parameters.push((OTHER_MODELS.into(), names[1..].join(",")));
        }
        for name in [name.clone(), format!("{name}{STREAMING_SUFFIX}")] {
            ensure!(
                configs.iter().all(|(other, _)| *other != name),
                "two of Triton's models would be named {name}; rename one, as NAME=SOURCE"
            );
            let text = render(&name, &parameters);
            configs.push((name, text));
        }
    }
    Ok(configs)
}

/// Checks the model of a `[NAME=]SOURCE`, and makes a path whole, since Triton will run in another folder.
fn checked(entry: &str) -> Result<String> {
    let (_, source) = model_list::name_and_source(entry);
    Checkpoint::locate(source)?.card().with_context(|| format!("cannot use {source}"))?;
    // A file is not followed to where its link leads, since its name finds a GGUF's other parts.
    let path = Path::new(source);
    let whole = if path.is_file() { std::path::absolute(path) } else { path.canonicalize() };
    let Ok(whole) = whole else { return Ok(entry.into()) };
    let name = &entry[..entry.len() - source.len()];
    Ok(format!("{name}{}", whole.to_str().context("the model's path is not UTF-8")?))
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
