//! Decides who may call the server, by the API key or a user's, the host name, and a web page's
//! origin. The guard runs before routing, so it covers every route.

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

use super::body;
use super::caller::{Caller, REQUEST_ID};
use super::route_table::Paths;
use super::users::{User, Users};
use crate::api::error::{ApiError, Result};
use crate::{Proxy, playground};

/// These routes need no key: they neither generate nor describe the model.
const PUBLIC_ROUTES: [&str; 5] =
    ["/", "/health", "/health/ready", "/health/live", "/copilot_internal/v2/token"];

#[derive(Default)]
pub struct Access {
    pub key: Option<String>,
    pub users: Option<Arc<Users>>,
    /// The further host names under which a server with no key answers, or `*`.
    pub hosts: Vec<String>,
    /// The web pages that may call the server, or `*`.
    pub origins: Vec<String>,
}

/// A key read from a file often ends in a line end.
pub fn parse_key(text: &str) -> std::result::Result<String, &'static str> {
    match text.trim() {
        key if key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(key.into()),
        _ => Err("the API key must be printable ASCII with no spaces, to fit in a header"),
    }
}

/// A port is dropped, since a name is allowed on any.
pub fn parse_host(text: &str) -> std::result::Result<String, &'static str> {
    let name = (text == "*").then(|| text.into()).or_else(|| host_name(text));
    name.filter(|name| name == "*" || !name.contains('*'))
        .ok_or("use a whole host name with no scheme, such as wingbeat.example.com, or *")
}

pub fn parse_origin(text: &str) -> std::result::Result<String, &'static str> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let bare = origin.split_once("://").is_some_and(|(_, host)| host.parse::<Authority>().is_ok());
    if bare || origin == "*" || origin.is_empty() {
        return Ok(origin);
    }
    Err("use a scheme and a host, such as https://ide.example.com:8443, or *")
}

pub async fn guard(
    State((proxy, paths)): State<(Arc<Proxy>, Arc<Paths>)>,
    mut request: Request,
    next: Next,
) -> Response {
    let access = &proxy.access;
    let path_key = take_path_key(&mut request);
    let (has_key, user) = access.identify(request.headers(), path_key);
    let caller = Caller::new(&request, user);
    let (method, uri) = (request.method().clone(), request.uri().clone());
    request.extensions_mut().insert(caller.clone());
    let headers = request.headers();
    let own_host = if access.needs_key() { Ok(()) } else { access.check_host(headers) };
    let invited = headers.get(header::ORIGIN).filter(|origin| access.invites(origin)).cloned();
    let is_preflight = own_host.is_ok() && invited.is_some() && method == Method::OPTIONS;
    let admitted = own_host.and_then(|()| match invited {
        // The playground must load with no key, if only to ask for one.
        _ if playground::is_file(uri.path()) => Ok(()),
        Some(_) => access.check_key(&request, has_key),
        None => access.check_origin(headers).and_then(|()| access.check_key(&request, has_key)),
    });
    let mut response = if is_preflight {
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
        proxy.refusals.refused(&caller, &method, &paths.redact(uri.path()), &error);
        if let Some(body) = error.body_for(uri.path()) {
            response.headers_mut().remove(header::CONTENT_LENGTH);
            *response.body_mut() = body.to_string().into();
        }
    }
    let id = caller.request_id.parse().expect("an id is printable ASCII");
    response.headers_mut().insert(REQUEST_ID, id);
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

    /// Anyone can point a name of theirs at this server's address, and their web page then counts
    /// as the server's own (DNS rebinding). Such a name has a dot in it, and is not listed.
    pub(crate) fn check_host(&self, headers: &HeaderMap) -> Result<()> {
        // A browser always sends the header.
        if text(headers, header::HOST).is_none_or(|host| self.allows_host(host)) {
            return Ok(());
        }
        let problem = "with no API key, the server does not answer under this host name; use its \
                       IP address, or allow the name with --allow-host";
        Err(ApiError::new(StatusCode::FORBIDDEN, "host", problem))
    }

    fn allows_host(&self, host: &str) -> bool {
        host_name(host).is_some_and(|name| {
            !host.contains('.')
                || name == "localhost"
                || name.ends_with(".localhost")
                || name.parse::<IpAddr>().is_ok()
                || self.hosts.iter().any(|allowed| allowed == "*" || *allowed == name)
        })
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
                // A front end may have replaced `Host`, so the page's own name is checked too.
                same && (self.needs_key() || self.allows_host(host))
            }
            // Any other scheme is that of an editor built on a browser, such as
            // `vscode-file://vscode-app`.
            Some(_) => true,
            None => false,
        };
        let problem = "this web page may not call the server; allow its origin with --allow-origin";
        own.then_some(()).ok_or_else(|| ApiError::new(StatusCode::FORBIDDEN, "origin", problem))
    }

    /// Whether one of the keys that the request offers is right, and the user if it is a user's.
    fn identify(
        &self,
        headers: &HeaderMap,
        path_key: Option<Vec<u8>>,
    ) -> (bool, Option<Arc<User>>) {
        let bearer = text(headers, header::AUTHORIZATION)
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, token)| token.trim());
        let in_headers = bearer.into_iter().chain(text(headers, "x-api-key")).map(str::as_bytes);
        let mut offered = in_headers.chain(path_key.as_deref());
        let user = offered.clone().find_map(|offer| self.users.as_ref()?.with_key(offer));
        let is_shared = |key: &String| offered.any(|offer| offer.ct_eq(key.as_bytes()).into());
        (user.is_some() || self.key.as_ref().is_some_and(is_shared), user)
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

/// The name in `NAME[:PORT]`, in lower case, without brackets or a last dot.
fn host_name(host: &str) -> Option<String> {
    let authority: Authority = host.parse().ok()?;
    Some(authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase())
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
