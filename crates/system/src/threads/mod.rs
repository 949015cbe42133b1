//! Helpers for threads: locks that survive a panic, and a log that never blocks its writers.

pub mod log_queue;
pub mod sync;
