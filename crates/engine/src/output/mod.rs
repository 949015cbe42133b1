//! The engine's outputs: each request's events, and the statistics.

pub mod metrics;
pub mod prompt_scores;
pub mod reply;
pub mod stats;
