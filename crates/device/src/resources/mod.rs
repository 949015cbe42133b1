//! A device's memory and time: which GPUs are used, how the KV cache is divided, and how several
//! models share one device.

pub mod cache_size;
pub mod gpus;
pub mod pools;
pub mod sharing;
