//! The protobuf message in the input `wingbeat_fields`. A new field of a request goes here, because
//! a new tensor would have to be added to every stored config.

use prost::Message;
use wingbeat_core::Error;

use crate::tensors::schema::WINGBEAT_FIELDS;
use crate::tensors::tensor::{Row, WireTensor};

const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Field 1 was used by release 0.2.0, so its number must not be used again.
#[derive(Clone, PartialEq, Message)]
pub struct WingbeatFields {
    /// The fingerprints of the tokenizers that the client's ids are valid for. Empty means unknown.
    #[prost(fixed64, repeated, tag = "2")]
    pub tokenizers: Vec<u64>,
    #[prost(bool, tag = "3")]
    pub is_editor: bool,
    #[prost(uint32, tag = "4")]
    pub priority: u32,
    #[prost(fixed64, tag = "5")]
    pub group: u64,
    #[prost(uint32, repeated, tag = "6")]
    pub prediction: Vec<u32>,
    /// A list of grammars, in the JSON that `llguidance` reads. Empty means none.
    #[prost(string, tag = "7")]
    pub grammar: String,
    /// The fingerprint of the vocabulary that the client decodes the output with, or 0 for any.
    #[prost(fixed64, tag = "8")]
    pub vocabulary: u64,
    #[prost(fixed64, tag = "9")]
    pub sender: u64,
    #[prost(message, optional, tag = "10")]
    pub proxy: Option<ProxyFields>,
}

/// Only the proxy sends these. Its calls are answered with a [`Reply`](crate::Reply) in place of
/// FasterTransformer's outputs. Both may change with any release, except for `release` itself.
#[derive(Clone, PartialEq, Message)]
pub struct ProxyFields {
    #[prost(string, tag = "1")]
    pub release: String,
    /// A random number that names the request, so that another call can cancel it.
    #[prost(fixed64, tag = "2")]
    pub ticket: u64,
    /// If set, this call generates nothing, and cancels the request that has `ticket`.
    #[prost(bool, tag = "3")]
    pub cancels: bool,
    #[prost(uint32, optional, tag = "4")]
    pub logprobs: Option<u32>,
    #[prost(uint32, optional, tag = "5")]
    pub prompt_logprobs: Option<u32>,
}

impl WingbeatFields {
    pub fn tensor(&self) -> WireTensor {
        WireTensor::scalar(WINGBEAT_FIELDS, self.encode_to_vec())
    }

    pub fn read(row: Row) -> Result<Self, Error> {
        let bytes: Vec<u8> = row.scalar(WINGBEAT_FIELDS)?.unwrap_or_default();
        Self::decode(&bytes[..]).map_err(|error| WINGBEAT_FIELDS.invalid(error.to_string()))
    }
}

impl ProxyFields {
    pub fn new(ticket: u64) -> Self {
        Self { release: RELEASE.into(), ticket, ..Self::default() }
    }

    /// Fails unless the proxy is from the same release as this backend.
    pub fn check_release(&self) -> Result<(), Error> {
        if self.release == RELEASE {
            return Ok(());
        }
        // Proxies before 0.3.0 do not send their release.
        let proxy = if self.release.is_empty() { "0.2.0 or earlier" } else { &self.release };
        Err(release_mismatch(proxy, RELEASE))
    }
}

/// The error for a response that has no reply in it, as a backend before 0.3.0 sends.
pub fn earlier_backend() -> Error {
    release_mismatch(RELEASE, "0.2.0 or earlier")
}

fn release_mismatch(proxy: &str, backend: &str) -> Error {
    let numbers = |release: &str| -> Vec<u64> {
        release.split(['.', '-', ' ']).map_while(|part| part.parse().ok()).collect()
    };
    let older = if numbers(proxy) < numbers(backend) { "proxy" } else { "backend" };
    Error::Unavailable(format!(
        "the proxy is Wingbeat {proxy:.32} and Triton's backend is {backend}, but they must be the \
         same release; upgrade the {older}"
    ))
}

/// Fails if both sides know their tokenizers, and the model's is none of the client's.
pub fn check_tokenizer(model: Option<u64>, client: &[u64]) -> Result<(), Error> {
    if client.is_empty() || model.is_none_or(|model| client.contains(&model)) {
        return Ok(());
    }
    let problem = "Triton's model has another tokenizer than the proxy's, so their token ids \
                   differ; give the proxy the same --model as Triton";
    Err(Error::Unavailable(problem.into()))
}
