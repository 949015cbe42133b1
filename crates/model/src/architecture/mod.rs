//! What a model is made of: its shape, its layers and their weights.

pub mod layer;
pub mod rope;
pub mod spec;
pub mod weights;
