//! When to try a call again that no backend has taken.
//!
//! A replica that is stopping refuses calls until its balancer's next health check, so the retries
//! span about a second. They are safe, since every replica gives a request the same answer.

use std::time::{Duration, Instant};

const PAUSES_MS: [u64; 7] = [0, 5, 15, 50, 130, 300, 500];
/// No retry starts after this long, so that slow failures such as connect timeouts do not add up.
const TIME_LIMIT: Duration = Duration::from_secs(2);

/// Yields the pause before each retry.
pub fn pauses() -> impl Iterator<Item = Duration> {
    let started = Instant::now();
    PAUSES_MS
        .into_iter()
        .map(Duration::from_millis)
        .take_while(move |_| started.elapsed() < TIME_LIMIT)
}
