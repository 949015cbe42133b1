//! Logs the requests that are refused, so that the log explains a plugin's failure. It never logs
//! keys or code, and is rate-limited.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use axum::http::{Method, StatusCode};
use wingbeat_system::sync::lock;

use super::caller::Caller;
use crate::api::error::ApiError;

const WINDOW: Duration = Duration::from_secs(60);
const LINES_PER_WINDOW: usize = 100;
/// This keeps a plugin that fails at every keystroke from using up the limit above.
const LINES_PER_CLIENT_AND_STATUS: usize = 10;

#[derive(Default)]
pub struct RefusalLog(Mutex<Window>);

#[derive(Default)]
struct Window {
    start: Option<Instant>,
    lines: HashMap<(String, StatusCode), usize>,
    skipped: usize,
}

impl RefusalLog {
    /// `path` must have been redacted.
    pub fn refused(&self, caller: &Caller, method: &Method, path: &str, error: &ApiError) {
        let Caller { request_id, user, peer, forwarded_for } = caller;
        let address = peer.map_or("an unknown address".into(), |peer| peer.to_string());
        let client = match forwarded_for {
            Some(client) => format!("{client} through {address}"),
            None => address,
        };
        let client = format!("{} at {client}", user.as_ref().map_or("no user", |user| &user.name));
        if self.has_room(Instant::now(), &client, error.status) {
            let (status, reason) =
                (error.status.as_u16(), error.reason().replace(char::is_control, " "));
            log::warn!(
                "refused {:.10} {path} with {status} for {client}: {reason} (request {request_id})",
                method.as_str()
            );
        }
    }

    /// Logs a request whose request line or headers could not be parsed.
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

#[cfg(test)]
mod tests {
    use super::*;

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
