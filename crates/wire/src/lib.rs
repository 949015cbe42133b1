//! The tensors that the backend and its clients exchange. This crate calls nothing in Triton.

mod messages;
mod tensors;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use messages::call::{
    Call, Failure, MAX_INPUT_BYTES, Response, ResponseBuilder, cancellation, ending_in, probe,
};
pub use messages::reply::{ModelInfo, Reply};
pub use messages::{fields, request, text};
pub use tensors::schema;
pub use tensors::spec::DataType;
pub use tensors::tensor::WireTensor;

/// The backend sends each of the proxy's requests an empty [`Reply`] this often, until it ends.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);

/// A request with this parameter is a health check: it generates nothing, and fails if the engine
/// could not serve. It is a parameter so that a balancer can send it as plain JSON to `/generate`.
pub const HEALTH_CHECK: &str = "wingbeat_check";
