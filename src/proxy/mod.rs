//! The HTTP routes and their wire formats.
//!
//! A dialect reads a body into [`Job`]s. They become a plan of engine requests, and that a [`Run`]
//! which yields text. The dialect writes the text back in its own form.

mod access;
mod answer;
mod body;
mod caller;
mod choice;
mod completer;
mod conversation;
mod defaults;
mod dialects;
mod echo_offsets;
mod error;
mod fields;
mod generator;
mod grammars;
mod history;
mod job;
mod lanes;
mod limits;
mod listener;
mod lookups;
mod metrics;
mod models;
mod overlap;
mod plan;
mod playground;
mod prompting;
mod refusals;
mod route_table;
mod routes;
mod run;
mod shapes;
mod users;

use std::time::Duration;

pub use access::{Access, parse_host, parse_key, parse_origin};
pub use completer::Completer;
pub use defaults::Defaults;
pub use generator::{Description, Events, Generator, Submitted};
pub use job::{Job, Prompt, Settings};
pub use listener::serve;
#[cfg(any(fuzzing, test))]
pub use routes::router;
pub use users::Users;

/// What every request shares.
pub struct Proxy {
    models: models::Models,
    access: Access,
    /// How long a client may take to send a request, or leave an answer unread.
    client_timeout: Duration,
    intake: body::Intake,
    lanes: lanes::Lanes,
    metrics: metrics::Metrics,
    refusals: refusals::RefusalLog,
}

impl Proxy {
    pub fn new(models: Vec<Completer>, access: Access, client_timeout: Duration) -> Self {
        let (metrics, models) = (metrics::Metrics::new(&models), models::Models(models));
        let (intake, lanes, refusals) = Default::default();
        Self { models, access, client_timeout, intake, lanes, metrics, refusals }
    }
}
