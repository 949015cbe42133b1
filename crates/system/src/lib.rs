//! What Wingbeat needs from the operating system.

pub mod os;
mod threads;

pub use threads::{log_queue, sync};
