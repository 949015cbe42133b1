//! The types that the server, the Triton backend and the engine share, and the thread pool on which
//! they compile grammars and compute masks.

pub mod fair_pool;
mod generation;

pub use generation::*;
