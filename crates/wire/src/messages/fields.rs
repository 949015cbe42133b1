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
    /// Only the proxy sets this. It then gets heartbeats, and is told which model answers.
    #[prost(string, optional, tag = "10")]
    pub proxy_release: Option<String>,
}

impl WingbeatFields {
    /// What the proxy sends with every call.
    pub fn from_proxy(tokenizers: &[u64]) -> Self {
        Self {
            tokenizers: tokenizers.into(),
            proxy_release: Some(RELEASE.into()),
            ..Self::default()
        }
    }

    /// Fails if they come from a proxy of another release than this backend.
    pub fn check_release(&self) -> Result<(), Error> {
        let other = self.proxy_release.as_ref().filter(|&release| release != RELEASE);
        other.map_or(Ok(()), |release| Err(release_mismatch(release, RELEASE)))
    }

    pub fn tensor(&self) -> WireTensor {
        WireTensor::scalar(WINGBEAT_FIELDS, self.encode_to_vec())
    }

    pub fn read(row: Row) -> Result<Self, Error> {
        let bytes: Vec<u8> = row.scalar(WINGBEAT_FIELDS)?.unwrap_or_default();
        Self::decode(&bytes[..]).map_err(|error| WINGBEAT_FIELDS.invalid(error.to_string()))
    }
}

/// Proxies before 0.3.0 do not send their release, but give all of their requests one id.
pub fn check_request_id(id: &str) -> Result<(), Error> {
    match id {
        "wingbeat-heartbeats" => Err(release_mismatch("0.2.0 or earlier", RELEASE)),
        _ => Ok(()),
    }
}

/// The error for a first response that does not name its model, as a backend before 0.3.0 sends.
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
