//! Runs steps. The decoder is written once over [`operations::Device`], which each device and the
//! plain reference implement; the engine sees only a [`Runner`].

pub mod conformance;
mod forward;
pub mod quantize;
pub mod reference;
mod resources;
mod step;

use anyhow::Result;
pub use forward::{decoder, operations, part, routing};
pub use resources::gpus::Gpus;
pub use resources::pools::{Pool, Windows};
pub use resources::sharing::{DevicePriority, DeviceShare};
pub use resources::{cache_size, pools, sharing};
pub use step::states::{Recurrence, Save, StateCheck, States};
pub use step::{
    Adjustment, Draw, Outcome, Override, PageCopy, Pick, Picked, Report, Sample, Segment, Step,
    Token, masked_tokens, sampling, write_mask,
};
use wingbeat_model::Dtype;
use wingbeat_model::coding::Levels;

/// For weights with these levels, the largest integer that a device rounds activations to, if it
/// rounds them. Checks have the reference round in the same way.
pub type ActivationRounding = fn(Levels) -> Option<i16>;
pub const NO_ROUNDING: ActivationRounding = |_| None;

/// A model on a device.
pub trait Runner: Send {
    fn describe(&self) -> String;
    fn capacity(&self) -> Capacity;
    fn activation_rounding(&self) -> ActivationRounding {
        NO_ROUNDING
    }
    /// At most two steps may be launched and not yet collected.
    fn launch(&mut self, step: &Step) -> Result<()>;
    /// Waits for the oldest of them. After an error from either call the device is lost.
    fn collect(&mut self, outcome: &mut Outcome) -> Result<()>;
    /// Returns the KV cache's memory to the system, if the device can. No step may be in flight.
    /// The runner stays usable, but the cache's contents are lost, even after an error.
    fn release_cache(&mut self) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub page_tokens: usize,
    pub pages: usize,
    /// Without these, the layers with a window lie in the pages that the others do.
    pub windows: Option<Windows>,
    /// Only a model with recurrent layers has these.
    pub states: Option<States>,
    /// The most rows in a step.
    pub max_rows: usize,
    /// About how many rows take as long to compute as the weights take to read.
    /// Up to here an extra row is nearly free.
    pub cheap_rows: usize,
    /// Whether `launch` returns before the step is done.
    pub asynchronous: bool,
}

impl Capacity {
    /// How many page numbers every pool has.
    pub fn common_pages(self) -> usize {
        self.windows.map_or(self.pages, |windows| windows.pages.min(self.pages))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Cpu,
    Cuda(Gpus),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    Int8,
    Int4,
}

/// `None` leaves the choice to the device.
#[derive(Clone, Debug, Default)]
pub struct DeviceSettings {
    pub dtype: Option<Dtype>,
    pub quantization: Option<Quantization>,
    pub threads: Option<usize>,
    pub cache_bytes: Option<usize>,
    pub max_rows: Option<usize>,
    pub device_share: DeviceShare,
}
