//! The Triton backend.
