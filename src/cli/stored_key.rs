//! The API key that a server makes for itself when it listens beyond loopback and is given none.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Error, Result, anyhow, ensure};
use ring::rand::{SecureRandom, SystemRandom};
use tempfile::NamedTempFile;
use wingbeat_model::read_text;
use wingbeat_server::parse_key;

/// Where the program keeps what it must remember between runs.
pub fn state_folder() -> Option<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    Some(state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("wingbeat"))
}

/// Returns the stored key and its file's path. The first call generates the key.
pub fn read_or_create() -> Result<(String, PathBuf)> {
    let advice = "set XDG_STATE_HOME to a writable folder, or pass --api-key, --users or --no-auth";
    let path = state_folder()
        .with_context(|| format!("there is no home folder for an API key; {advice}"))?;
    let path = path.join("api-key");
    let shown = path.display();
    if !path.exists() {
        create(&path).with_context(|| format!("cannot keep an API key in {shown}; {advice}"))?;
    }
    let key = parse_key(&read_text(&path)?).map_err(Error::msg).context(shown.to_string())?;
    ensure!(!key.is_empty(), "{shown} is empty; remove it to get a new API key");
    Ok((key, path))
}

fn create(path: &Path) -> Result<()> {
    let mut random = [0; 16];
    SystemRandom::new().fill(&mut random).map_err(|_| anyhow!("there are no random numbers"))?;
    let folder = path.parent().expect("the key is in a folder");
    fs::create_dir_all(folder)?;
    // Only its owner can read a temporary file, and it is renamed into place only once it is
    // complete.
    let mut file = NamedTempFile::new_in(folder)?;
    writeln!(file, "wb-{:032x}", u128::from_le_bytes(random))?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        // If another server has just made a key, both use that one.
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error)?,
        _ => Ok(()),
    }
}
