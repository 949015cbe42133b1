//! Remembers each client's latest requests for `/status`: their times and token counts, but no text.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, header};
use serde_json::{Value, json};
use wingbeat_system::sync::lock;

use super::caller::Caller;
use crate::api::error::ApiError;
use crate::completion::choice::Usage;

const REQUESTS_PER_CLIENT: usize = 30;
/// Beyond this, the client whose last request is the oldest is forgotten.
const MAX_CLIENTS: usize = 1024;
const USER_AGENT_CHARACTERS: usize = 40;

type Shared = Arc<Mutex<Record>>;

/// Each client's requests, newest first. A client is identified by its cache salt, so it sees only
/// the requests that it already shares a cache with.
#[derive(Default)]
pub struct RecentRequests(Mutex<HashMap<Vec<u8>, VecDeque<Shared>>>);

pub struct Record {
    arrival: Instant,
    user_agent: String,
    route: String,
    /// This is set once the request has ended.
    duration: Option<Duration>,
    pub model: Option<Arc<str>>,
    pub first_token: Option<Duration>,
    pub usage: Usage,
    /// `done`, `precomputed` or an error code. A request that ends without one was cancelled.
    pub result: Option<&'static str>,
}

/// Fills in one request's record. Dropping it marks the request as ended.
pub struct Recorder(Shared);

impl RecentRequests {
    /// `route` must hold nothing that the client chose.
    pub fn begin(&self, caller: &Caller, route: &str, headers: &HeaderMap) -> Recorder {
        let record = Arc::new(Mutex::new(Record {
            arrival: Instant::now(),
            user_agent: user_agent(headers),
            route: route.into(),
            duration: None,
            model: None,
            first_token: None,
            usage: Usage::default(),
            result: None,
        }));
        let client = caller.salt(Vec::new());
        let mut clients = lock(&self.0);
        let records = clients.entry(client).or_default();
        records.truncate(REQUESTS_PER_CLIENT - 1);
        records.push_front(record.clone());
        if clients.len() > MAX_CLIENTS {
            let oldest = clients.iter().min_by_key(|(_, records)| lock(&records[0]).arrival);
            let oldest = oldest.expect("there are clients").0.clone();
            clients.remove(&oldest);
        }
        Recorder(record)
    }

    pub fn of(&self, caller: &Caller) -> Vec<Value> {
        let records = lock(&self.0).get(&caller.salt(Vec::new())).cloned();
        records.iter().flatten().map(|record| lock(record).to_json()).collect()
    }
}

impl Recorder {
    pub fn update(&self, change: impl FnOnce(&mut Record)) {
        change(&mut lock(&self.0));
    }

    pub fn fail(&self, error: &ApiError) {
        self.update(|record| record.result = Some(error.code));
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.update(|record| record.duration = Some(record.arrival.elapsed()));
    }
}

impl Record {
    fn to_json(&self) -> Value {
        let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
        let Usage { prompt, cached, completion, .. } = self.usage;
        // The engine reports the counts with a request's first event.
        let known = |tokens: usize| (prompt > 0).then_some(tokens);
        let unfinished = if self.duration.is_some() { "cancelled" } else { "running" };
        json!({
            "age_seconds": self.arrival.elapsed().as_secs(),
            "client": self.user_agent,
            "route": self.route,
            "model": self.model.as_deref(),
            "wait_ms": self.first_token.map(milliseconds),
            "total_ms": self.duration.map(milliseconds),
            "prompt_tokens": known(prompt),
            "computed_tokens": known(prompt.saturating_sub(cached)),
            "generated_tokens": known(completion),
            "result": self.result.unwrap_or(unfinished),
        })
    }
}

/// The first word of `User-Agent`. It is printed in a terminal, so it is cut at any other
/// character than printable ASCII.
fn user_agent(headers: &HeaderMap) -> String {
    let bytes = headers.get(header::USER_AGENT).map_or(&[][..], |value| value.as_bytes());
    let word = bytes.iter().take_while(|byte| byte.is_ascii_graphic());
    word.take(USER_AGENT_CHARACTERS).map(|&byte| char::from(byte)).collect()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn its_size_is_bounded_and_a_busy_client_does_not_push_out_another() {
        let recent = RecentRequests::default();
        let caller = |at| Caller { peer: Some(Ipv4Addr::from(at).into()), ..Caller::default() };
        let send = |at| drop(recent.begin(&caller(at), "/infill", &HeaderMap::new()));
        let count = |at| recent.of(&caller(at)).len();
        send(0);
        (0..100).for_each(|_| send(1));
        assert_eq!([0, 1, 2].map(count), [1, REQUESTS_PER_CLIENT, 0]);
        send(0);
        (2..=MAX_CLIENTS as u32).for_each(send);
        assert_eq!([0, 1, 2].map(count), [2, 0, 1]);
    }
}
