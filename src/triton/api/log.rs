//! Sends this crate's log to Triton's.

use log::{Level, LevelFilter, Log, Metadata, Record};
use wingbeat_system::log_queue;

use super::{c_string, check};
use crate::triton::sys;
use crate::triton::sys::TRITON;

pub fn start_logging() {
    // The library may serve under two backend names, and so start twice.
    if log::set_logger(&TritonLog).is_ok() {
        // The thread may outlive every model, since Triton never unloads a backend's library.
        log_queue::start(|text| write(Level::Warn, file!(), line!(), text));
        log::set_max_level(LevelFilter::Debug);
    }
}

struct TritonLog;

fn triton_level(level: Level) -> sys::TRITONSERVER_LogLevel {
    match level {
        Level::Error => sys::TRITONSERVER_LOG_ERROR,
        Level::Warn => sys::TRITONSERVER_LOG_WARN,
        Level::Info => sys::TRITONSERVER_LOG_INFO,
        Level::Debug | Level::Trace => sys::TRITONSERVER_LOG_VERBOSE,
    }
}

impl Log for TritonLog {
    /// Other crates' logs are left out, because their debug lines include HTTP headers with secret
    /// tokens.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
            // SAFETY: the call takes a plain value.
            && unsafe { TRITON.TRITONSERVER_LogIsEnabled(triton_level(metadata.level())) }
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let (level, text) = (record.level(), record.args().to_string());
        let (file, line) = (record.file_static().unwrap_or_default(), record.line().unwrap_or(0));
        log_queue::push(move || write(level, file, line, &text));
    }

    fn flush(&self) {
        log_queue::flush();
    }
}

/// Triton writes the line before it returns, so this blocks while nobody reads Triton's log.
fn write(level: Level, file: &str, line: u32, text: &str) {
    let (level, file, text) = (triton_level(level), c_string(file), c_string(text));
    // SAFETY: Triton copies both strings. A failure to log has nowhere to be reported.
    let _ = unsafe {
        check(TRITON.TRITONSERVER_LogMessage(level, file.as_ptr(), line as i32, text.as_ptr()))
    };
}
