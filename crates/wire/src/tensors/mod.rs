//! The tensors' names, types and shapes, and access to their contents.

pub mod port;
pub mod schema;
pub mod tensor;
pub mod words;
