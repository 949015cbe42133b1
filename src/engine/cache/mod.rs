//! The KV cache as the engine sees it: page tables, and the prefix cache that shares their pages.

mod pages;
mod recency;

pub use pages::{CachedContinuation, PagePool, PageTable, Prefix, common_length};
