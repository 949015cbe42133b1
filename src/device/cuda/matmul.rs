//! Chooses a matmul kernel for a number of rows. All of them sum in the same order.

use super::arguments::{self, Destination};
use super::driver::Address;
use super::packing::{Format, STEP_INPUTS, TILE_OUTPUTS};
use super::queue::{Call, Queue};
use super::weights::{Buffer, Matrix, Norm};
use crate::device::operations::Precision;

const STREAM_WARPS: usize = 8;
const NORMED_ROW_PADDING: usize = 32;
/// For a block's reductions.
pub const SCRATCH_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tiling {
    Stream8,
    Stream32,
    Small,
    Large,
    /// `Large` for a matrix with one split.
    Unsplit,
}

impl Tiling {
    pub const ALL: [Self; 5] =
        [Self::Stream8, Self::Stream32, Self::Small, Self::Large, Self::Unsplit];

    /// The most that a block takes.
    pub fn rows(self) -> usize {
        match self {
            Self::Stream8 => 8,
            Self::Stream32 => 32,
            Self::Small => 64,
            Self::Large | Self::Unsplit => 128,
        }
    }

    pub fn threads(self) -> usize {
        if matches!(self, Self::Small | Self::Unsplit) { 128 } else { 256 }
    }

    fn streams(self) -> bool {
        matches!(self, Self::Stream8 | Self::Stream32)
    }

    fn block_tiles(self, splits: usize) -> usize {
        if self.streams() { STREAM_WARPS / splits } else { self.rows() / TILE_OUTPUTS }
    }

    fn shared_bytes(self, format: Format) -> usize {
        if self.streams() {
            let stages = if format == Format::Plain { 4 } else { 8 };
            return STREAM_WARPS * stages * format.record_bytes();
        }
        let (size, stages) = (self.rows(), if self == Self::Small { 5 } else { 3 });
        let weights = (self.block_tiles(1) * format.record_bytes()).next_multiple_of(128);
        (stages * (weights + 2 * STEP_INPUTS * size)).max(4 * size * (size + 4))
    }

    /// For `blocks` of the matrix's blocks with about `rows` rows each.
    pub fn choose(queue: &Queue, matrix: &Matrix, blocks: usize, rows: usize) -> Self {
        let tuning = &queue.tuning;
        let enough = |tiling: Self, percent: usize| {
            let across = matrix.tiles.div_ceil(tiling.block_tiles(1));
            100 * blocks * across * rows.div_ceil(tiling.rows())
                >= percent * queue.gpu.properties.multiprocessors
        };
        if rows <= Self::Stream8.rows() {
            Self::Stream8
        } else if rows <= tuning.stream_rows || !enough(Self::Small, tuning.small_tiles) {
            Self::Stream32
        } else if rows <= Self::Small.rows() || !enough(Self::Large, tuning.large_tiles) {
            Self::Small
        } else {
            Self::Large
        }
    }
}

/// Into how many runs K is cut. This fixes the order of summation, so no row count may enter it.
fn splits(queue: &Queue, matrix: &Matrix) -> usize {
    // About as many experts as a row uses.
    let warps = matrix.tiles * matrix.blocks.min(8);
    let wanted = queue.tuning.split_warps.div_ceil(warps).next_power_of_two();
    wanted.min(STREAM_WARPS).min(1 << matrix.steps.ilog2())
}

pub struct Source<'a> {
    pub buffer: &'a Buffer,
    pub norm: Option<&'a Norm>,
    pub rows: usize,
    /// Takes the rows if a matmul cannot read them as they are.
    pub scratch: &'a Buffer,
}

pub struct Target<'a> {
    pub buffer: &'a Buffer,
    pub column: usize,
    pub add: bool,
}

/// Rows sorted by expert, in groups that each suit one block of `tiling`.
#[derive(Clone, Copy)]
pub struct Grouping {
    pub tiling: Tiling,
    pub groups: Address,
    pub most_groups: usize,
    pub members: Address,
    /// How many members read each row of the source.
    pub fan_out: usize,
}

pub fn multiply(
    queue: &mut Queue,
    source: Source,
    matrix: &Matrix,
    grouping: Option<Grouping>,
    target: Target,
) {
    let (rows, splits) = (source.rows, splits(queue, matrix));
    let (tiling, groups, blocks) = match grouping {
        Some(grouping) => (grouping.tiling, grouping.most_groups, 1),
        None => {
            let tiling = Tiling::choose(queue, matrix, matrix.blocks, rows);
            (tiling, rows.div_ceil(tiling.rows()), matrix.blocks)
        }
    };
    let tiling = if tiling == Tiling::Large && splits == 1 { Tiling::Unsplit } else { tiling };
    assert!(source.norm.is_none() || blocks == 1, "a norm covers one block's inputs");

    let mut shared_bytes = tiling.shared_bytes(matrix.format);
    let normed_bytes = SCRATCH_BYTES + 2 * rows * (matrix.steps * STEP_INPUTS + NORMED_ROW_PADDING);
    let full = source.buffer.precision == Precision::Full;
    let norms_inside = source.norm.is_some()
        && full
        && rows <= queue.tuning.fused_norm_rows.min(Tiling::Stream8.rows())
        && shared_bytes + normed_bytes <= queue.gpu.properties.shared_bytes;
    let input = if norms_inside {
        shared_bytes += normed_bytes;
        source.buffer
    } else if source.norm.is_some() || full || !matrix.inputs.is_multiple_of(8) {
        prepare(queue, &source, blocks, matrix.inputs)
    } else {
        source.buffer
    };

    let arguments = arguments::Matmul {
        weights: matrix.weights(),
        bias: matrix.bias.address(),
        input: input.address(),
        output: target.buffer.address(),
        groups: grouping.map_or(0, |grouping| grouping.groups),
        members: grouping.map_or(0, |grouping| grouping.members),
        norm: Norm::argument(source.norm.filter(|_| norms_inside)),
        placement: Default::default(),
        fan_out: grouping.map_or(1, |grouping| grouping.fan_out as i32),
        rows: rows as i32,
        inputs: matrix.inputs.next_multiple_of(8) as i32,
        outputs: matrix.outputs as i32,
        splits: splits as i32,
        input_stride: input.stride as i32,
        output_stride: target.buffer.stride as i32,
        output_column: target.column as i32,
        activation: matrix.activation,
        gated: matrix.gated.into(),
        destination: match (target.buffer.precision, target.add) {
            (Precision::Full, true) => Destination::AddFull,
            (Precision::Full, false) => Destination::StoreFull,
            (Precision::Working, false) => Destination::StoreHalf,
            (Precision::Working, true) => unreachable!("only the residual stream is added to"),
        },
    };
    let grid = [groups, matrix.tiles.div_ceil(tiling.block_tiles(splits)), blocks];
    queue.push(grid, shared_bytes, Call::Matmul(tiling, matrix.format, arguments));
}

fn prepare<'a>(queue: &mut Queue, source: &Source<'a>, blocks: usize, size: usize) -> &'a Buffer {
    assert!(blocks * size.next_multiple_of(8) <= source.scratch.stride);
    let arguments = arguments::Prepare {
        input: source.buffer.address(),
        output: source.scratch.address(),
        norm: Norm::argument(source.norm),
        input_is_full: (source.buffer.precision == Precision::Full).into(),
        input_stride: source.buffer.stride as i32,
        output_stride: source.scratch.stride as i32,
        blocks: blocks as i32,
        block_size: size as i32,
    };
    queue.push([source.rows, 1, 1], SCRATCH_BYTES, Call::Prepare(arguments));
    source.scratch
}
