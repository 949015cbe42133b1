//! A linear layer's weights as panels.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use wingbeat_model::coding::{Coding, GROUP};
use wingbeat_model::{Activation, Coded, Linear};

use super::coded_layout::CodedPanels;
use super::layout::{Instruction, PanelFormat, Panels, Partition};
use super::prefetch::{Ahead, Jump};
use crate::runtime::kernels::Isa;
use crate::runtime::memory::Region;
use crate::runtime::thread_pool::share_of;

/// A strip is the columns that one task handles, which is a whole number of panels on every
/// instruction set. In a gated matrix, the first half of a strip is gate columns and the second
/// half is the matching up columns.
pub const STRIP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Floats(PanelFormat),
    Codes(Coding),
}

impl Format {
    pub fn of(linear: &Linear, floats: PanelFormat) -> Self {
        linear.coded().map_or(Self::Floats(floats), |coded| Self::Codes(coded.coding))
    }

    pub fn instruction(self, isa: Isa) -> Instruction {
        match self {
            Self::Floats(format) => format.instruction(),
            Self::Codes(coding) => isa.byte_dot().instruction(coding.levels),
        }
    }

    pub fn bits(self) -> usize {
        match self {
            Self::Floats(format) => format.bits(),
            Self::Codes(coding) => coding.levels.bits(),
        }
    }

    /// The bytes of a strip's panels, and the bytes of its scales, offsets and steps.
    pub fn strip_bytes(self, depth: usize) -> (usize, usize) {
        let groups = depth.div_ceil(GROUP);
        match self {
            Self::Floats(format) => (format.bytes(depth, STRIP), 0),
            Self::Codes(coding) => {
                (STRIP * groups * GROUP * self.bits() / 8, STRIP * coding.scaling_bytes(groups))
            }
        }
    }
}

pub enum Layout {
    Floats(Panels),
    Codes(CodedPanels, Coded),
}

pub struct Matrix {
    pub layout: Layout,
    pub depth: usize,
    pub blocks: usize,
    /// The number of outputs of one block.
    pub outputs: usize,
    pub strips: Strips,
    pub gated: bool,
    pub activation: Option<Activation>,
    /// The bias, reordered to match the strips.
    pub bias: Option<Vec<f32>>,
    pub memory: Arc<Memory>,
    pub pattern: ReadPattern,
    /// The distance from the start of one stream to the start of the next.
    pub stream_bytes: usize,
    /// The matrix's byte range in `memory.scaling`.
    pub scaling: Range<usize>,
    /// The matrix that was loaded next, which usually runs next and so is prefetched.
    pub successor: Arc<OnceLock<Strips>>,
}

/// Shared by all of a model's matrices.
pub struct Memory {
    pub panels: Region,
    pub scaling: Region,
}

/// How weights are laid out in memory and prefetched. [`super::tuning`] chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadPattern {
    /// 1 or [`MOST_STREAMS`](super::layout::MOST_STREAMS).
    pub streams: usize,
    /// The prefetch distance in each stream, in bytes: for one or two rows, and for more.
    pub distances: [usize; 2],
}

impl Default for ReadPattern {
    fn default() -> Self {
        Self { streams: 1, distances: [4096; 2] }
    }
}

/// The location of a matrix's strips in the first stream.
#[derive(Clone, Copy)]
pub struct Strips {
    pub start: usize,
    pub stride: usize,
    /// The number of strips in one block.
    pub count: usize,
}

impl Matrix {
    /// The operations and weight bytes needed to multiply a total of `rows` rows by `blocks`
    /// blocks.
    pub fn cost(&self, rows: usize, blocks: usize) -> (usize, usize) {
        let columns = self.outputs * if self.gated { 2 } else { 1 };
        let bytes = self.strips.count * self.strip_bytes() + self.scaling.len() / self.blocks;
        (2 * rows * self.depth * columns, blocks * bytes)
    }

    /// The strip's index across all blocks.
    pub fn index_of(&self, block: usize, strip: usize) -> usize {
        assert!(block < self.blocks && strip < self.strips.count);
        block * self.strips.count + strip
    }

    /// The offset of a strip in each stream. For a quantised strip it is accurate to within one
    /// group's bytes.
    pub fn start_of(&self, block: usize, strip: usize) -> usize {
        self.strips.start + self.index_of(block, strip) * self.strips.stride
    }

    /// The address of a strip of a float matrix.
    pub fn strip_at(&self, block: usize, strip: usize) -> *mut u8 {
        let start = self.start_of(block, strip);
        self.memory.panels.pointer(start..start + self.strips.stride)
    }

    /// The starts of a quantised matrix's codes, and of its scales, offsets and steps.
    pub fn codes_and_scaling(&self) -> (*mut u8, *mut u8) {
        (self.strip_at(0, 0), self.memory.scaling.pointer(self.scaling.clone()))
    }

    /// Where a thread will likely start on the next matrix.
    pub fn start_after(&self, thread: usize, threads: usize) -> usize {
        let next = self.successor.get().unwrap_or(&self.strips);
        next.start + share_of(next.count, thread, threads).start * next.stride
    }

    /// The bytes of one strip's panels, summed over all streams.
    pub fn strip_bytes(&self) -> usize {
        self.pattern.streams * self.strips.stride
    }

    /// The memory to prefetch while `tiling` is multiplied by `strips`. `next` is the offset of the
    /// strip that will be read afterwards.
    pub fn ahead(
        &self,
        block: usize,
        strips: &Range<usize>,
        next: usize,
        tiling: Partition,
    ) -> Ahead {
        let distance = self.pattern.distances[usize::from(tiling.rows(0).len() > 2)];
        let (start, len) = (self.start_of(block, strips.start), strips.len() * self.strips.stride);
        let base = self.memory.panels.pointer(0..0).addr();
        let streams = |from| match self.pattern.streams {
            1 => Ahead::sequential(base + from, len),
            _ => Ahead::strided(base + from, self.stream_bytes, len),
        };
        if tiling.count > 1 || len <= distance {
            return streams(next);
        }
        streams(start + distance)
            .with(Jump { at: len - distance, by: next as isize - (start + len) as isize })
    }

    /// Adds one row of the original matrix to `sums`, so that a tied embedding needs no separate
    /// copy.
    pub fn add_row(&self, row: usize, sums: &mut [f32]) {
        let (start, bytes) = (self.start_of(0, row / STRIP), self.memory.panels.as_slice());
        match &self.layout {
            Layout::Floats(panels) => {
                for (k, sum) in sums.iter_mut().enumerate() {
                    *sum += panels.read(&bytes[start..], k, row % STRIP);
                }
            }
            Layout::Codes(panels, coded) => {
                let scaling = &self.memory.scaling.as_slice()[self.scaling.clone()];
                let read = |group| panels.read(&bytes[self.strips.start..], scaling, row, group);
                coded.add_row((0..panels.groups).map(read), sums);
            }
        }
    }
}
