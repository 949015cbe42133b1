//! Sends a step to the GPU, launches its kernels and reads back the results.

pub mod arguments;
pub mod bounds;
pub mod buffer;
pub mod exchange;
pub mod queue;
pub mod tuning;
