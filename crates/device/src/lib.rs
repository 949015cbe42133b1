//! Runs steps on a device. The decoder is written once, over the [`operations::Device`] trait that
//! the CPU, CUDA and the reference implement. The engine sees only a [`Runner`].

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

/// Given a weight format, returns the largest integer that a device quantises activations to, or
/// `None` if it keeps them as floats. Checks use it to make the reference round in the same way.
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
    /// Waits for the oldest launched step. After an error from `launch` or `collect`, the device is
    /// lost.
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
    /// The separate pool for sliding-window layers. If this is `None`, they use the ordinary pages.
    pub windows: Option<Windows>,
    /// Only a model with recurrent layers has these.
    pub states: Option<States>,
    /// The most rows in a step.
    pub max_rows: usize,
    /// About how many rows take as long to compute as the weights take to read. Up to this many, a
    /// step is memory-bound and an extra row is nearly free.
    pub cheap_rows: usize,
    /// Whether `launch` returns before the step is done.
    pub asynchronous: bool,
    /// Speculation stops while more sequences than this are decoding. On an asynchronous device, a
    /// step with draft tokens keeps the next step from being launched early, which slows them all.
    pub draft_sequences: usize,
}

impl Capacity {
    /// The number of page ids that are valid in both paged pools.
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
