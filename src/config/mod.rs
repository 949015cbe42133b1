//! Resolves the command line, the config file and the variables, which take precedence in that
//! order, into one typed [`Config`]. The backend resolves Triton's parameters by the same settings.

mod command_line;
pub mod engine;
mod file;
mod memory;
mod model;
mod server;
pub mod setting;

use std::collections::HashSet;

use anyhow::{Context, Error, Result, anyhow, ensure};
pub use command_line::{CommandLine, Flags};
use file::ConfigFile;
pub use model::{ModelConfig, ProxyOptions};
pub use server::ServerOptions;
pub use setting::Options;
use setting::{Assignment, Layer, Origin, variable_name};
use wingbeat_model::{Checkpoint, model_list};

use self::engine::EngineOptions;

#[derive(Clone)]
pub struct Config {
    pub server: ServerOptions,
    /// There is at least one. Several must go through [`Config::final_models`] before they start.
    pub models: Vec<ModelConfig>,
    /// The engine's settings that were given for the whole server.
    shared: EngineOptions,
    /// Where each setting was given, for error messages.
    origins: Vec<(String, Origin)>,
}

impl Config {
    fn resolve(mut flags: Layer, file: ConfigFile, mut variables: Layer) -> Result<Self> {
        let lists = [take_models(&mut flags), file.models, take_models(&mut variables)];
        let own = lists.into_iter().find(|list| !list.is_empty()).unwrap_or(vec![Layer::new()]);
        let shared: Layer = [variables, file.shared, flags].into_iter().flatten().collect();
        let assignments =
            own.iter().chain([&shared]).flatten().filter(|(name, _)| *name != "model");
        Ok(Self {
            server: ServerOptions::from_layer(&shared)?,
            models: own
                .iter()
                .map(|own| ModelConfig::resolve(&shared, own))
                .collect::<Result<_>>()?,
            shared: EngineOptions::from_layer(&shared)?,
            origins: assignments.map(|(name, each)| (name.clone(), each.origin.clone())).collect(),
        })
    }

    /// With several models, this reads their checkpoints, to give each a name and its share of the
    /// memory.
    pub fn final_models(&self) -> Result<Vec<ModelConfig>> {
        let mut models = self.models.clone();
        if models.len() > 1 {
            name_all(&mut models)?;
            memory::divide(&self.shared, &mut models)?;
        }
        Ok(models)
    }

    /// If an error names a flag that was set by a variable or in the config file, adds where it was
    /// set.
    pub fn explain(&self, error: Error) -> Error {
        let text = format!("{error:#}");
        let words: HashSet<&str> =
            text.split(|letter: char| !letter.is_alphanumeric() && letter != '-').collect();
        let named = self.origins.iter().filter(|(flag, _)| words.contains(&*format!("--{flag}")));
        let notes = named.filter_map(|(flag, origin)| {
            let place = match origin {
                Origin::Variable => variable_name(flag),
                Origin::File(place) => place.clone(),
                Origin::Flag | Origin::Parameter => return None,
            };
            Some(format!(" (--{flag} is set by {place})"))
        });
        anyhow!("{text}{}", String::from_iter(notes))
    }
}

/// Removes the list of models from `layer`, and returns a layer for each model.
fn take_models(layer: &mut Layer) -> Vec<Layer> {
    let Some(Assignment { text, origin }) = layer.remove("model") else { return Vec::new() };
    let entries = model_list::split(&text).into_iter();
    entries.map(|entry| model_layer(entry.into(), origin.clone())).collect()
}

fn model_layer(text: String, origin: Origin) -> Layer {
    Layer::from([("model".into(), Assignment { text, origin })])
}

fn name_all(models: &mut [ModelConfig]) -> Result<()> {
    let mut taken = HashSet::new();
    for ModelConfig { engine, .. } in models {
        let source = engine.source();
        let name = match engine.name() {
            Some(name) => name.into(),
            None => {
                let card = Checkpoint::locate(source)?.card();
                model_list::to_name(&card.with_context(|| format!("cannot load {source}"))?.name)
            }
        };
        ensure!(!name.is_empty(), "give {source} a name, as NAME=SOURCE");
        let is_new = taken.insert(name.to_ascii_lowercase());
        ensure!(is_new, "two models are named {name}; give each its own, as NAME=SOURCE");
        engine.name = Some(name);
    }
    Ok(())
}
