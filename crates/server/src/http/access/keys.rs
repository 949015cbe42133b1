//! Finds the API key in a request, and checks it against `--api-key` and `--users`.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use percent_encoding::percent_decode_str;
use subtle::ConstantTimeEq;

use super::{Access, User, header_text};
use crate::api::error::{ApiError, Result};

/// These routes need no key: they neither generate nor describe the model.
const PUBLIC_ROUTES: [&str; 5] =
    ["/", "/health", "/health/ready", "/health/live", "/copilot_internal/v2/token"];

impl Access {
    /// Returns whether the request has a valid key, and the user whose key it is, if any.
    pub(super) fn identify(
        &self,
        headers: &HeaderMap,
        path_key: Option<Vec<u8>>,
    ) -> (bool, Option<Arc<User>>) {
        let bearer = header_text(headers, header::AUTHORIZATION)
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, token)| token.trim());
        let in_headers =
            bearer.into_iter().chain(header_text(headers, "x-api-key")).map(str::as_bytes);
        let mut offered = in_headers.chain(path_key.as_deref());
        let user = offered.clone().find_map(|offer| self.users.as_ref()?.with_key(offer));
        let is_shared = |key: &String| offered.any(|offer| offer.ct_eq(key.as_bytes()).into());
        (user.is_some() || self.key.as_ref().is_some_and(is_shared), user)
    }

    pub(super) fn check_key(&self, request: &Request, has_key: bool) -> Result<()> {
        if has_key || !self.needs_key() || PUBLIC_ROUTES.contains(&request.uri().path()) {
            return Ok(());
        }
        let problem = "the API key is missing or wrong; send `Authorization: Bearer KEY`, \
                       or put /key/KEY before the route";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", problem))
    }
}

/// Removes `/key/KEY` from the path and returns the key. This serves clients that cannot set
/// headers. It also removes the extra slashes that appear when a client joins a base URL to a route.
pub fn take_path_key(request: &mut Request) -> Option<Vec<u8>> {
    let segments: Vec<&str> = request.uri().path().split('/').filter(|s| !s.is_empty()).collect();
    let (key, route) = match &segments[..] {
        ["key", key, route @ ..] => (Some(percent_decode_str(key).collect()), route),
        route => (None, route),
    };
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    *request.uri_mut() = Uri::try_from(format!("/{}{query}", route.join("/"))).ok()?;
    key
}
