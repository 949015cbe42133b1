//! Checks and benchmarks that run on the GPU itself.

mod crowd;
pub mod cublas;
pub mod profile;
pub mod self_check;
pub mod stress;
