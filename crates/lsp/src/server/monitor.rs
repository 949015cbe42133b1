//! Watches the server for as long as the editor is open, and starts the local one when it is down.
//! The regular checks are also what keeps a local server from exiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::local::Started;
use super::{Client, Failure, LocalServer, Server};

/// How long to wait for the next check of a server that answers, is down, or is starting.
const WHILE_ANSWERING: Duration = Duration::from_secs(60);
const WHILE_DOWN: Duration = Duration::from_secs(2);
/// This is also the least time between two checks.
const WHILE_STARTING: Duration = Duration::from_millis(100);
/// A server that failed to start is tried again at the first keystroke after this long.
const RETRY_DELAY: Duration = Duration::from_secs(30);
/// A server that stops twice in this time, as one does that runs out of memory, has failed too.
const CRASH_LOOP: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Starting { message: String, percent: Option<u8> },
    Ready,
    Down(String),
}

pub struct Monitor(Arc<Shared>);

#[derive(Default)]
struct Shared {
    check_now: Notify,
    is_ready: AtomicBool,
}

impl Monitor {
    /// Calls `report` with each change of the server's state.
    pub fn start(client: Client, server: Server, report: impl Fn(State) + Send + 'static) -> Self {
        let shared = Arc::new(Shared::default());
        let monitor = Self(shared.clone());
        let mut starter = match server {
            Server::Local(server) => Some(Starter::new(server)),
            Server::Remote(_) => None,
        };
        let usual_wait = starter
            .as_ref()
            .map_or(WHILE_ANSWERING, |it| WHILE_ANSWERING.min(it.server.idle_exit / 3));
        tokio::spawn(async move {
            let (mut last, mut is_needed) = (None, true);
            loop {
                let (state, wait) = match (client.check().await, &mut starter) {
                    (Err(Failure::Unreachable(problem)), None) => {
                        (State::Down(problem), WHILE_DOWN)
                    }
                    (Err(Failure::Unreachable(problem)), Some(starter)) => {
                        starter.on_unreachable(problem, is_needed)
                    }
                    (answer, starter) => {
                        if let Some(starter) = starter {
                            (starter.has_answered, starter.failure) = (true, None);
                        }
                        match answer {
                            Err(Failure::Refused(problem)) => (State::Down(problem), usual_wait),
                            _ => (State::Ready, usual_wait),
                        }
                    }
                };
                shared.is_ready.store(state == State::Ready, Ordering::Relaxed);
                if last.as_ref() != Some(&state) {
                    last = Some(state.clone());
                    report(state);
                }
                sleep(WHILE_STARTING).await;
                let rest = wait.saturating_sub(WHILE_STARTING);
                is_needed = timeout(rest, shared.check_now.notified()).await.is_ok();
            }
        });
        monitor
    }

    /// Checks at once, because a request suggests that the state has changed.
    pub fn check(&self) {
        self.0.check_now.notify_one();
    }

    /// What the last check found.
    pub fn is_ready(&self) -> bool {
        self.0.is_ready.load(Ordering::Relaxed)
    }
}

struct Starter {
    server: Box<LocalServer>,
    /// The server that we have started, and whether it has answered since.
    started: Option<Started>,
    has_answered: bool,
    last_stop: Option<Instant>,
    /// Why and when the last start failed.
    failure: Option<(String, Instant)>,
}

impl Starter {
    fn new(server: Box<LocalServer>) -> Self {
        Self { server, started: None, has_answered: false, last_stop: None, failure: None }
    }

    /// Gives the state to report, and the time until the next check. `is_needed` says whether a
    /// request has just failed.
    fn on_unreachable(&mut self, problem: String, is_needed: bool) -> (State, Duration) {
        if let Some(stopped) = self.started.take_if(|started| started.is_finished()) {
            let stop_before = self.last_stop.replace(Instant::now());
            if !self.has_answered || stop_before.is_some_and(|time| time.elapsed() < CRASH_LOOP) {
                self.failure = Some((stopped.join().unwrap_or(problem), Instant::now()));
            }
        }
        self.failure.take_if(|(_, time)| is_needed && time.elapsed() >= RETRY_DELAY);
        if self.started.is_none() && self.failure.is_none() {
            match self.server.start() {
                Ok(started) => (self.started, self.has_answered) = (started, false),
                Err(error) => self.failure = Some((format!("{error:#}"), Instant::now())),
            }
        }
        match &self.failure {
            Some((reason, _)) => (State::Down(reason.clone()), WHILE_DOWN),
            None => (self.server.progress(), WHILE_STARTING),
        }
    }
}
