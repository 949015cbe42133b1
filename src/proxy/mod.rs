//! The HTTP routes and their wire formats.

mod generator;

pub use generator::Generator;
