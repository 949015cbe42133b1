//! The input names one file of a checkpoint, and gives its text or the start of its bytes.

use std::fs;
use std::path::{Component, Path};

use anyhow::Result;
use wingbeat_core::Request;
use wingbeat_model::Checkpoint;
use wingbeat_text::TextFiles;

use super::{data, generate, named, start};

pub fn run(input: &[u8]) {
    let Some((name, contents)) = named(input) else { return };
    let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    let Some((folder, _)) = name.split_once('/').filter(|_| inside) else { return };
    let Ok(original) = fs::read(data(name)) else { return };
    let is_text = name.ends_with(".json") || name.ends_with(".pbtxt");
    let rest = original.get(contents.len()..).filter(|_| !is_text).unwrap_or_default();
    fs::write(data(name), [contents, rest].concat()).unwrap();
    let _refusal = load(&data(folder));
    fs::write(data(name), original).unwrap();
}

/// A checkpoint that loads must also run.
fn load(folder: &Path) -> Result<()> {
    let checkpoint = Checkpoint::locate(folder.to_str().unwrap())?;
    checkpoint.card()?;
    let _refusal = TextFiles::find(&checkpoint, None).and_then(TextFiles::read);
    let engine = start(&checkpoint.model()?)?;
    let request = Request { prompt: [0].into(), max_tokens: 1, ..Request::default() };
    generate(&engine, request.validate(engine.bounds())?);
    Ok(())
}
