//! Wingbeat: a code-completion server, and a backend for NVIDIA Triton.
//!
//! The product's interfaces are its commands, routes and tensors. The only Rust entry point is
//! [`run`], which is the `wingbeat` program. `docs/architecture.md` maps the modules.

mod cli;
mod config;
mod device;
mod editor_context;
mod engine;
mod fair_pool;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
mod generation;
mod identity;
mod log_queue;
mod metrics;
mod model;
mod model_list;
mod options;
mod proxy;
mod startup;
mod sync;
mod text;
mod triton;
mod triton_client;
mod triton_folder;
mod wire;

pub use cli::run;
