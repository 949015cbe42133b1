//! Whether the engine can serve: its device is not lost, and its thread has not hung.

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use wingbeat_core::Error;
use wingbeat_device::DeviceShare;
use wingbeat_system::sync::lock;

/// A step counts as hung after this long, plus `TIMEOUT_PER_ROW` for each of its rows.
const STEP_TIMEOUT: Duration = Duration::from_secs(20);
const TIMEOUT_PER_ROW: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Health {
    /// This is set once the device is lost.
    pub fault: OnceLock<Error>,
    /// While there are requests, the engine's thread must start its next step by this time.
    deadline: Mutex<Option<Instant>>,
}

impl Health {
    /// This is called as a step starts, and with 0 when an idle engine is given work.
    pub fn allow_time_for(&self, rows: usize, device_share: &DeviceShare) {
        let alone = STEP_TIMEOUT + TIMEOUT_PER_ROW * rows as u32;
        *lock(&self.deadline) = Some(Instant::now() + alone * device_share.most_slowdown());
    }

    pub fn is_overdue(&self) -> bool {
        lock(&self.deadline).is_some_and(|deadline| deadline < Instant::now())
    }
}
