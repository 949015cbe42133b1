//! Reads a whole text or JSON file, with errors that name it.

use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

/// A byte order mark at the start is dropped.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("{} is malformed", path.display()))
}
