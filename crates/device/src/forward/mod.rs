//! The forward pass, written once over the operations that every device implements.

pub mod decoder;
pub mod operations;
pub mod part;
pub mod routing;
