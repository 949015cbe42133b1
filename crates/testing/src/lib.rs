//! What the other crates' tests share. The program does not depend on it.

mod checkpoints;
pub mod expected;

pub use checkpoints::*;
