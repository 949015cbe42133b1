//! Ollama's store of models, which is only read. A model is a manifest that names its layers by
//! their hashes: a GGUF, and maybe parameters, a system message and a template.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::config::Config;
use super::read::{names_in, read_json, read_text};
use crate::{Card, SamplingDefaults};

pub const PREFIX: &str = "ollama:";
/// What each layer's media type begins with.
const LAYER_TYPE: &str = "application/vnd.ollama.image.";
/// Ollama's service on Linux runs as its own user, with this home.
const SERVICE_HOME: &str = "/usr/share/ollama";

pub struct OllamaModel {
    /// As `ollama list` shows it.
    pub name: String,
    manifest: PathBuf,
    store: PathBuf,
}

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

impl OllamaModel {
    pub fn all() -> Vec<Self> {
        let in_store = |store: PathBuf| {
            names_in(&store.join("manifests")).into_iter().filter_map(move |path| {
                Some(Self {
                    name: name(&path)?,
                    manifest: store.join("manifests").join(path),
                    store: store.clone(),
                })
            })
        };
        stores().into_iter().flat_map(in_store).collect()
    }

    /// `name` may leave out its tag, if that is `latest`.
    pub fn find(name: &str) -> Result<Self> {
        let is_it = |model: &Self| {
            [name.into(), format!("{name}:latest")]
                .iter()
                .any(|it: &String| it.eq_ignore_ascii_case(&model.name))
        };
        Self::all().into_iter().find(is_it).with_context(|| {
            let places = Vec::from_iter(stores().iter().map(|store| store.display().to_string())).join(" or ");
            format!(
                "Ollama has no {name} that can be read in {places}; `wingbeat models` lists what it has, \
                 and OLLAMA_MODELS names another store"
            )
        })
    }

    pub fn gguf(&self) -> Result<PathBuf> {
        ensure!(
            self.layer("adapter")?.is_none(),
            "{} has a LoRA adapter; merge that into its base model",
            self.name
        );
        self.layer("model")?.with_context(|| format!("{} has no GGUF on this machine", self.name))
    }

    /// Adds the model's other layers to the `card` of its GGUF. Its parameters take precedence over
    /// the GGUF's settings, and those over Ollama's own defaults.
    pub(crate) fn add_settings(&self, card: Card) -> Result<Card> {
        let text = |kind| self.layer(kind)?.as_deref().map(read_text).transpose();
        let fields = self.layer("params")?.as_deref().map(read_json).transpose()?;
        let origin = format!("the parameters of {}", self.name);
        let parameters = Config::new(&origin, fields.unwrap_or_default());
        let own = SamplingDefaults::read(&parameters, "", ["temperature", "repeat_penalty"])?;
        let (temperature, top_k, top_p) = (Some(0.8), Some(40), Some(0.9));
        let usual = SamplingDefaults { temperature, top_k, top_p, ..SamplingDefaults::default() };
        let is_for_chats =
            |template: String| [".Messages", ".System"].iter().any(|it| template.contains(it));
        Ok(Card {
            sampling: own.or(card.sampling).or(usual),
            stops: parameters.get("stop")?.unwrap_or_default(),
            system: text("system")?.filter(|text| !text.is_empty()),
            has_ollama_template: text("template")?.is_some_and(is_for_chats),
            ..card
        })
    }

    /// The file of the layer of this `kind`, if the model has one.
    fn layer(&self, kind: &str) -> Result<Option<PathBuf>> {
        let Manifest { layers } = read_json(&self.manifest)?;
        let is_it = |layer: &&Layer| layer.media_type.strip_prefix(LAYER_TYPE) == Some(kind);
        let Some(Layer { digest, .. }) = layers.iter().find(is_it) else { return Ok(None) };
        let hash = digest
            .strip_prefix("sha256:")
            .filter(|hash| hash.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let hash =
            hash.with_context(|| format!("the {kind} layer of {} has no SHA-256", self.name))?;
        Ok(Some(self.store.join("blobs").join(format!("sha256-{hash}"))))
    }
}

fn stores() -> Vec<PathBuf> {
    let homes = std::env::home_dir().into_iter().chain([SERVICE_HOME.into()]);
    match std::env::var_os("OLLAMA_MODELS").filter(|folder| !folder.is_empty()) {
        Some(folder) => vec![folder.into()],
        None => homes.map(|home| home.join(".ollama/models")).collect(),
    }
}

/// A manifest's path is `HOST/OWNER/MODEL/TAG`. Names omit Ollama's own host, and the owner
/// `library`.
fn name(path: &str) -> Option<String> {
    let parts: Vec<&str> = path.split('/').collect();
    let &[host, owner, model, tag] = &parts[..] else { return None };
    Some(match (host.contains("ollama"), owner) {
        (true, "library") => format!("{model}:{tag}"),
        (true, _) => format!("{owner}/{model}:{tag}"),
        (false, _) => format!("{host}/{owner}/{model}:{tag}"),
    })
}
