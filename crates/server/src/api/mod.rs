//! The API dialects. Each reads its request bodies into jobs, and writes the results in its own
//! format.

pub mod constraints;
pub mod conversation;
pub mod dialects;
pub mod error;
pub mod fields;
pub mod history;
pub mod lookups;
pub mod models;
pub mod settings;
