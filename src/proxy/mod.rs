//! The HTTP routes and their wire formats.
//!
//! A dialect reads a body into [`Job`]s. They become a plan of engine requests, and that a [`Run`]
//! which yields text. The dialect writes the text back in its own form.

mod access;
mod answer;
mod body;
mod choice;
mod completer;
mod defaults;
mod dialects;
mod echo_offsets;
mod error;
mod fields;
mod generator;
mod job;
mod lanes;
mod limits;
mod listener;
mod metrics;
mod overlap;
mod plan;
mod playground;
mod prompting;
mod routes;
mod run;
mod tokenize;

use std::time::Duration;

pub use access::{Access, parse_key, parse_origin};
pub use completer::Completer;
pub use defaults::Defaults;
pub use generator::{Description, Events, Generator};
pub use job::{Job, Prompt, Settings};
pub use listener::{bind, serve};
#[cfg(any(fuzzing, test))]
pub use routes::router;

/// What every request shares.
pub struct Proxy {
    completer: Completer,
    access: Access,
    /// How long a client may take to send a request, or leave an answer unread.
    client_timeout: Duration,
    intake: body::Intake,
    lanes: lanes::Lanes,
    metrics: metrics::Metrics,
}

impl Proxy {
    pub fn new(completer: Completer, access: Access, client_timeout: Duration) -> Self {
        let metrics = metrics::Metrics::new(completer.generator.clone());
        let (intake, lanes) = Default::default();
        Self { completer, access, client_timeout, intake, lanes, metrics }
    }
}
