//! The HTTP server, which the docs call the proxy.
//!
//! `http` receives a request, and a dialect in `api` reads its body into [`Job`]s. `completion` plans
//! the engine's requests for them, `backend` runs those, and the dialect writes the text back in its
//! own format.

mod api;
mod backend;
mod completion;
mod http;
mod playground;

use std::time::Duration;

pub use api::error::ApiError;
pub use backend::{CallInfo, Description, Events, Generator, LocalEngine, Submitted};
pub use completion::choice::{End, Part};
pub use completion::completer::Completer;
pub use completion::defaults::Defaults;
pub use completion::job::{Job, Prompt, Settings};
pub use http::access::{Access, Users, parse_host, parse_key, parse_origin};
pub use http::embedded::EmbeddedCompletions;
pub use http::listener::serve;
pub use http::routes::router;

/// What every request shares.
pub struct Proxy {
    models: api::models::Models,
    access: Access,
    /// How long a client may take to send a request, or leave an answer unread.
    client_timeout: Duration,
    /// Whether each completion gets a line in the log.
    pub logs_requests: bool,
    bodies: http::body::BodyReceiver,
    lanes: http::lanes::Lanes,
    metrics: http::metrics::Metrics,
    recent: http::recent::RecentRequests,
    refusals: http::refusals::RefusalLog,
}

impl Proxy {
    pub fn new(models: Vec<Completer>, access: Access, client_timeout: Duration) -> Self {
        let (metrics, models) = (http::metrics::Metrics::new(&models), api::models::Models(models));
        let (bodies, lanes, recent, refusals) = Default::default();
        Self {
            models,
            access,
            client_timeout,
            logs_requests: false,
            bodies,
            lanes,
            metrics,
            recent,
            refusals,
        }
    }
}
