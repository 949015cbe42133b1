//! Checks the `Host` header, which protects a server with no key from DNS rebinding. In that attack
//! a web site points a name of its own at the server's address, so that the browser treats the
//! site's pages as the server's own. Such a name always contains a dot.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};

use super::{Access, header_text};
use crate::api::error::{ApiError, Result};

/// Parses a value of `--allow-host`. A port is dropped, since a name is allowed on every port.
pub fn parse_host(text: &str) -> std::result::Result<String, &'static str> {
    let name = (text == "*").then(|| text.into()).or_else(|| host_name(text));
    name.filter(|name| name == "*" || !name.contains('*'))
        .ok_or("use a whole host name with no scheme, such as wingbeat.example.com, or *")
}

impl Access {
    pub(crate) fn check_host(&self, headers: &HeaderMap) -> Result<()> {
        // A browser always sends the header.
        if header_text(headers, header::HOST).is_none_or(|host| self.allows_host(host)) {
            return Ok(());
        }
        let problem = "with no API key, the server does not answer under this host name; use its \
                       IP address, or allow the name with --allow-host";
        Err(ApiError::new(StatusCode::FORBIDDEN, "host", problem))
    }

    pub(super) fn allows_host(&self, host: &str) -> bool {
        host_name(host).is_some_and(|name| {
            !host.contains('.')
                || name == "localhost"
                || name.ends_with(".localhost")
                || name.parse::<IpAddr>().is_ok()
                || self.hosts.iter().any(|allowed| allowed == "*" || *allowed == name)
        })
    }
}

/// The name in `NAME[:PORT]`, in lower case, without brackets or a trailing dot.
fn host_name(host: &str) -> Option<String> {
    let authority: Authority = host.parse().ok()?;
    Some(authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase())
}
