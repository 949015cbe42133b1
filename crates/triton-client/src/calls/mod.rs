//! The calls that the proxy makes: probes, which find and identify its model, and requests.

pub mod expected;
pub mod probe;
pub mod relay;
mod retry;
