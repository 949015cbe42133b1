//! Requests, events and probes, to and from tensors.

pub mod call;
pub mod completions;
pub mod event;
pub mod fields;
pub mod probe;
pub mod request;
