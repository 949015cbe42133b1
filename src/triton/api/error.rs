use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::{c_string, owned_string};
use crate::triton::sys;
use crate::triton::sys::{TRITON, TRITONSERVER_Error};

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Code {
    Internal = sys::TRITONSERVER_ERROR_INTERNAL,
    InvalidArgument = sys::TRITONSERVER_ERROR_INVALID_ARG,
    Unavailable = sys::TRITONSERVER_ERROR_UNAVAILABLE,
    Cancelled = sys::TRITONSERVER_ERROR_CANCELLED,
}

/// An error object that Triton has allocated.
pub struct TritonError(NonNull<TRITONSERVER_Error>);

impl TritonError {
    pub fn new(code: Code, text: &str) -> Self {
        // SAFETY: Triton copies the text.
        let error = unsafe { TRITON.TRITONSERVER_ErrorNew(code as u32, c_string(text).as_ptr()) };
        Self(NonNull::new(error).expect("Triton makes every error but success"))
    }

    pub fn as_ptr(&self) -> *mut TRITONSERVER_Error {
        self.0.as_ptr()
    }

    /// Hands the error to Triton, as an entry point's result.
    pub fn into_raw(self) -> *mut TRITONSERVER_Error {
        ManuallyDrop::new(self).as_ptr()
    }
}

impl fmt::Display for TritonError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: the error is live, and its message lives as long.
        out.write_str(&unsafe { owned_string(TRITON.TRITONSERVER_ErrorMessage(self.as_ptr())) })
    }
}

impl Drop for TritonError {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        unsafe { TRITON.TRITONSERVER_ErrorDelete(self.as_ptr()) }
    }
}

/// Turns the status of a call into a `Result`.
///
/// # Safety
/// `status` is null, or an error that nothing else owns.
pub unsafe fn check(status: *mut TRITONSERVER_Error) -> anyhow::Result<()> {
    NonNull::new(status).map_or(Ok(()), |error| Err(anyhow::anyhow!("{}", TritonError(error))))
}
