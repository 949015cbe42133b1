//! Keeps a panic from crossing into Triton, or from ending a thread that others rely on.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

/// Runs `work`, and turns a panic into an error.
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .map_err(|_| anyhow!("Wingbeat panicked; the server's standard error says where"))
}
