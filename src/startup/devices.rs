//! Chooses between the CPU and CUDA. Nothing in `crates/` has to know both.

use std::sync::OnceLock;

use anyhow::Result;
use wingbeat_device::conformance::Case;
use wingbeat_device::{DeviceSettings, Gpus, Kind, Runner};
use wingbeat_model::{Dtype, Model};

/// A GPU if there is one that this build can use, and otherwise the CPU.
pub fn best() -> Kind {
    static BEST: OnceLock<Kind> = OnceLock::new();
    *BEST.get_or_init(|| wingbeat_cuda::first_usable().map(Gpus::one).map_or(Kind::Cpu, Kind::Cuda))
}

pub fn computes_in(kind: Kind, dtype: Dtype) -> bool {
    match kind {
        Kind::Cpu => true,
        Kind::Cuda(gpus) => wingbeat_cuda::computes_in(gpus, dtype),
    }
}

/// In bytes, if it is known.
pub fn free_memory(kind: Kind) -> Result<Option<usize>> {
    match kind {
        Kind::Cpu => Ok(wingbeat_system::os::available_memory()),
        Kind::Cuda(gpus) => wingbeat_cuda::free_memory(gpus).map(Some),
    }
}

/// These GPUs and as many others as it takes to have `bytes` free, if the machine has them.
pub fn extended_to(kind: Kind, bytes: usize) -> Option<Gpus> {
    match kind {
        Kind::Cpu => None,
        Kind::Cuda(gpus) => wingbeat_cuda::extended_to(gpus, bytes),
    }
}

pub fn open(kind: Kind, model: &Model, settings: &DeviceSettings) -> Result<Box<dyn Runner>> {
    match kind {
        Kind::Cpu => wingbeat_cpu::open(model, settings),
        Kind::Cuda(gpus) => wingbeat_cuda::open(gpus, model, settings),
    }
}

/// As [`open`], but a GPU must first pass a quick check.
pub fn open_checked(
    kind: Kind,
    model: &Model,
    settings: &DeviceSettings,
) -> Result<Box<dyn Runner>> {
    match kind {
        Kind::Cpu => wingbeat_cpu::open(model, settings),
        Kind::Cuda(gpus) => wingbeat_cuda::open_checked(gpus, model, settings),
    }
}

/// What `wingbeat check` runs on this device.
pub fn conformance_cases(kind: Kind) -> Vec<Case> {
    match kind {
        Kind::Cpu => wingbeat_cpu::conformance_cases(),
        Kind::Cuda(gpus) => wingbeat_cuda::conformance_cases(gpus),
    }
}
