//! A request that the backend owns, and the factory of its responses.

use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};
use serde_json::{Map, Value};
use wingbeat_core::Error;
use wingbeat_system::os;
use wingbeat_wire::schema::TensorSpec;
use wingbeat_wire::{MAX_INPUT_BYTES, WireTensor};

use super::{Instance, TritonError, c_string, check, owned_string};
use crate::triton::sys;
use crate::triton::sys::TRITON;

/// Dropping it gives it back to Triton.
pub struct Request {
    raw: *mut sys::TRITONBACKEND_Request,
    instance: Instance,
    arrived_ns: u64,
}

// SAFETY: Triton lets a backend use and release a request, and report on it, from any thread.
unsafe impl Send for Request {}

impl Request {
    /// # Safety
    /// Triton has just handed `raw` to `instance`, and nothing else will release it.
    pub unsafe fn own(raw: *mut sys::TRITONBACKEND_Request, instance: Instance) -> Self {
        Self { raw, instance, arrived_ns: monotonic_ns() }
    }

    /// The id that the client gave it, which may be empty.
    pub fn id(&self) -> Result<String> {
        let mut id = null();
        // SAFETY: the request is live, and owns its id.
        unsafe {
            check(TRITON.TRITONBACKEND_RequestId(self.raw, &mut id))?;
            Ok(owned_string(id))
        }
    }

    /// 1 is the highest. It is 0 unless the model's config has `priority_levels`.
    pub fn priority(&self) -> Result<u64> {
        let mut priority = 0;
        if let Ok(ask) = TRITON.TRITONSERVER_InferenceRequestPriorityUInt64 {
            // SAFETY: the request is live. The backend API has no call for the priority, but in
            // Triton's core the two request types are casts of one `InferenceRequest` pointer.
            unsafe { check(ask(self.raw.cast(), &mut priority))? };
        }
        Ok(priority)
    }

    /// 0 means no timeout.
    pub fn timeout_microseconds(&self) -> Result<u64> {
        let mut timeout = 0;
        if let Ok(ask) = TRITON.TRITONBACKEND_InferenceRequestTimeoutMicroseconds {
            // SAFETY: the request is live.
            unsafe { check(ask(self.raw, &mut timeout))? };
        }
        Ok(timeout)
    }

    /// The request's parameters. `/generate` also turns each field that is not an input into one.
    pub fn parameters(&self) -> Result<Map<String, Value>> {
        let (mut count, mut parameters) = (0, Map::new());
        if TRITON.TRITONBACKEND_RequestParameterCount.is_err() {
            return Ok(parameters);
        }
        // SAFETY: the request is live.
        unsafe { check(TRITON.TRITONBACKEND_RequestParameterCount(self.raw, &mut count))? };
        for index in 0..count {
            let (mut key, mut kind, mut value) = (null(), 0, null());
            // SAFETY: the request is live and owns the key, and the value is of the type in `kind`.
            unsafe {
                check(TRITON.TRITONBACKEND_RequestParameter(
                    self.raw, index, &mut key, &mut kind, &mut value,
                ))?;
                let value = match kind {
                    sys::TRITONSERVER_PARAMETER_STRING => owned_string(value.cast()).into(),
                    sys::TRITONSERVER_PARAMETER_INT => value.cast::<i64>().read().into(),
                    sys::TRITONSERVER_PARAMETER_BOOL => value.cast::<bool>().read().into(),
                    sys::TRITONSERVER_PARAMETER_DOUBLE => value.cast::<f64>().read().into(),
                    _ => Value::Null,
                };
                parameters.insert(owned_string(key), value);
            }
        }
        Ok(parameters)
    }

    /// Copies the inputs. The inner error is the client's mistake, and the outer one is Triton's
    /// failure.
    pub fn inputs(&self, specs: &[&'static TensorSpec]) -> Result<Result<Vec<WireTensor>, Error>> {
        let (mut count, mut total) = (0, 0u64);
        // SAFETY: the request is live.
        unsafe { check(TRITON.TRITONBACKEND_RequestInputCount(self.raw, &mut count))? };
        let mut tensors = Vec::new();
        for index in 0..count {
            let input = self.input(index)?;
            total = total.saturating_add(input.size);
            if total > MAX_INPUT_BYTES {
                let (name, limit) = (input.name, MAX_INPUT_BYTES >> 20);
                let problem = format!("with {name} they exceed the limit of {limit} MiB");
                return Ok(Err(Error::invalid("inputs", problem)));
            }
            let bytes = input.bytes()?;
            let Input { name, data_type, shape, .. } = input;
            tensors.push(WireTensor::received(specs, &name, &data_type, shape, bytes));
        }
        Ok(tensors.into_iter().collect())
    }

    fn input(&self, index: u32) -> Result<Input<'_>> {
        let (mut raw, mut name, mut shape) = (null_mut(), null(), null());
        let (mut data_type, mut rank, mut size, mut pieces) = (0, 0, 0, 0);
        // SAFETY: the request is live and owns the input, which owns its name and `rank` sizes.
        unsafe {
            check(TRITON.TRITONBACKEND_RequestInputByIndex(self.raw, index, &mut raw))?;
            check(TRITON.TRITONBACKEND_InputProperties(
                raw,
                &mut name,
                &mut data_type,
                &mut shape,
                &mut rank,
                &mut size,
                &mut pieces,
            ))?;
            Ok(Input {
                raw,
                name: owned_string(name),
                data_type: owned_string(TRITON.TRITONSERVER_DataTypeString(data_type)),
                shape: borrowed(shape, rank as usize).to_vec(),
                size,
                pieces,
                _request: self,
            })
        }
    }

    /// The outputs that the client named, or else all that the config declares.
    pub fn wanted_outputs(&self) -> Result<Vec<String>> {
        let mut count = 0;
        // SAFETY: the request is live, and owns the names.
        unsafe {
            check(TRITON.TRITONBACKEND_RequestOutputCount(self.raw, &mut count))?;
            let name = |index| {
                let mut name = null();
                check(TRITON.TRITONBACKEND_RequestOutputName(self.raw, index, &mut name))?;
                Ok(owned_string(name))
            };
            (0..count).map(name).collect()
        }
    }

    pub fn responses(&self) -> Result<Responses> {
        let mut factory = null_mut();
        // SAFETY: the request is live.
        unsafe { check(TRITON.TRITONBACKEND_ResponseFactoryNew(&mut factory, self.raw))? };
        Ok(Responses(factory))
    }

    /// Counts the request, from its arrival until now, as one execution of `rows` rows.
    pub fn report(&self, succeeded: bool, rows: usize) -> Result<()> {
        let (instance, start, end) = (self.instance.0, self.arrived_ns, monotonic_ns());
        // SAFETY: the request and its instance are live.
        unsafe {
            check(TRITON.TRITONBACKEND_ModelInstanceReportStatistics(
                instance, self.raw, succeeded, start, start, end, end,
            ))?;
            if succeeded {
                check(TRITON.TRITONBACKEND_ModelInstanceReportBatchStatistics(
                    instance,
                    rows as u64,
                    start,
                    start,
                    end,
                    end,
                ))?;
            }
        }
        Ok(())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let flags = sys::TRITONSERVER_REQUEST_RELEASE_ALL;
        // SAFETY: this is the only owner.
        if let Err(error) = unsafe { check(TRITON.TRITONBACKEND_RequestRelease(self.raw, flags)) } {
            log::error!("cannot release a request: {error}");
        }
    }
}

struct Input<'a> {
    raw: *mut sys::TRITONBACKEND_Input,
    name: String,
    data_type: String,
    shape: Vec<i64>,
    size: u64,
    pieces: u32,
    _request: &'a Request,
}

impl Input<'_> {
    fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.size as usize);
        for piece in 0..self.pieces {
            let (mut start, mut size) = (null(), 0);
            let (mut memory, mut device) = (sys::TRITONSERVER_MEMORY_CPU, 0);
            // SAFETY: the input lives as long as its request, and the piece is read only once it
            // is known to be in host memory.
            unsafe {
                check(TRITON.TRITONBACKEND_InputBuffer(
                    self.raw,
                    piece,
                    &mut start,
                    &mut size,
                    &mut memory,
                    &mut device,
                ))?;
                ensure!(memory != sys::TRITONSERVER_MEMORY_GPU, "{}: {NOT_ON_A_GPU}", self.name);
                bytes.extend_from_slice(borrowed(start.cast(), size as usize));
            }
        }
        Ok(bytes)
    }
}

const NOT_ON_A_GPU: &str = "must be in host memory, not in CUDA shared memory";

/// Makes one request's responses, and knows whether its client has gone.
pub struct Responses(*mut sys::TRITONBACKEND_ResponseFactory);

// SAFETY: a factory is made for use on other threads.
unsafe impl Send for Responses {}
// SAFETY: making a response only reads the factory, and its cancellation flag is atomic.
unsafe impl Sync for Responses {}

impl Responses {
    pub fn is_cancelled(&self) -> bool {
        let Ok(ask) = TRITON.TRITONBACKEND_ResponseFactoryIsCancelled else { return false };
        let mut cancelled = false;
        // SAFETY: the factory is live.
        unsafe { check(ask(self.0, &mut cancelled)) }.is_ok() && cancelled
    }

    pub fn start(&self) -> Result<Response> {
        let mut response = null_mut();
        // SAFETY: the factory is live.
        unsafe { check(TRITON.TRITONBACKEND_ResponseNewFromFactory(&mut response, self.0))? };
        Ok(Response(response))
    }
}

impl Drop for Responses {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        let _ = unsafe { check(TRITON.TRITONBACKEND_ResponseFactoryDelete(self.0)) };
    }
}

/// Triton's gRPC front end expects every response that is created to be sent, in order. So a
/// response that cannot be filled must be sent as an error, and not deleted.
#[must_use]
pub struct Response(*mut sys::TRITONBACKEND_Response);

impl Response {
    pub fn add(&mut self, tensor: &WireTensor) -> Result<()> {
        let (name, data_type) = (c_string(tensor.spec.name), c_string(tensor.data_type.name()));
        let (bytes, mut output, mut start) = (tensor.bytes(), null_mut(), null_mut());
        let (mut memory, mut device) = (sys::TRITONSERVER_MEMORY_CPU, 0);
        // SAFETY: the response is live and copies the name and shape. The buffer has the size that
        // was asked for, and is written only once it is known to be in host memory.
        unsafe {
            check(TRITON.TRITONBACKEND_ResponseOutput(
                self.0,
                &mut output,
                name.as_ptr(),
                TRITON.TRITONSERVER_StringToDataType(data_type.as_ptr()),
                tensor.shape.as_ptr(),
                tensor.shape.len() as u32,
            ))?;
            let size = bytes.len() as u64;
            check(TRITON.TRITONBACKEND_OutputBuffer(
                output,
                &mut start,
                size,
                &mut memory,
                &mut device,
            ))?;
            ensure!(memory != sys::TRITONSERVER_MEMORY_GPU, "{}: {NOT_ON_A_GPU}", tensor.spec.name);
            if size > 0 {
                ensure!(!start.is_null(), "Triton has no buffer for {}", tensor.spec.name);
                start.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            }
        }
        Ok(())
    }

    /// An error takes the place of any outputs, and ends the request as `last` does.
    pub fn send(self, last: bool, error: Option<TritonError>) -> Result<()> {
        let last = last || error.is_some();
        let flags = if last { sys::TRITONSERVER_RESPONSE_COMPLETE_FINAL } else { 0 };
        let status = error.as_ref().map_or(null_mut(), TritonError::as_ptr);
        // SAFETY: Triton takes the response, which is consumed here, and only reads the error.
        unsafe { check(TRITON.TRITONBACKEND_ResponseSend(self.0, flags, status)) }
    }
}

/// # Safety
/// Unless `length` is 0, `start` points to that many values that outlive the slice.
unsafe fn borrowed<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller vouches for `start`, except for an empty array, where Triton gives null.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

/// Reads the clock that Triton's statistics use.
fn monotonic_ns() -> u64 {
    os::monotonic_time().as_nanos() as u64
}
