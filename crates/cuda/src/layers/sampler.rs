//! Lists the launches that pick tokens from logits.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use wingbeat_device::operations::Precision;

use crate::driver::{Address, Gpu, Memory};
use crate::matmul::weights::Buffer;
use crate::step::arguments;
use crate::step::buffer::{Addresses, PICKED_WORDS, REQUEST_WORDS};
use crate::step::queue::{Call, Queue};
use crate::step::tuning::Tuning;

const MOST_SLICES: usize = 16;
/// Fewer tokens than this are not worth a block.
const LEAST_SLICE_TOKENS: usize = 2048;
/// At least the size of `SampleMemory` in `kernels/sample.cuh`.
const SHARED_BYTES: usize = 20 << 10;
/// The size of `Findings` in the same file.
const FINDINGS_BYTES: usize = 2688;
/// `SHORTLIST` logits.
const LIST_BYTES: usize = 4 * 4096;

pub struct Sampler {
    /// Samples are cut into slices only while that makes no more blocks than this.
    most_blocks: usize,
    /// Logits after their penalties.
    adjusted: Buffer,
    findings: Memory,
    lists: Memory,
    counters: Memory,
}

impl Sampler {
    /// For up to this many `samples` at once.
    pub fn new(gpu: &Arc<Gpu>, tuning: Tuning, samples: usize, vocabulary: usize) -> Result<Self> {
        let most_blocks = tuning.sample_blocks * gpu.properties.multiprocessors / 100;
        let blocks = most_blocks.clamp(samples, samples * MOST_SLICES);
        Ok(Self {
            most_blocks,
            adjusted: Buffer::new(gpu, samples, vocabulary, Precision::Full)?,
            findings: Memory::new(gpu, samples * FINDINGS_BYTES)?,
            lists: Memory::new(gpu, blocks * LIST_BYTES)?,
            counters: Memory::zeroed(gpu, 4 * samples)?,
        })
    }

    pub fn sample(
        &self,
        queue: &mut Queue,
        step: &Addresses,
        samples: Range<usize>,
        logits: &Buffer,
        results: Address,
    ) {
        let arguments = arguments::Sample {
            step_buffer: step.start,
            requests: step.requests + (4 * REQUEST_WORDS * samples.start) as u64,
            logits: logits.address(),
            adjusted: self.adjusted.address(),
            picks: results + (4 * PICKED_WORDS * samples.start) as u64,
            results,
            findings: self.findings.address(),
            lists: self.lists.address(),
            counters: self.counters.address(),
            stride: logits.stride as i32,
            vocabulary: logits.width as i32,
        };
        let wanted = (self.most_blocks / samples.len()).min(logits.width / LEAST_SLICE_TOKENS);
        let slices = 1 << wanted.clamp(1, MOST_SLICES).ilog2();
        let grid = [samples.len(), slices, 1];
        if slices > 1 {
            queue.push(grid, SHARED_BYTES, Call::Scan(arguments));
        }
        queue.push(grid, SHARED_BYTES, Call::Sample(arguments));
    }
}
