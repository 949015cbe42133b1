//! Measures the kernels and the machine's limits, for `wingbeat bench kernels`.

pub mod peak;
pub mod profile;
pub mod roofline;
