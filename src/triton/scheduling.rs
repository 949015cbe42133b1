//! Applies Triton's `priority` and `timeout` to the engine's queue. Triton applies them only to its
//! own queue, which stays empty, because the backend takes each request at once.

use std::time::{Duration, Instant};

use serde_json::{Map, Value};
use wingbeat_core::Error;
use wingbeat_engine::IDLE_LEVEL;

use super::api::Request;

#[derive(Clone, Copy)]
pub struct Scheduling {
    /// The engine's level, where 0 is first.
    pub priority: u32,
    /// The request is refused if it is still queued at this time.
    pub deadline: Option<Instant>,
}

/// The config's `dynamic_batching`, as JSON.
pub struct QueuePolicy(pub Value);

impl QueuePolicy {
    /// `/generate` passes a priority and a timeout on as plain parameters, so this takes them out
    /// of `parameters`.
    pub fn apply(
        &self,
        request: &Request,
        parameters: &mut Map<String, Value>,
    ) -> Result<Scheduling, Error> {
        let mut read = |name, in_request: anyhow::Result<u64>| match parameters.remove(name) {
            Some(value) => {
                value.as_u64().ok_or_else(|| Error::invalid(name, "must be a whole number from 0"))
            }
            None => in_request.map_err(|error| Error::Internal(error.to_string())),
        };
        let level = match read("priority", request.priority())? {
            0 => number(&self.0["default_priority_level"]),
            level => level,
        };
        let timeout = match read("timeout", request.timeout_microseconds())? {
            0 => self.default_timeout(level),
            timeout => timeout,
        };
        let deadline = Instant::now().checked_add(Duration::from_micros(timeout));
        Ok(Scheduling {
            priority: level.saturating_sub(1).min(u64::from(IDLE_LEVEL - 1)) as u32,
            deadline: deadline.filter(|_| timeout > 0),
        })
    }

    fn default_timeout(&self, level: u64) -> u64 {
        let own = self.0["priority_queue_policy"].get(level.to_string());
        let policy = own.unwrap_or(&self.0["default_queue_policy"]);
        if policy["timeout_action"] == "DELAY" {
            0
        } else {
            number(&policy["default_timeout_microseconds"])
        }
    }
}

/// Protobuf's JSON may write a 64-bit number as a string.
fn number(value: &Value) -> u64 {
    value.as_u64().or_else(|| value.as_str()?.parse().ok()).unwrap_or(0)
}
