//! The Wingbeat server: requests to it, checks on it, and starting one on this machine.

mod client;
mod local;
mod monitor;

pub use client::{Client, Failure, split_url};
pub use local::LocalServer;
pub use monitor::{Monitor, State};

pub enum Server {
    /// The address of a server that someone else runs.
    Remote(String),
    /// The server on this machine, which is started if it is not running.
    Local(Box<LocalServer>),
}
