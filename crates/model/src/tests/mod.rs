//! Tests on whole checkpoints. Those that also run a model are in the root package.

mod cards;
mod hub;
