//! Triton's C API, as `bindgen` makes it from `triton_headers/`.
//!
//! The calls are looked up in the process that loads the library. So the program and the tests
//! link without Triton, and a Triton that lacks a newer call still loads the backend.

use std::sync::LazyLock;

#[rustfmt::skip]
#[allow(dead_code, non_camel_case_types, non_snake_case, unsafe_op_in_unsafe_fn, reason = "generated")]
#[allow(clippy::too_many_arguments, reason = "generated")]
mod bindings;

pub use bindings::*;

pub static TRITON: LazyLock<Triton> = LazyLock::new(|| {
    // SAFETY: a symbol of one of these names is Triton's, and has the declared signature.
    unsafe { Triton::from_library(libloading::os::unix::Library::this()) }
        .expect("a missing symbol is recorded, not returned")
});
