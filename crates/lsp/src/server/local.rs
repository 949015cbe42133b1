//! Starts the server that all of a user's editors share, and reads its progress from its log.
//!
//! The log file is also a lock. The server inherits the locked file as its standard error, so the
//! lock lasts exactly as long as the server. Whoever cannot take it knows that a server is running
//! or starting, and does not start a second one.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};

use super::State;

pub struct LocalServer {
    pub port: u16,
    /// The command that starts it on that port.
    pub command: Command,
    pub log: PathBuf,
    /// It exits once it has had no request for this long, so an open editor must send some.
    pub idle_exit: Duration,
}

/// A server that this process has started. The thread ends with it, and gives the reason.
pub type Started = JoinHandle<String>;

impl LocalServer {
    /// Starts the server, unless one that another editor started is alive.
    pub(super) fn start(&mut self) -> Result<Option<Started>> {
        let cannot_write = || format!("cannot write the server's log, {}", self.log.display());
        let folder = self.log.parent().with_context(cannot_write)?;
        fs::create_dir_all(folder).with_context(cannot_write)?;
        // In the editor's folder, a project could supply the model that all editors then share, by
        // having a folder with that model's name.
        self.command.current_dir(folder);
        let file = File::options().create(true).append(true).mode(0o600).open(&self.log);
        let file = file.with_context(cannot_write)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked.with_context(cannot_write)?,
        }
        file.set_len(0)?;
        // In its own process group, it outlives the editor that started it and that one's terminal.
        self.command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null());
        let child = self.command.stderr(file.try_clone()?).spawn();
        // The command would otherwise keep the file open, and so keep the lock.
        self.command.stderr(Stdio::null());
        let (mut child, log) = (child.context("cannot start the server")?, self.log.clone());
        Ok(Some(std::thread::spawn(move || {
            let status = child.wait().map_or_else(|error| error.to_string(), |it| it.to_string());
            let text = read(&log);
            // Another editor may start the server again, and empty the log, only from here on.
            drop(file);
            let reason = final_error(&text).unwrap_or(&status);
            format!("the server stopped: {reason} (its log is {})", log.display())
        })))
    }

    /// How far the server has come with its start.
    pub(super) fn progress(&self) -> State {
        let text = read(&self.log);
        let (message, percent) = match text.lines().next_back().and_then(progress_in) {
            Some((message, percent)) => (message, Some(percent)),
            None => ("starting the server", None),
        };
        State::Starting { message: message.into(), percent }
    }
}

fn read(log: &PathBuf) -> String {
    String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned()
}

/// Reads a line such as `[TIME INFO ] downloading model.safetensors: 45% of 942.32 MiB`.
fn progress_in(line: &str) -> Option<(&str, u8)> {
    let (_, message) = line.split_once("] ")?;
    let (label_and_percent, _) = message.rsplit_once("% of ")?;
    Some((message, label_and_percent.rsplit_once(": ")?.1.parse().ok()?))
}

/// A server that fails ends its log with `error: MESSAGE`, which may have several lines.
fn final_error(log: &str) -> Option<&str> {
    let message = log.rsplit_once("\nerror: ").map(|(_, message)| message);
    message.or(log.strip_prefix("error: ")).map(str::trim)
}
