//! Safe owners of Triton's objects. Each gives its object back when dropped.

mod error;
mod log;
mod metric;
mod model;
mod request;

use std::ffi::{CStr, CString, c_char};

pub use error::{Code, TritonError, check};
pub use log::start_logging;
pub use metric::{Family, Metric, MetricKind};
pub use model::{Instance, Model};
pub use request::{Request, Responses};

/// C strings end at a NUL, so any in `text` is spelled out.
fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("no NUL is left")
}

/// # Safety
/// `text` points to a C string.
unsafe fn owned_string(text: *const c_char) -> String {
    // SAFETY: the caller promises a C string, and it is copied at once.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
