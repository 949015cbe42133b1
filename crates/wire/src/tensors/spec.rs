//! How a model's config declares a tensor.

use wingbeat_core::Error;

/// An input or output, as a model's config declares it.
#[derive(Debug, PartialEq)]
pub struct TensorSpec {
    pub name: &'static str,
    pub data_type: DataType,
    /// The shape of one row; -1 is any size.
    pub dims: &'static [i64],
}

impl TensorSpec {
    pub fn invalid(&self, problem: impl Into<String>) -> Error {
        Error::invalid(self.name, problem)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataType {
    Bool,
    U32,
    U64,
    I32,
    I64,
    F32,
    /// Strings, each prefixed with its length.
    Bytes,
}

impl DataType {
    pub const ALL: [Self; 7] =
        [Self::Bool, Self::U32, Self::U64, Self::I32, Self::I64, Self::F32, Self::Bytes];

    /// The name in the KServe protocol.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "BOOL",
            Self::U32 => "UINT32",
            Self::U64 => "UINT64",
            Self::I32 => "INT32",
            Self::I64 => "INT64",
            Self::F32 => "FP32",
            Self::Bytes => "BYTES",
        }
    }

    /// Strings have no fixed size.
    pub(crate) fn size(self) -> Option<usize> {
        match self {
            Self::Bool => Some(1),
            Self::U32 | Self::I32 | Self::F32 => Some(4),
            Self::U64 | Self::I64 => Some(8),
            Self::Bytes => None,
        }
    }
}
