//! The protobuf message in the input `wingbeat_fields`. New fields go here and need no new tensor,
//! which every stored config would lack.

use prost::Message;
use wingbeat_core::Error;

use super::probe::BackendInfo;
use crate::tensors::schema::WINGBEAT_FIELDS;
use crate::tensors::tensor::{Row, WireTensor};

/// This rises with each field that changes an answer. A request that uses such a field puts that
/// number in `needs_version`, so that an older backend refuses it and does not ignore the field.
pub const VERSION: u32 = 2;
/// The version that brought `grammar`.
pub const WITH_GRAMMARS: u32 = 2;

/// Tells the user how a stored config comes to declare the input.
pub const HOW_TO_UPGRADE: &str =
    "run `wingbeat init --upgrade` on its model repository, and restart Triton";

#[derive(Clone, PartialEq, Message)]
pub struct OwnFields {
    /// The oldest backend that may serve the request. With 0, the whole message may be left out.
    #[prost(uint32, tag = "1")]
    pub needs_version: u32,
    /// The ids are those of one of the tokenizers with these fingerprints. Empty means unknown.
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
    /// The fingerprint of the spellings that the client reads the output with, or 0 for any.
    #[prost(fixed64, tag = "8")]
    pub vocabulary: u64,
    #[prost(fixed64, tag = "9")]
    pub sender: u64,
}

impl OwnFields {
    /// Gives no tensor if `backend` cannot take one and the request can do without.
    pub fn write(&self, backend: &BackendInfo) -> Result<Option<WireTensor>, Error> {
        self.check_version(backend.fields_version)?;
        if backend.takes_fields {
            return Ok(Some(WireTensor::scalar(WINGBEAT_FIELDS, self.encode_to_vec())));
        }
        if self.needs_version == 0 {
            return Ok(None);
        }
        Err(Error::Unavailable(format!(
            "this request needs the input {}, which Triton's config lacks; {HOW_TO_UPGRADE}",
            WINGBEAT_FIELDS.name
        )))
    }

    pub fn read(row: Row) -> Result<Self, Error> {
        let bytes: Vec<u8> = row.scalar(WINGBEAT_FIELDS)?.unwrap_or_default();
        let fields =
            Self::decode(&bytes[..]).map_err(|error| WINGBEAT_FIELDS.invalid(error.to_string()))?;
        fields.check_version(VERSION).map(|()| fields)
    }

    fn check_version(&self, available: u32) -> Result<(), Error> {
        if self.needs_version <= available {
            return Ok(());
        }
        Err(Error::Unavailable(format!(
            "this request needs version {} of {}, and Triton's backend has version {available}; \
             install the backend of a newer Wingbeat",
            self.needs_version, WINGBEAT_FIELDS.name
        )))
    }
}
