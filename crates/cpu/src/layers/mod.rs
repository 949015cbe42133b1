//! The operations other than matrix products and attention.

pub mod math;
pub mod moe;
pub mod recurrence;
pub mod sampler;
