//! The tensor interface, for the backend and for the proxy's client. It calls nothing in Triton.

mod messages;
mod tensors;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use messages::call::{
    Call, Failure, MAX_INPUT_BYTES, Response, ResponseBuilder, cancellation, ending_in, probe,
};
pub use messages::{event, fields, probe, request};
pub use tensors::port::DataType;
pub use tensors::schema;
pub use tensors::tensor::WireTensor;

/// This parameter marks a stream's responses once its model takes no more requests. A client must
/// then send nothing more on that stream: Triton aborts if its refusal meets a response.
pub const DRAINING: &str = "wingbeat_draining";
/// A streamed request with this id gets heartbeats, which are responses with no outputs, from when
/// it is taken until it ends. It is not an input, which stored configs would lack, nor a request
/// parameter, which older releases of Triton lack.
pub const WITH_HEARTBEATS: &str = "wingbeat-heartbeats";
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// This parameter holds the model's identity as JSON. It is on the answer to a probe, and on the
/// first response to a request with heartbeats, so that its client knows which model is answering.
pub const MODEL_IDENTITY: &str = "wingbeat_model";
