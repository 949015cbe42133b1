//! The launches other than matrix products and attention.

pub mod moe;
pub mod recurrence;
pub mod sampler;
