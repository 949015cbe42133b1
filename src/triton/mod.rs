//! The Triton backend: `sys` is the C API, `api` owns its objects, and `entry` is what Triton
//! calls. `wingbeat_wire` gives the tensors their meaning.

mod api;
mod draining;
mod engines;
mod entry;
mod grammars;
mod loaded_model;
mod metrics;
mod owned_thread;
mod panics;
mod pending;
mod reload;
mod responder;
mod scheduling;
mod sys;
mod text_model;
