//! The configs of a Triton model repository, for the commands that write them and the backend that
//! loads them.

pub mod auto_complete;
pub mod config_file;
pub mod parameters;
pub mod text_models;

use serde_json::Value;
use wingbeat_model::triton_folder::{STREAMING_SUFFIX, UNARY_MODEL};
use wingbeat_wire::DataType;
use wingbeat_wire::schema::{self, TensorSpec};

const TEXT_MODEL: &str = "text";
const TEXT_SUFFIX: &str = "_text";

/// Each Wingbeat model is three models in Triton, which share one engine.
#[derive(Clone, Copy, PartialEq)]
pub enum Interface {
    /// Token ids in, and one response out.
    Unary,
    /// The same, with a response for each token. The proxy calls this one.
    Streaming,
    Text,
}

impl Interface {
    pub const ALL: [Self; 3] = [Self::Unary, Self::Streaming, Self::Text];

    /// The Triton model's name, given that of the unary model.
    pub fn name(self, unary: &str) -> String {
        match self {
            Self::Unary => unary.into(),
            Self::Streaming => format!("{unary}{STREAMING_SUFFIX}"),
            Self::Text if unary == UNARY_MODEL => TEXT_MODEL.into(),
            Self::Text => format!("{unary}{TEXT_SUFFIX}"),
        }
    }

    pub fn inputs(self) -> &'static [&'static TensorSpec] {
        if self == Self::Text { schema::text::INPUTS } else { schema::INPUTS }
    }

    pub fn outputs(self) -> &'static [&'static TensorSpec] {
        if self == Self::Text { schema::text::OUTPUTS } else { schema::OUTPUTS }
    }

    pub fn max_batch_size(self) -> usize {
        if self == Self::Text { 1 } else { schema::MAX_ROWS }
    }
}

/// The name of the unary model that belongs to a text model of this name.
fn unary_of_text_model(name: &str) -> Option<&str> {
    if name == TEXT_MODEL { Some(UNARY_MODEL) } else { name.strip_suffix(TEXT_SUFFIX) }
}

/// Whether the list `input` or `output` of a config in JSON has this tensor.
fn declares(list: &Value, spec: &TensorSpec) -> bool {
    list.as_array().into_iter().flatten().any(|tensor| tensor["name"] == spec.name)
}

/// A tensor's type, as a config spells it.
fn config_type(spec: &TensorSpec) -> String {
    match spec.data_type {
        DataType::Bytes => "TYPE_STRING".into(),
        other => format!("TYPE_{}", other.name()),
    }
}
