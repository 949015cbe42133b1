//! One response to a probe, or to a request that asked for events.

use prost::Message;
use wingbeat_core::{Bounds, Error, Event};

use super::event;
use crate::tensors::schema::{BOUNDS, CACHED_TOKENS, WINGBEAT_REPLY};
use crate::tensors::tensor::{Row, WireTensor};

/// An empty reply is a heartbeat.
#[derive(Default)]
pub struct Reply {
    /// Only the proxy gets this, in the first reply of each call.
    pub model: Option<ModelInfo>,
    /// The answer to a probe, if the engine is healthy. Otherwise the event has the error.
    pub bounds: Option<Bounds>,
    pub event: Option<Event>,
}

/// The protobuf message in the output `wingbeat_reply`.
#[derive(Clone, PartialEq, Message)]
pub struct ModelInfo {
    /// As JSON.
    #[prost(string, tag = "1")]
    pub identity: String,
    /// The default of `--editor-context` for the backend's device and model.
    #[prost(uint64, tag = "2")]
    pub editor_context: u64,
}

impl Reply {
    pub fn of(event: Event) -> Self {
        Self { event: Some(event), ..Self::default() }
    }

    pub fn outputs(self) -> Vec<WireTensor> {
        let mut outputs = self.event.map(event::encode).unwrap_or_default();
        outputs.extend(self.bounds.map(|Bounds { vocab_size, context_length }| {
            WireTensor::list(BOUNDS, [vocab_size as u32, context_length as u32])
        }));
        outputs.extend(
            self.model.map(|model| WireTensor::scalar(WINGBEAT_REPLY, model.encode_to_vec())),
        );
        outputs
    }

    pub fn read(outputs: &[WireTensor]) -> Result<Self, Error> {
        let Some(row) = Row::all(outputs)?.next() else { return Ok(Self::default()) };
        let model = row.scalar::<Vec<u8>>(WINGBEAT_REPLY)?.map(|bytes| {
            ModelInfo::decode(&bytes[..]).map_err(|error| WINGBEAT_REPLY.invalid(error.to_string()))
        });
        let bounds = match row.list::<u32>(BOUNDS)?.as_deref() {
            Some(&[vocab, context]) => {
                Some(Bounds { vocab_size: vocab as usize, context_length: context as usize })
            }
            _ => None,
        };
        // Every event has this output.
        let event = row.tensor(CACHED_TOKENS).map(|_| event::decode(row));
        Ok(Self { model: model.transpose()?, bounds, event: event.transpose()? })
    }
}
