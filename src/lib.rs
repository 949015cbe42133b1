//! Wingbeat: a code-completion server, and a backend for NVIDIA Triton.
//!
//! The product's interfaces are its commands, routes and tensors. The only Rust entry point is
//! [`run`], which is the `wingbeat` program. `docs/architecture.md` maps the modules.

mod cli;
mod config;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
mod repository;
mod startup;
#[cfg(test)]
mod tests;
mod triton;

pub use cli::run;
