//! Converts requests and responses to and from tensors.

pub mod call;
pub mod completions;
mod event;
pub mod fields;
pub mod reply;
pub mod request;
pub mod text;
