//! `wingbeat models`.

use anyhow::Result;
use indicatif::HumanBytes;
use wingbeat_model::{CachedModel, HubSettings, OllamaModel, cached_models};

use super::table::table;

pub fn run() -> Result<()> {
    let settings = HubSettings::from_environment()?;
    let size = |bytes| HumanBytes(bytes).to_string();
    let mut rows = vec![["MODEL", "SIZE", "REVISIONS", "PLACE"].map(String::from)];
    for CachedModel { id, bytes, revisions, folder } in cached_models(&settings) {
        rows.push([id, size(bytes), revisions.join(","), folder.display().to_string()]);
    }
    for model in OllamaModel::all() {
        // Those that cannot be served are left out.
        let Ok((bytes, path)) = model.gguf().and_then(|path| Ok((path.metadata()?.len(), path)))
        else {
            continue;
        };
        rows.push([
            format!("ollama:{}", model.name),
            size(bytes),
            "-".into(),
            path.display().to_string(),
        ]);
    }
    if rows.len() == 1 {
        println!("{} holds no model; `wingbeat pull` fetches one", settings.cache.display());
        return Ok(());
    }
    print!("{}", table(&rows, &[1]));
    Ok(())
}
