//! The tensor interface, for the backend and for the proxy's client. It calls nothing in Triton.

mod call;
mod completions;
pub mod event;
pub mod fields;
mod port;
pub mod probe;
pub mod request;
pub mod schema;
mod tensor;
#[cfg(test)]
mod tests;
mod words;

use std::time::Duration;

pub use call::{
    Call, Failure, MAX_INPUT_BYTES, Response, ResponseBuilder, cancellation, ending_in, probe,
};
pub use port::DataType;
pub use tensor::WireTensor;

/// The model that answers each request once, under the name that FauxPilot asks for.
pub const UNARY_MODEL: &str = "fastertransformer";
/// The model that streams, which the proxy uses.
pub const STREAMING_MODEL: &str = "fastertransformer_stream";
/// Each further model of a repository has the same pair, under its own name.
pub const STREAMING_SUFFIX: &str = "_stream";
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

/// A model's name as a Triton repository can hold it, which is as the name of a folder.
pub fn triton_name(name: &str) -> String {
    name.replace(['/', ':'], "-")
}
