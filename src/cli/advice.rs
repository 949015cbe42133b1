//! Says what to do when a model cannot be found or downloaded, as often happens on a first run.

use anyhow::{Error, anyhow};
use wingbeat_model::{HubRefusal, HubSettings, OllamaModel, cached_models};

use crate::config::engine::EngineOptions;

const MAX_LISTED_MODELS: usize = 8;

pub fn model_unavailable(options: &EngineOptions, error: Error) -> Error {
    let mut lines = vec![format!("{error:#}")];
    if options.source.is_none() {
        // The usual advice is to check the name, but the user gave none.
        if let Some(HubRefusal { status }) = error.downcast_ref() {
            lines =
                vec![format!("cannot download {}: the hub answered {status}", options.source())];
        }
        lines.push(
            "That is the default model. Choose another with --model or WINGBEAT_MODEL.".into(),
        );
        lines.push(
            "If your network blocks the hub, set HF_ENDPOINT to a mirror, or HTTPS_PROXY.".into(),
        );
    }
    let mut on_disk = models_on_disk();
    on_disk.retain(|name| name != options.source());
    if !on_disk.is_empty() {
        lines.push("These models are already on this machine (see `wingbeat models`):".into());
        lines.extend(on_disk.iter().take(MAX_LISTED_MODELS).map(|name| format!("  {name}")));
    }
    anyhow!("{}", lines.join("\n"))
}

/// Their names, as `--model` takes them.
fn models_on_disk() -> Vec<String> {
    let cached = HubSettings::from_environment().map(|settings| cached_models(&settings));
    let from_hub = cached.into_iter().flatten().filter(|model| model.has_weights());
    let from_ollama = OllamaModel::all().into_iter().filter(|model| model.gguf().is_ok());
    from_hub
        .map(|model| model.id)
        .chain(from_ollama.map(|model| format!("ollama:{}", model.name)))
        .collect()
}
