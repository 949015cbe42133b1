//! Decides which web pages may call the server, and answers browsers' CORS requests.

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use super::{Access, header_text};
use crate::api::error::{ApiError, Result};

/// Parses a value of `--allow-origin`.
pub fn parse_origin(text: &str) -> std::result::Result<String, &'static str> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let bare = origin.split_once("://").is_some_and(|(_, host)| host.parse::<Authority>().is_ok());
    if bare || origin == "*" || origin.is_empty() {
        return Ok(origin);
    }
    Err("use a scheme and a host, such as https://ide.example.com:8443, or *")
}

impl Access {
    /// The request's origin, if `--allow-origin` lists it.
    pub(super) fn listed_origin(&self, headers: &HeaderMap) -> Option<HeaderValue> {
        let origin = headers.get(header::ORIGIN)?;
        self.origins
            .iter()
            .any(|allowed| allowed == "*" || allowed == origin)
            .then(|| origin.clone())
    }

    /// Rejects web pages other than the server's own. CORS alone is not enough, since a browser
    /// sends a simple POST from any page without a preflight request.
    pub(super) fn check_origin(&self, headers: &HeaderMap) -> Result<()> {
        let Some(origin) = header_text(headers, header::ORIGIN) else { return Ok(()) };
        let own = match origin.split_once("://") {
            Some(("http" | "https", host)) => {
                let same = header_text(headers, header::HOST) == Some(host)
                    || header_text(headers, "sec-fetch-site") == Some("same-origin");
                // A reverse proxy may have replaced `Host`, so the page's own name is checked too.
                same && (self.needs_key() || self.allows_host(host))
            }
            // Any other scheme belongs to an editor built on a browser, such as
            // `vscode-file://vscode-app`.
            Some(_) => true,
            None => false,
        };
        let problem = "this web page may not call the server; allow its origin with --allow-origin";
        own.then_some(()).ok_or_else(|| ApiError::new(StatusCode::FORBIDDEN, "origin", problem))
    }
}

pub fn preflight(headers: &HeaderMap) -> Response {
    let allowed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
        (
            header::ACCESS_CONTROL_ALLOW_HEADERS,
            header_text(headers, header::ACCESS_CONTROL_REQUEST_HEADERS).unwrap_or("content-type"),
        ),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    (StatusCode::NO_CONTENT, allowed).into_response()
}

/// Lets a page from `origin` read the response.
pub fn add_cors_headers(response: &mut Response, origin: HeaderValue) {
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response.headers_mut().insert(header::VARY, header::ORIGIN.into());
}
