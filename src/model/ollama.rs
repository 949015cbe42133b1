//! Ollama's store of models, which is only read. A model is a manifest that names its GGUF by a hash.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::read::{names_in, read_json};

pub const PREFIX: &str = "ollama:";
const MODEL: &str = "application/vnd.ollama.image.model";
const ADAPTER: &str = "application/vnd.ollama.image.adapter";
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
        let Manifest { layers } = read_json(&self.manifest)?;
        let of_type = |kind| layers.iter().find(|layer| layer.media_type == kind);
        ensure!(
            of_type(ADAPTER).is_none(),
            "{} has a LoRA adapter; merge that into its base model",
            self.name
        );
        match of_type(MODEL).and_then(|layer| layer.digest.strip_prefix("sha256:")) {
            Some(hash) if hash.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
                Ok(self.store.join("blobs").join(format!("sha256-{hash}")))
            }
            _ => bail!("{} has no GGUF on this machine", self.name),
        }
    }
}

fn stores() -> Vec<PathBuf> {
    let homes = std::env::home_dir().into_iter().chain([SERVICE_HOME.into()]);
    match std::env::var_os("OLLAMA_MODELS").filter(|folder| !folder.is_empty()) {
        Some(folder) => vec![folder.into()],
        None => homes.map(|home| home.join(".ollama/models")).collect(),
    }
}

/// A manifest lies at `HOST/OWNER/MODEL/TAG`. Names leave out Ollama's own host, and its own library.
fn name(path: &str) -> Option<String> {
    let parts: Vec<&str> = path.split('/').collect();
    let &[host, owner, model, tag] = &parts[..] else { return None };
    Some(match (host.contains("ollama"), owner) {
        (true, "library") => format!("{model}:{tag}"),
        (true, _) => format!("{owner}/{model}:{tag}"),
        (false, _) => format!("{host}/{owner}/{model}:{tag}"),
    })
}
