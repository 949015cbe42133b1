//! Lists a matmul's launch, and the one that prepares its input if it needs that.

use super::arguments::{self, Activation, Destination};
use super::driver::Address;
use super::matmul_tiling::{SCRATCH_BYTES, Tiling};
use super::queue::{Call, Queue};
use super::weights::{Buffer, Matrix, Norm};
use crate::device::operations::Precision;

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
    let (rows, chooser) = (source.rows, queue.chooser(matrix));
    let (tiling, groups, blocks) = match grouping {
        Some(grouping) => (grouping.tiling, grouping.most_groups, 1),
        None => {
            let tiling = chooser.tiling(matrix.dimensions.blocks, rows);
            (tiling, rows.div_ceil(tiling.rows()), matrix.dimensions.blocks)
        }
    };
    assert!(source.norm.is_none() || blocks == 1, "a norm covers one block's inputs");
    let plain = blocks == 1 && target.column == 0 && matrix.activation == Activation::Identity;
    assert!(plain || target.buffer.precision == Precision::Working, "f32 rows take plain sums");

    let full = source.buffer.precision == Precision::Full;
    let to_norm = (source.norm.is_some() && full).then_some(rows);
    let layout = chooser.layout(tiling, groups * blocks, to_norm);
    let input = if layout.norms_inside {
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
        norm: Norm::argument(source.norm.filter(|_| layout.norms_inside)),
        fan_out: grouping.map_or(1, |grouping| grouping.fan_out as i32),
        rows: rows as i32,
        inputs: matrix.inputs.next_multiple_of(8) as i32,
        outputs: matrix.outputs as i32,
        splits: layout.splits as i32,
        stages: layout.stages as i32,
        ring_bytes: layout.ring_bytes as i32,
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
        ..Default::default()
    };
    let call = Call::Matmul(layout.tiling, matrix.dimensions.format, arguments);
    queue.push([groups, layout.across, blocks], layout.shared_bytes, call);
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
