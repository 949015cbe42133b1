//! The tensors' names, types and shapes, and access to their contents.

pub mod schema;
pub mod spec;
pub mod tensor;
pub mod words;
