//! Runs steps. The decoder is written once over [`operations::Device`], which each device and the
//! plain reference implement; the engine sees only a [`Runner`].

mod cache_size;
pub mod conformance;
pub mod cpu;
pub mod cuda;
mod decoder;
mod gpus;
mod operations;
mod part;
mod pools;
pub mod quantize;
pub mod reference;
mod routing;
pub mod sampling;
mod sharing;
mod states;
mod step;

use std::sync::OnceLock;

use anyhow::Result;

pub use gpus::Gpus;
pub use pools::{Pool, Windows};
pub use sharing::{Seat, Urgency};
pub use states::{Recurrence, Save, StateCheck, States};
pub use step::{
    Adjustment, Draw, Outcome, Override, PageCopy, Pick, Picked, Report, Sample, Segment, Step,
    Token, masked_tokens, write_mask,
};

use crate::model::coding::Levels;
use crate::model::{Dtype, Model};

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
    pub seat: Seat,
}

impl Kind {
    /// A GPU if there is one that this build can use.
    pub fn best() -> Self {
        static BEST: OnceLock<Kind> = OnceLock::new();
        *BEST.get_or_init(|| cuda::first_usable().map(Gpus::one).map_or(Self::Cpu, Self::Cuda))
    }

    pub fn computes_in(self, dtype: Dtype) -> bool {
        match (self, dtype) {
            (Self::Cuda(_), Dtype::F32) => false,
            (Self::Cuda(gpus), Dtype::Bf16) => !cuda::lacks_bf16(gpus),
            _ => true,
        }
    }

    /// Attention reads a context in splits of this many positions, and merges their results.
    pub fn attention_split(self) -> usize {
        match self {
            Self::Cpu => cpu::SPLIT,
            Self::Cuda(_) => cuda::SPLIT,
        }
    }

    /// In bytes, if it is known.
    pub fn free_memory(self) -> Result<Option<usize>> {
        match self {
            Self::Cpu => Ok(cpu::available_memory()),
            Self::Cuda(gpus) => cuda::free_memory(gpus).map(Some),
        }
    }

    /// These GPUs and as many others as it takes to have so many bytes free, if the machine has them.
    pub fn extended_to(self, bytes: usize) -> Option<Gpus> {
        match self {
            Self::Cpu => None,
            Self::Cuda(gpus) => cuda::extended_to(gpus, bytes),
        }
    }
}

pub fn open(kind: Kind, model: &Model, settings: &DeviceSettings) -> Result<Box<dyn Runner>> {
    match kind {
        Kind::Cpu => cpu::open(model, settings),
        Kind::Cuda(gpus) => cuda::open(gpus, model, settings),
    }
}

/// As [`open`], but a GPU must first pass a quick check, and loses the features that fail it.
pub fn open_checked(
    kind: Kind,
    model: &Model,
    settings: &DeviceSettings,
) -> Result<Box<dyn Runner>> {
    match kind {
        Kind::Cpu => cpu::open(model, settings),
        Kind::Cuda(gpus) => cuda::open_checked(gpus, model, settings),
    }
}
