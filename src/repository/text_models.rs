//! Finds the text models that a repository lacks, because an earlier release wrote it.

use std::iter::once;
use std::path::Path;

use anyhow::Result;
use wingbeat_model::triton_folder::{CONFIG, ModelFolder, UNARY_MODEL};

use super::Interface;
use super::parameters::{is_for_fastertransformer, other_models};

/// Returns the name of each missing text model, and the unary model whose engine it is to share.
///
/// FauxPilot's repositories get none. They hold no tokenizer, so loading a text model would make
/// Triton's start depend on the hub.
pub fn missing(repository: &Path) -> Result<Vec<(String, ModelFolder)>> {
    let read = |name: &str| {
        let path = repository.join(name);
        path.join(CONFIG).is_file().then(|| ModelFolder::read(&path)).transpose()
    };
    let first = read(UNARY_MODEL)?.map(|folder| folder.parameters).unwrap_or_default();
    let mut missing = Vec::new();
    for unary in once(UNARY_MODEL).chain(other_models(&first)) {
        let name = Interface::Text.name(unary);
        if let Some(folder) = read(unary)?
            && !is_for_fastertransformer(&folder.parameters)
            && !repository.join(&name).exists()
        {
            missing.push((name, folder));
        }
    }
    Ok(missing)
}
