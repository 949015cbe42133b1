//! Plans a completion: a job becomes the engine's requests, and their events become text.

pub mod choice;
pub mod completer;
pub mod defaults;
pub mod grammars;
pub mod job;
pub mod limits;
pub mod overlap;
pub mod plan;
pub mod planner;
pub mod precompute;
pub mod prompting;
pub mod run;
