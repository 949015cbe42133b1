//! What the operations run on: memory, threads, and the kernels of the chosen instruction set.

pub mod budget;
pub mod kernels;
pub mod memory;
pub mod thread_pool;
