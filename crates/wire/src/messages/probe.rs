//! What the answer to a probe says beside its `bounds`.

use serde::{Deserialize, Serialize};
use wingbeat_core::Error;

/// This response parameter holds a [`BackendInfo`] as JSON. Unlike an output, it needs no line in
/// a config, and clients that do not know it pass over it.
pub const BACKEND_INFO: &str = "wingbeat_backend";

/// The default describes the first release's backend, which does not send this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BackendInfo {
    /// The default of `--editor-context` for the backend's device and model.
    pub editor_context: Option<usize>,
    /// The fingerprint of the model's tokenizer, if it has one.
    pub tokenizer: Option<u64>,
    /// The newest version of `wingbeat_fields` that the backend knows.
    pub fields_version: u32,
    /// Whether the model's config declares that input.
    pub takes_fields: bool,
}

/// Fails if the model's tokenizer is known, and is none of those that its client is known to use.
pub fn check_tokenizer(model: Option<u64>, client: &[u64]) -> Result<(), Error> {
    if client.is_empty() || model.is_none_or(|model| client.contains(&model)) {
        return Ok(());
    }
    let problem = "Triton's model has another tokenizer than the proxy's, so their token ids \
                   differ; give the proxy the same --model as Triton";
    Err(Error::Unavailable(problem.into()))
}
