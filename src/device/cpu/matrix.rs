//! A linear layer's weights as panels.

use std::sync::{Arc, OnceLock};

use half::f16;

use super::host::Lead;
use super::layout::{Panels, Partition};
use super::memory::Region;
use super::prefetch::{Ahead, Jump};
use super::thread_pool::share_of;
use crate::model::Activation;

/// The columns that a task takes: a whole number of panels on every instruction set.
/// In a gated matrix, the first half of a strip is gates and the second their partners.
pub const STRIP: usize = 32;

pub struct Matrix {
    pub panels: Panels,
    pub blocks: usize,
    /// Of one block.
    pub outputs: usize,
    pub strips: Strips,
    pub gated: bool,
    pub activation: Option<Activation>,
    /// In the strips' order.
    pub bias: Option<Vec<f32>>,
    pub memory: Arc<Memory>,
    /// In `memory.scales`.
    pub first_scale: usize,
    /// The matrix loaded next, which as a rule runs next.
    pub successor: Arc<OnceLock<Strips>>,
}

/// Shared by all of a model's matrices.
pub struct Memory {
    pub lead: Lead,
    pub panels: Region,
    pub scales: Region,
}

/// Where a matrix lies in its first stream.
#[derive(Clone, Copy)]
pub struct Strips {
    pub start: usize,
    pub stride: usize,
    /// In one block.
    pub count: usize,
}

impl Matrix {
    /// The operations and bytes that it takes to put `rows` rows, in all, through `blocks` blocks.
    pub fn cost(&self, rows: usize, blocks: usize) -> (usize, usize) {
        let Panels { format, depth, .. } = self.panels;
        let columns = self.outputs * if self.gated { 2 } else { 1 };
        let strip_bytes = format.bytes(depth, STRIP) + 2 * self.scales_per_strip();
        (2 * rows * depth * columns, blocks * self.strips.count * strip_bytes)
    }

    fn scales_per_strip(&self) -> usize {
        STRIP * self.panels.format.scales(self.panels.depth)
    }

    /// Where a strip's panels start, in bytes, and where its scales do.
    fn locate(&self, block: usize, strip: usize) -> (usize, usize) {
        assert!(block < self.blocks && strip < self.strips.count);
        let index = block * self.strips.count + strip;
        (
            self.strips.start + index * self.strips.stride,
            self.first_scale + index * self.scales_per_strip(),
        )
    }

    pub fn strip_at(&self, block: usize, strip: usize) -> (*mut u8, *mut f16) {
        let (start, scale) = self.locate(block, strip);
        (
            self.memory.panels.pointer(start..start + self.strips.stride),
            self.memory.scales.pointer(2 * scale..2 * (scale + self.scales_per_strip())).cast(),
        )
    }

    /// Where a strip starts, to give to [`Matrix::ahead`].
    pub fn start_of(&self, block: usize, strip: usize) -> usize {
        self.locate(block, strip).0
    }

    /// Where a thread will likely start on the next matrix.
    pub fn start_after(&self, thread: usize, threads: usize) -> usize {
        let next = self.successor.get().unwrap_or(&self.strips);
        next.start + share_of(next.count, thread, threads).start * next.stride
    }

    /// What to fetch while `tiling` passes the strip at `start`, if `next` comes after it.
    pub fn ahead(&self, start: usize, next: usize, tiling: Partition) -> Ahead {
        let lead = self.memory.lead.bytes(tiling.rows(0).len());
        let (base, len) = (self.memory.panels.pointer(0..0).addr(), self.strips.stride);
        let streams = |from| Ahead::strided(base + from, self.panels.strides.word, len);
        if tiling.count > 1 || len <= lead {
            return streams(next);
        }
        streams(start + lead)
            .with(Jump { at: len - lead, by: next as isize - (start + len) as isize })
    }

    /// Adds one row of the original matrix to `sums`: an embedding needs no copy of its own.
    pub fn add_row(&self, row: usize, sums: &mut [f32]) {
        let ((start, scale), column) = (self.locate(0, row / STRIP), row % STRIP);
        let bytes = &self.memory.panels.as_slice()[start..];
        let scales = &self.memory.scales.as_slice::<u16>()[scale..];
        let format = self.panels.format;
        for (group, sums) in sums.chunks_mut(format.group()).enumerate() {
            let scale = match format.is_integer() {
                true => f16::from_bits(scales[self.panels.scale_index(group, column)]).to_f32(),
                false => 1.0,
            };
            for (k, sum) in (group * format.group()..).zip(sums) {
                *sum += scale * self.panels.read(bytes, k, column);
            }
        }
    }
}
