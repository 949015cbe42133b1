//! The checkpoints that `scripts/oracle` writes with the real `transformers`, and copies that tests
//! can corrupt.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;
use wingbeat_model::{Checkpoint, Model, read_json};

/// The folder of one part of the oracle's output, which is written first if need be.
pub fn oracle(part: &str) -> PathBuf {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/oracle");
    let output = Command::new(script).arg(part).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

/// A tiny checkpoint of each family, and of each variant of one.
pub fn family_folders() -> Vec<PathBuf> {
    folders_in("families")
}

pub fn folders_in(part: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(oracle(part)).unwrap().map(|entry| entry.unwrap().path());
    let mut folders: Vec<_> = entries.filter(|path| path.is_dir()).collect();
    folders.sort();
    assert!(!folders.is_empty());
    folders
}

pub fn locate(folder: &Path) -> Result<Checkpoint> {
    Checkpoint::locate(folder.to_str().unwrap())
}

pub fn load(folder: &Path) -> Result<Model> {
    locate(folder)?.model()
}

/// A copy of a checkpoint, for a test to change.
pub struct Copied(TempDir);

impl Copied {
    pub fn of(folder: &Path) -> Self {
        let copy = TempDir::new().unwrap();
        let status = Command::new("cp").arg("-rT").args([folder, copy.path()]).status().unwrap();
        assert!(status.success());
        Self(copy)
    }

    pub fn of_family(name: &str) -> Self {
        Self::of(&oracle("families").join(name))
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder().join(file)
    }

    /// Sets some of a JSON file's fields.
    pub fn set(self, file: &str, fields: Value) -> Self {
        let mut all: serde_json::Map<_, _> = read_json(&self.path(file)).unwrap_or_default();
        all.extend(fields.as_object().unwrap().clone());
        self.write(file, Value::from(all).to_string())
    }

    pub fn write(self, file: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(file), contents).unwrap();
        self
    }

    pub fn edit(self, file: &str, edit: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Self {
        let contents = edit(fs::read(self.path(file)).unwrap());
        self.write(file, contents)
    }

    pub fn remove(self, file: &str) -> Self {
        fs::remove_file(self.path(file)).unwrap();
        self
    }
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, phrases: &[&str]) {
    let Err(error) = result else { panic!("no error, where one with {phrases:?} was due") };
    let message = format!("{error:#}");
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{phrases:?} in {message}");
}
