//! The benchmarks that drive a running server over HTTP, as its users' editors do.

pub mod quality;
pub mod replay;
mod server;
pub mod serving;
