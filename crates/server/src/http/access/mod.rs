//! Decides who may call the server. [`guard()`] applies the three checks to every request: its API
//! key, its `Host` header, and the origin of the web page that sent it.

mod guard;
mod hosts;
mod keys;
mod origins;
mod users;

use std::sync::Arc;

use axum::http::HeaderMap;
use axum::http::header::AsHeaderName;
pub use guard::guard;
pub use hosts::parse_host;
pub use origins::parse_origin;
pub use users::{User, Users, parse_key};

#[derive(Default)]
pub struct Access {
    pub key: Option<String>,
    pub users: Option<Arc<Users>>,
    /// Additional host names that a server with no key accepts, or `*`.
    pub hosts: Vec<String>,
    /// The origins of web pages that may call the server, or `*`.
    pub origins: Vec<String>,
}

impl Access {
    pub fn needs_key(&self) -> bool {
        self.key.is_some() || self.users.is_some()
    }
}

/// Returns an empty string if the header is present but is not text.
fn header_text(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}
