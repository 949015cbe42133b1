//! Decides who may call the server, by the API key or a user's, and by a web page's origin.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, AsHeaderName};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use subtle::ConstantTimeEq;

use super::error::{ApiError, Result};
use super::refusals::Attempt;
use super::users::{User, Users};
use super::{Proxy, body, playground};

/// These routes need no key: they neither generate nor describe the model.
const PUBLIC_ROUTES: [&str; 3] = ["/", "/health", "/copilot_internal/v2/token"];

#[derive(Default)]
pub struct Access {
    pub key: Option<String>,
    pub users: Option<Arc<Users>>,
    /// The web pages that may call the server, or `*`.
    pub origins: Vec<String>,
    pub loopback_only: bool,
}

/// Whose key a request had, if it had a user's.
#[derive(Clone, Default)]
pub struct Caller(pub Option<Arc<User>>);

impl Caller {
    pub fn of(request: &Request) -> Self {
        request.extensions().get().cloned().unwrap_or_default()
    }

    pub fn salt(&self, asked: Vec<u8>) -> Vec<u8> {
        self.0.as_ref().map(|user| user.salt(&asked)).unwrap_or(asked)
    }
}

/// A key read from a file often ends in a line end.
pub fn parse_key(text: &str) -> std::result::Result<String, &'static str> {
    match text.trim() {
        key if key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(key.into()),
        _ => Err("the API key must be printable ASCII with no spaces, to fit in a header"),
    }
}

pub fn parse_origin(text: &str) -> std::result::Result<String, &'static str> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let bare = origin.split_once("://").is_some_and(|(_, host)| host.parse::<Authority>().is_ok());
    if bare || origin == "*" || origin.is_empty() {
        return Ok(origin);
    }
    Err("use a scheme and a host, such as https://ide.example.com:8443, or *")
}

pub async fn guard(State(proxy): State<Arc<Proxy>>, mut request: Request, next: Next) -> Response {
    let access = &proxy.access;
    let path_key = take_path_key(&mut request);
    let (attempt, uri) = (Attempt::of(&request), request.uri().clone());
    let caller = access.identify(request.headers(), path_key);
    let user = caller.clone().and_then(|caller| caller.0);
    let has_key = caller.is_some();
    request.extensions_mut().insert(caller.unwrap_or_default());
    let headers = request.headers();
    let invited = headers.get(header::ORIGIN).filter(|origin| access.invites(origin)).cloned();
    let admitted = match invited {
        // The playground must load wherever it is opened, if only to say why it is turned away.
        _ if playground::is_file(request.uri().path()) => Ok(()),
        Some(_) => access.check_key(&request, has_key),
        None => access.check_origin(headers).and_then(|()| access.check_key(&request, has_key)),
    };
    let mut response = if invited.is_some() && request.method() == Method::OPTIONS {
        preflight(headers)
    } else if let Err(error) = admitted {
        body::discard(request.into_body().into_data_stream()).await;
        let response = error.into_response();
        proxy.metrics.answered("refused", response.status());
        response
    } else {
        next.run(request).await
    };
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        proxy.refusals.refused(&attempt, user.as_ref().map(|user| &*user.name), &error, access);
        if let Some(body) = error.body_for(uri.path()) {
            response.headers_mut().remove(header::CONTENT_LENGTH);
            *response.body_mut() = body.to_string().into();
        }
    }
    if let Some(origin) = invited {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(header::VARY, header::ORIGIN.into());
    }
    response
}

impl Access {
    pub fn needs_key(&self) -> bool {
        self.key.is_some() || self.users.is_some()
    }

    /// Whether a segment of a path holds a key, or is part of one that has a slash in it.
    pub(super) fn overlaps_key(&self, segment: &str) -> bool {
        let overlaps = |key: &str| {
            key.split('/').any(|part| part == segment) || (key.len() > 3 && segment.contains(key))
        };
        self.key.as_deref().is_some_and(overlaps)
            || self.users.as_ref().is_some_and(|users| users.any_key(overlaps))
    }

    fn invites(&self, origin: &HeaderValue) -> bool {
        self.origins.iter().any(|allowed| allowed == "*" || allowed == origin)
    }

    /// A browser sends a plain POST from any page without asking first, so it is refused here.
    fn check_origin(&self, headers: &HeaderMap) -> Result<()> {
        let Some(origin) = text(headers, header::ORIGIN) else { return Ok(()) };
        let own = match origin.split_once("://") {
            Some(("http" | "https", host)) => {
                let same = text(headers, header::HOST) == Some(host)
                    || text(headers, "sec-fetch-site") == Some("same-origin");
                // Anyone can point a name of theirs at loopback, and so seem to be this server.
                same && (!self.loopback_only || self.needs_key() || is_local(host))
            }
            // Any other scheme is that of an editor built on a browser, such as
            // `vscode-file://vscode-app`.
            Some(_) => true,
            None => false,
        };
        let problem = "this web page may not call the server; allow its origin with --allow-origin";
        own.then_some(()).ok_or_else(|| ApiError::new(StatusCode::FORBIDDEN, "origin", problem))
    }

    /// Gives `None` unless one of the keys that the request offers is right.
    fn identify(&self, headers: &HeaderMap, path_key: Option<Vec<u8>>) -> Option<Caller> {
        let bearer = text(headers, header::AUTHORIZATION)
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, token)| token.trim());
        let in_headers = bearer.into_iter().chain(text(headers, "x-api-key")).map(str::as_bytes);
        let mut offered = in_headers.chain(path_key.as_deref());
        let user = offered.clone().find_map(|offer| self.users.as_ref()?.with_key(offer));
        let is_shared = |key: &String| offered.any(|offer| offer.ct_eq(key.as_bytes()).into());
        (user.is_some() || self.key.as_ref().is_some_and(is_shared)).then_some(Caller(user))
    }

    fn check_key(&self, request: &Request, has_key: bool) -> Result<()> {
        if has_key || !self.needs_key() || PUBLIC_ROUTES.contains(&request.uri().path()) {
            return Ok(());
        }
        let problem = "the API key is missing or wrong; send `Authorization: Bearer KEY`, \
                       or put /key/KEY before the route";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", problem))
    }
}

/// Removes `/key/KEY`, the way in for clients that cannot choose their headers, and the stray
/// slashes that joining a configured address to a route leaves.
fn take_path_key(request: &mut Request) -> Option<Vec<u8>> {
    let segments: Vec<&str> = request.uri().path().split('/').filter(|s| !s.is_empty()).collect();
    let (key, route) = match &segments[..] {
        ["key", key, route @ ..] => (Some(percent_decode_str(key).collect()), route),
        route => (None, route),
    };
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    *request.uri_mut() = Uri::try_from(format!("/{}{query}", route.join("/"))).ok()?;
    key
}

fn is_local(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name == "localhost" || name.ends_with(".localhost") || name.parse::<IpAddr>().is_ok()
    })
}

fn preflight(headers: &HeaderMap) -> Response {
    let allowed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
        (
            header::ACCESS_CONTROL_ALLOW_HEADERS,
            text(headers, header::ACCESS_CONTROL_REQUEST_HEADERS).unwrap_or("content-type"),
        ),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    (StatusCode::NO_CONTENT, allowed).into_response()
}

/// Gives an empty string if the header is there but is not text.
fn text(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}
