//! Converts requests and responses to and from tensors.

pub mod call;
pub mod completions;
pub mod fields;
pub mod reply;
pub mod request;
pub mod text;
