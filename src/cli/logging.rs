//! The program's log, on standard error.

use std::io::{self, Write};

use log::LevelFilter;
use wingbeat_system::log_queue;

/// Dropping it gives the queued lines their time to come out, also after a panic.
pub struct Log {
    is_queued: bool,
}

impl Log {
    /// A command that ends by itself waits for its reader, as it does on standard output.
    pub fn direct(usual: LevelFilter) -> Self {
        logger(usual).init();
        Self { is_queued: false }
    }

    /// A server never waits for its reader.
    pub fn queued(usual: LevelFilter) -> Self {
        log_queue::start(|text| drop(writeln!(io::stderr(), "warning: {text}")));
        logger(usual).target(env_logger::Target::Pipe(Box::new(log_queue::Stderr))).init();
        Self { is_queued: true }
    }

    /// Says why the program fails, whatever the level is.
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
