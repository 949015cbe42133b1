//! `wingbeat init`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use wingbeat_model::triton_folder::{
    STREAMING_MODEL, UNARY_MODEL, holds_only_its_config, triton_name,
};
use wingbeat_model::{Checkpoint, pbtxt, read_text};

use crate::config::engine::EngineOptions;
use crate::config::{CommandLine, Config};
use crate::repository::config_file::{self, render};
use crate::repository::parameters::{OTHER_MODELS, other_models};
use crate::repository::{Interface, text_models};

#[derive(Args)]
pub struct Arguments {
    /// Where to write the repository
    #[arg(value_name = "DIR")]
    repository: PathBuf,
    /// Replace configs that are already there
    #[arg(long)]
    force: bool,
    /// Add this release's tensors and text models to a stored repository, and keep all its settings
    #[arg(long, conflicts_with = "force")]
    upgrade: bool,
    #[command(flatten)]
    parameters: CommandLine<EngineOptions>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { repository, force, upgrade, parameters } = arguments;
    if upgrade {
        ensure!(
            !parameters.has_flags(),
            "--upgrade keeps the configs' parameters, and takes no others"
        );
        return upgrade_configs(&repository);
    }
    let configs = configs(parameters.resolve()?)?.into_iter();
    let configs = Vec::from_iter(
        configs.map(|(name, text)| (repository.join(name).join("config.pbtxt"), text)),
    );
    for (path, text) in &configs {
        // A config that an earlier release wrote for the same flags has no user edits, so it may be
        // replaced.
        let differs = fs::read(path).is_ok_and(|present| {
            !config_file::is_equivalent(&String::from_utf8_lossy(&present), text)
        });
        ensure!(force || !differs, "{} is already there; --force replaces it", path.display());
    }
    let dropped = dropped(&repository, &configs);
    let folders = dropped.iter().map(|path| path.parent().expect("a config is in a folder"));
    for folder in folders.clone() {
        ensure!(
            holds_only_its_config(folder),
            "{} is no longer needed but holds more than its config; move or remove it first",
            folder.display()
        );
    }
    for folder in folders {
        fs::remove_dir_all(folder)
            .with_context(|| format!("cannot remove {}", folder.display()))?;
        println!("removed {}", folder.display());
    }
    for (path, text) in &configs {
        write_config(path, text, 1)?;
    }
    Ok(())
}

/// Triton wants a folder for the version, even an empty one.
fn write_config(path: &Path, text: &str, version: u64) -> Result<()> {
    fs::create_dir_all(path.with_file_name(version.to_string()))
        .and_then(|()| fs::write(path, text))
        .with_context(|| format!("cannot write {}", path.display()))?;
    println!("wrote {}", path.display());
    Ok(())
}

/// The configs of models that an earlier `init` wrote there, and that `configs` no longer has.
fn dropped(repository: &Path, configs: &[(PathBuf, String)]) -> Vec<PathBuf> {
    let mut paths = other_configs(repository);
    paths.retain(|path| configs.iter().all(|(kept, _)| kept != path));
    paths
}

/// The configs that an earlier `init` wrote there for the models after the first.
fn other_configs(repository: &Path) -> Vec<PathBuf> {
    let config = |name: &str| repository.join(name).join("config.pbtxt");
    let earlier = read_text(&config(UNARY_MODEL)).and_then(|text| pbtxt::parameters(&text));
    let earlier = earlier.unwrap_or_default();
    let names = other_models(&earlier);
    let paths = names.flat_map(|name| Interface::ALL.map(|each| config(&each.name(name))));
    paths.filter(|path| path.is_file()).collect()
}

/// The name and the config of each Triton model. Each Wingbeat model becomes three Triton models,
/// one for each [`Interface`].
pub fn configs(mut config: Config) -> Result<Vec<(String, String)>> {
    // Every model runs in this repository, even one whose settings name a `--triton` server.
    config.models.iter_mut().for_each(|model| model.proxy.triton = None);
    let models = config.final_models()?;
    // FauxPilot's proxy and the health checks ask for the first model by its fixed name.
    let others = models[1..].iter().filter_map(|model| model.engine.name()).map(triton_name);
    let names = Vec::from_iter([UNARY_MODEL.into()].into_iter().chain(others));
    let mut configs = Vec::<(String, String)>::new();
    for (mut model, name) in models.into_iter().zip(&names) {
        model.engine.source = model.engine.source.as_deref().map(checked).transpose()?;
        let mut parameters = model.triton_parameters();
        if configs.is_empty() && names.len() > 1 {
            parameters.push((OTHER_MODELS.into(), names[1..].join(",")));
        }
        for interface in Interface::ALL {
            let (name, mut parameters) = (interface.name(name), parameters.clone());
            if interface == Interface::Text {
                // A user's model may itself be named `text`, and keeps that name.
                if names.contains(&name) {
                    log::warn!("there is no text model {name}, since a model has that name");
                    continue;
                }
                parameters.extend(model.text_parameters());
            }
            ensure!(
                configs.iter().all(|(other, _)| *other != name),
                "two of Triton's models would be named {name}; rename one, as NAME=SOURCE"
            );
            let text = render(&name, interface, &parameters);
            configs.push((name, text));
        }
    }
    Ok(configs)
}

/// Checks a model, and makes its path absolute, since Triton will run in another folder.
fn checked(source: &str) -> Result<String> {
    Checkpoint::locate(source)?.card().with_context(|| format!("cannot use {source}"))?;
    // A symlink to a file is not resolved, since a split GGUF's other parts are found by its name.
    let path = Path::new(source);
    let whole = if path.is_file() { std::path::absolute(path) } else { path.canonicalize() };
    let Ok(whole) = whole else { return Ok(source.into()) };
    Ok(whole.to_str().context("the model's path is not UTF-8")?.into())
}

/// A repository may lack the streaming model, as FauxPilot's do, or the other one.
fn upgrade_configs(repository: &Path) -> Result<()> {
    let paths =
        [UNARY_MODEL, STREAMING_MODEL].map(|name| repository.join(name).join("config.pbtxt"));
    ensure!(paths.iter().any(|path| path.exists()), "there is no {}", paths[0].display());
    for path in paths.iter().chain(&other_configs(repository)).filter(|path| path.exists()) {
        let (present, shown) = (read_text(path)?, path.display());
        let text =
            config_file::upgrade(&present).with_context(|| format!("{shown} is malformed"))?;
        if text == present {
            println!("{shown} is up to date");
        } else {
            fs::write(path, text).with_context(|| format!("cannot write {shown}"))?;
            println!("upgraded {shown}");
        }
    }
    // With the unary model's parameters and version, a text model finds the same weights.
    for (name, unary) in text_models::missing(repository)? {
        let mut text = render(&name, Interface::Text, &Vec::from_iter(unary.parameters));
        if !unary.filename.is_empty() {
            let filename = unary.filename.as_bytes().escape_ascii();
            text += &format!("\ndefault_model_filename: \"{filename}\"\n");
        }
        write_config(&repository.join(name).join("config.pbtxt"), &text, unary.version)?;
    }
    Ok(())
}
