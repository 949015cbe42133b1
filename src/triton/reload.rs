//! Makes Triton's `load` notice new weights that lie outside the model repository.
//!
//! Triton calls the backend again only if a file in the model's own folder is newer than at the
//! last load. So each load gives the version's folder a new time of modification. The next `load`
//! then reaches the backend, which keeps the engine if nothing has changed.

use std::fs::File;
use std::path::Path;
use std::time::SystemTime;

pub fn mark_for_reload(version_folder: &Path) {
    // A Triton that polls its repository would reload without end.
    if !has_explicit_control(std::env::args_os().map(|word| word.to_string_lossy().into())) {
        return;
    }
    let touched = File::open(version_folder).and_then(|it| it.set_modified(SystemTime::now()));
    if let Err(error) = touched {
        log::warn!(
            "cannot touch {} ({error}), so a later load will find new weights only if the model's \
             folder has changed too, or the load passes a config",
            version_folder.display()
        );
    }
}

/// Triton's API does not tell a backend the control mode, so this reads Triton's command line.
fn has_explicit_control(words: impl Iterator<Item = String>) -> bool {
    let line = Vec::from_iter(words).join("=").to_ascii_lowercase();
    line.contains("--model-control-mode=explicit")
}
