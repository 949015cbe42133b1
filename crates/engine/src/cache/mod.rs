//! The KV cache as the engine sees it: page tables, and the prefix cache that shares their pages.
//! `states` and `windows` are what some models need beside the pages, and can lose before them.

mod lru;
mod pages;
mod states;
mod windows;

pub use pages::{CachedContinuation, Match, PagePool, PageTable, Prefix, common_length};
pub use states::Rows;
