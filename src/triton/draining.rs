//! Lets a replica fail its readiness check while it still serves, so that its balancer stops sending
//! it calls before it gets SIGTERM.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs, io};

use anyhow::{Context, Result};
use wingbeat_core::Error;

/// The replica is draining while this file exists.
static FILE: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    env::var_os("WINGBEAT_DRAIN_FILE").filter(|path| !path.is_empty()).map(PathBuf::from)
});

/// A restarted container may find the file that drained its previous run.
pub fn reset() -> Result<()> {
    let Some(path) = &*FILE else { return Ok(()) };
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        // If the variable names a file with content by mistake, that content must not be lost.
        Ok(file) if file.len() > 0 => Err(io::Error::other("it is not empty")),
        _ => fs::remove_file(path),
    }
    .with_context(|| format!("cannot remove WINGBEAT_DRAIN_FILE, {}", path.display()))
}

pub fn check() -> Result<(), Error> {
    match FILE.as_ref().filter(|path| path.exists()) {
        Some(path) => Err(Error::Unavailable(format!("draining, since {} exists", path.display()))),
        None => Ok(()),
    }
}
