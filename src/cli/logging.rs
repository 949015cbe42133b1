//! The program's log, on standard error.

use std::io::{self, Write};

use log::LevelFilter;
use wingbeat_system::log_queue;

/// Dropping it flushes the queued lines, also after a panic.
pub struct Log {
    is_queued: bool,
}

impl Log {
    /// Writes each line at once, blocking if the reader is slow. This suits a short-lived command.
    pub fn direct(usual: LevelFilter) -> Self {
        logger(usual).init();
        Self { is_queued: false }
    }

    /// Writes on a separate thread, so that a slow reader of the log never blocks the server.
    pub fn queued(usual: LevelFilter) -> Self {
        log_queue::start(|text| drop(writeln!(io::stderr(), "warning: {text}")));
        logger(usual).target(env_logger::Target::Pipe(Box::new(log_queue::Stderr))).init();
        Self { is_queued: true }
    }

    /// Prints the error that ends the program, at any log level.
    pub fn fatal(&self, error: &anyhow::Error) {
        let line = format!("error: {error:#}\n");
        let out: &mut dyn Write =
            if self.is_queued { &mut log_queue::Stderr } else { &mut io::stderr() };
        out.write_all(line.as_bytes()).ok();
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        log_queue::flush();
    }
}

/// Only this crate logs: at their finer levels, libraries write out prompts and headers.
fn logger(usual: LevelFilter) -> env_logger::Builder {
    let asked = std::env::var("WINGBEAT_LOG").unwrap_or_default();
    let level = asked.trim().parse().ok();
    if level.is_none() && !asked.is_empty() {
        writeln!(
            io::stderr(),
            "warning: WINGBEAT_LOG takes error, warn, info or debug, not {asked:?}"
        )
        .ok();
    }
    let mut logger = env_logger::Builder::new();
    logger.filter_module("wingbeat", level.unwrap_or(usual)).format_target(false);
    logger
}
