//! The engine's bookkeeping for the KV cache: page tables (vLLM's block tables), and the prefix
//! cache that shares their pages. `states` manages the states of recurrent layers, and `windows`
//! the pages of sliding-window layers. Both can be evicted while their KV pages are still cached.

mod lru;
mod pages;
mod states;
mod windows;

pub use pages::{CachedContinuation, Match, PagePool, PageTable, Prefix, common_length};
pub use states::Rows;
