//! Logs the requests that are refused, so that the log explains a plugin's failure. It leaves out
//! keys and code, and its rate is bounded.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::{Method, StatusCode, Uri};

use super::access::Access;
use super::error::ApiError;
use crate::sync::lock;

const WINDOW: Duration = Duration::from_secs(60);
const LINES_PER_WINDOW: usize = 100;
/// So that a plugin that fails at every keystroke does not hide the others.
const LINES_PER_CLIENT_AND_STATUS: usize = 10;
const SHOWN_SEGMENTS: usize = 8;

#[derive(Default)]
pub struct RefusalLog(Mutex<Window>);

#[derive(Default)]
struct Window {
    start: Option<Instant>,
    lines: HashMap<(String, StatusCode), usize>,
    skipped: usize,
}

/// What is kept of a request while it is answered.
pub struct Attempt {
    method: Method,
    uri: Uri,
    peer: Option<IpAddr>,
    /// What a front end says that the client's address is. Anyone can send this header.
    forwarded_for: Option<IpAddr>,
}

impl Attempt {
    /// The key must have been taken out of the path.
    pub fn of(request: &Request) -> Self {
        let hops = request.headers().get_all("x-forwarded-for").iter().next_back();
        Self {
            method: request.method().clone(),
            uri: request.uri().clone(),
            peer: request.extensions().get::<SocketAddr>().map(|peer| peer.ip().to_canonical()),
            forwarded_for: hops
                .and_then(|hops| hops.to_str().ok()?.rsplit(',').next()?.trim().parse().ok()),
        }
    }
}

impl RefusalLog {
    pub fn refused(
        &self,
        attempt: &Attempt,
        user: Option<&str>,
        error: &ApiError,
        access: &Access,
    ) {
        let Attempt { method, uri, peer, forwarded_for } = attempt;
        let address = peer.map_or("an unknown address".into(), |peer| peer.to_string());
        let client = match forwarded_for {
            Some(client) => format!("{client} through {address}"),
            None => address,
        };
        let client = format!("{} at {client}", user.unwrap_or("no user"));
        if self.has_room(Instant::now(), &client, error.status) {
            let path = shown_path(uri.path(), |segment| access.overlaps_key(segment));
            let (status, reason) =
                (error.status.as_u16(), error.reason().replace(char::is_control, " "));
            log::warn!(
                "refused {:.10} {path} with {status} for {client}: {reason}",
                method.as_str()
            );
        }
    }

    /// For a request whose first lines could not be read.
    pub fn unreadable(&self, peer: SocketAddr, error: &hyper::Error) {
        let client = peer.ip().to_canonical().to_string();
        if self.has_room(Instant::now(), &client, StatusCode::BAD_REQUEST) {
            log::warn!(
                "refused a request from {client}: {error}; this port speaks plain HTTP/1.1, not https"
            );
        }
    }

    fn has_room(&self, now: Instant, client: &str, status: StatusCode) -> bool {
        let mut window = lock(&self.0);
        if window.start.is_none_or(|start| now >= start + WINDOW) {
            if window.skipped > 0 {
                log::warn!("{} more refusals were not logged", window.skipped);
            }
            *window = Window { start: Some(now), ..Window::default() };
        }
        let key = (client.to_owned(), status);
        let has_room = window.lines.values().sum::<usize>() < LINES_PER_WINDOW
            && window.lines.get(&key) < Some(&LINES_PER_CLIENT_AND_STATUS);
        *if has_room { window.lines.entry(key).or_default() } else { &mut window.skipped } += 1;
        has_room
    }
}

/// A key may be put in the wrong place, or be wrong itself. So only segments that read as words of
/// a route are shown.
fn shown_path(path: &str, overlaps_key: impl Fn(&str) -> bool) -> String {
    let is_word = |segment: &str| {
        let stem = segment
            .trim_end_matches("beta")
            .trim_end_matches(|letter: char| letter.is_ascii_digit());
        let is_plain = |letter: char| letter.is_ascii_lowercase() || "._-".contains(letter);
        let is_version = stem == "v" && segment.len() <= 6;
        is_version || (segment.len() <= 20 && segment.chars().all(is_plain))
    };
    let (mut shown, mut follows_key) = (String::new(), false);
    for segment in path.split('/').skip(1).take(SHOWN_SEGMENTS) {
        let is_safe = !follows_key && is_word(segment) && !overlaps_key(segment);
        shown.extend(["/", if is_safe { segment } else { "***" }]);
        follows_key = segment.to_ascii_lowercase().ends_with("key");
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_shows_its_route_and_no_key() {
        for (path, expected) in [
            ("/", "/"),
            ("/v1/v1beta/chat/completions", "/v1/v1beta/chat/completions"),
            ("/v1/Key/revoked/completions", "/v1/***/***/completions"),
            ("/sesame/v1/models", "/***/v1/models"),
            ("/sk-3fA9/infill", "/***/infill"),
            ("/a%0Ab", "/***"),
        ] {
            assert_eq!(shown_path(path, |segment| segment == "sesame"), expected);
        }
    }

    #[test]
    fn one_client_cannot_fill_the_log_and_many_cannot_flood_it() {
        let (log, now) = (RefusalLog::default(), Instant::now());
        let logged = |now, clients: &dyn Fn(usize) -> usize| {
            (0..1000)
                .filter(|&at| log.has_room(now, &clients(at).to_string(), StatusCode::NOT_FOUND))
                .count()
        };
        assert_eq!(logged(now, &|_| 0), LINES_PER_CLIENT_AND_STATUS);
        assert_eq!(logged(now, &|at| at), LINES_PER_WINDOW - LINES_PER_CLIENT_AND_STATUS);
        assert_eq!(logged(now + WINDOW, &|at| at), LINES_PER_WINDOW);
    }
}
