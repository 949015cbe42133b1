//! Weights and rows of activations in the GPU's memory.

use std::sync::Arc;

use anyhow::Result;
use wingbeat_device::operations::Precision;
use wingbeat_model::NormKind;

use super::packing::{Dimensions, Packing};
use super::record::{Record, STEP_INPUTS};
use crate::driver::{Address, Gpu, Memory};
use crate::step::arguments;
use crate::step::arguments::{Activation, Specialisation};

/// How much of a matrix is packed on the host before it is sent.
const STAGING_BYTES: usize = 64 << 20;
/// Less than this is not worth a thread.
const THREAD_BYTES: usize = 256 << 10;

/// Floats that may be absent, padded with zeros to a multiple of 8.
pub struct Vector(Option<Memory>);

impl Vector {
    pub fn load(gpu: &Arc<Gpu>, values: &[f32]) -> Result<Self> {
        let mut padded = values.to_vec();
        padded.resize(values.len().next_multiple_of(8), 0.0);
        Ok(Self((!values.is_empty()).then(|| Memory::holding(gpu, &padded)).transpose()?))
    }

    pub fn address(&self) -> Address {
        self.0.as_ref().map_or(0, Memory::address)
    }
}

pub struct Matrix {
    records: Memory,
    coding: arguments::Coding,
    pub specialisation: Specialisation,
    /// The input that each of its columns takes, if they are not in order.
    pub order: Option<Memory>,
    pub bias: Vector,
    pub dimensions: Dimensions,
    /// These two count within one block of the matrix, such as one expert.
    pub inputs: usize,
    pub outputs: usize,
    pub activation: Activation,
    pub gated: bool,
}

impl Matrix {
    /// Packs the matrix into `staging` on `threads` threads, a part at a time, and uploads it.
    pub fn load(
        gpu: &Arc<Gpu>,
        packing: Packing,
        threads: usize,
        staging: &mut Vec<u8>,
    ) -> Result<Self> {
        let (bytes, tile_bytes) = (packing.bytes(), packing.tile_bytes());
        let records = Memory::new(gpu, bytes)?;
        let at_once = STAGING_BYTES.next_multiple_of(tile_bytes);
        staging.resize(staging.len().max(at_once.min(bytes)), 0);
        for start in (0..bytes).step_by(at_once) {
            let staged = &mut staging[..at_once.min(bytes - start)];
            let share = (staged.len() / threads).max(THREAD_BYTES).div_ceil(tile_bytes);
            std::thread::scope(|scope| {
                let firsts = (start / tile_bytes..).step_by(share);
                let parts = firsts.zip(staged.chunks_mut(share * tile_bytes));
                let running: Vec<_> = parts
                    .map(|(first, out)| scope.spawn(move || packing.write_tiles(first, out)))
                    .collect();
                running.into_iter().try_for_each(|thread| {
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
            })?;
            records.write(start, staged)?;
        }
        let (linear, order) =
            (packing.linear, packing.linear.coded().and_then(|coded| coded.order));
        Ok(Self {
            records,
            coding: packing.coding.map(|coding| Record(coding).argument()).unwrap_or_default(),
            specialisation: packing
                .coding
                .map(|coding| Record(coding).specialisation())
                .unwrap_or_default(),
            order: order.map(|order| Memory::holding(gpu, &order)).transpose()?,
            bias: Vector::load(gpu, &packing.bias().unwrap_or_default())?,
            dimensions: packing.dimensions(),
            inputs: linear.inputs(),
            outputs: linear.outputs(),
            activation: match linear.activation {
                None => Activation::Identity,
                Some(wingbeat_model::Activation::Silu) => Activation::Silu,
                Some(wingbeat_model::Activation::Gelu) => Activation::Gelu,
                Some(wingbeat_model::Activation::GeluTanh) => Activation::GeluTanh,
                Some(wingbeat_model::Activation::ClampedSwiglu) => Activation::ClampedSwiglu,
            },
            gated: linear.gated,
        })
    }

    pub fn bytes(&self) -> usize {
        let Dimensions { blocks, tiles, steps, record_bytes, .. } = self.dimensions;
        blocks * tiles * steps * record_bytes
    }

    pub fn weights(&self) -> arguments::Weights {
        let (tiles, steps) = (self.dimensions.tiles as i32, self.dimensions.steps as i32);
        arguments::Weights { records: self.records.address(), tiles, steps, coding: self.coding }
    }

    pub fn table(&self) -> arguments::Table {
        arguments::Table { weights: self.weights(), format: self.dimensions.format as i32 }
    }
}

pub struct Norm {
    weight: Vector,
    bias: Vector,
    size: usize,
    kind: NormKind,
    epsilon: f32,
}

impl Norm {
    pub fn load(gpu: &Arc<Gpu>, norm: &wingbeat_model::Norm) -> Result<Self> {
        Ok(Self {
            weight: Vector::load(gpu, &norm.weight)?,
            bias: Vector::load(gpu, norm.bias.as_deref().unwrap_or_default())?,
            size: norm.weight.len(),
            kind: norm.kind,
            epsilon: norm.epsilon,
        })
    }

    pub fn argument(norm: Option<&Self>) -> arguments::Norm {
        norm.map_or_else(Default::default, |norm| arguments::Norm {
            weight: norm.weight.address(),
            bias: norm.bias.address(),
            size: norm.size as i32,
            centred: (norm.kind == NormKind::Layer).into(),
            epsilon: norm.epsilon,
        })
    }
}

/// Rows of activations. What lies between a row's width and its stride is undefined.
pub struct Buffer {
    memory: Memory,
    pub width: usize,
    pub stride: usize,
    pub precision: Precision,
}

impl Buffer {
    pub fn new(gpu: &Arc<Gpu>, rows: usize, width: usize, precision: Precision) -> Result<Self> {
        let stride = width.next_multiple_of(STEP_INPUTS);
        let bytes = rows * stride * if precision == Precision::Full { 4 } else { 2 };
        Ok(Self { memory: Memory::new(gpu, bytes)?, width, stride, precision })
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn address(&self) -> Address {
        self.memory.address()
    }
}
