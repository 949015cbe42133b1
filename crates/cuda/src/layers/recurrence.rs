//! The states of recurrent layers, and the launches that run Gated DeltaNet over them.

use std::sync::Arc;

use anyhow::{Result, ensure};
use wingbeat_device::operations::LayerRecurrence;
use wingbeat_device::{StateCheck, States, Step};
use wingbeat_model::DeltaNetSpec;

use crate::Cuda;
use crate::driver::{Address, Gpu, Memory};
use crate::matmul::weights::{Buffer, Norm};
use crate::step::arguments::Recur;
use crate::step::queue::{Call, Queue};

/// These three are as in `kernels/recurrence.cuh`.
const RING: usize = 32;
const MOST_SIZE: usize = 128;
const THREADS: usize = 256;
/// The size of `Staged` in `kernels/recur.cu`.
const SHARED_BYTES: usize = 4 * 16 * (3 * MOST_SIZE + 2);
/// With a block for each head, this many sequences at a time fill a GPU.
const MOST_SEGMENTS: usize = 64;

/// The tokens that a journal can hold. Its ring buffer also keeps the convolution's last inputs.
pub fn journal(spec: &DeltaNetSpec) -> usize {
    RING - (spec.taps - 1)
}

/// The size of a state in one layer.
pub fn state_bytes(spec: &DeltaNetSpec) -> usize {
    matrix_bytes(spec) + journal_bytes(spec)
}

fn matrix_bytes(spec: &DeltaNetSpec) -> usize {
    4 * spec.key_size.next_multiple_of(8) * spec.value_width()
}

fn journal_bytes(spec: &DeltaNetSpec) -> usize {
    2 * RING * spec.journal_width()
}

pub fn check_sizes(spec: &DeltaNetSpec) -> Result<()> {
    let size = spec.key_size.max(spec.value_size);
    ensure!(
        size <= MOST_SIZE,
        "recurrent heads of size {size} are too large for a GPU; use --device cpu"
    );
    Ok(())
}

/// Each layer has the matrices of all states, and then their journals.
pub struct Recurrences {
    spec: DeltaNetSpec,
    count: usize,
    memory: Memory,
    pub check: StateCheck,
}

impl Recurrences {
    pub fn new(gpu: &Arc<Gpu>, spec: DeltaNetSpec, layers: usize, states: States) -> Result<Self> {
        check_sizes(&spec)?;
        let memory = Memory::new(gpu, layers * states.count * state_bytes(&spec))?;
        Ok(Self { spec, count: states.count, memory, check: StateCheck::new(states) })
    }

    /// The layer's index counts the recurrent layers alone.
    pub fn run(
        &self,
        queue: &mut Queue,
        step: (&Step, Address),
        layer: LayerRecurrence<Cuda>,
        input: &Buffer,
        out: &Buffer,
    ) {
        let (spec, weights, (step, step_buffer)) = (&self.spec, layer.weights, step);
        let matrices =
            self.memory.address() + (layer.index * self.count * state_bytes(spec)) as u64;
        let arguments = Recur {
            step_buffer,
            input: input.address(),
            output: out.address(),
            matrices,
            journals: matrices + (self.count * matrix_bytes(spec)) as u64,
            convolution: weights.convolution.address(),
            rates: weights.rates.address(),
            step_biases: weights.step_biases.address(),
            norm: Norm::argument(Some(&weights.norm)),
            input_stride: input.stride as i32,
            output_stride: out.stride as i32,
            key_heads: spec.key_heads as i32,
            value_heads: spec.value_heads as i32,
            key_size: spec.key_size as i32,
            value_size: spec.value_size as i32,
            taps: spec.taps as i32,
            is_tiled: spec.is_tiled.into(),
        };
        // A graph is replayed for any number of segments, so only the rows may decide the grid.
        let segments = step.rows().min(MOST_SEGMENTS);
        queue.push([segments, spec.value_heads, 1], SHARED_BYTES, Call::Recur(arguments));
        queue.push(
            [segments, spec.journal_width().div_ceil(THREADS), 1],
            0,
            Call::Journal(arguments),
        );
    }
}
