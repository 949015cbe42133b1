//! Queues a matmul's launch, and the one that prepares its input if it needs that.

pub mod choice;
pub mod packing;
pub mod record;
pub mod tiling;
pub mod weights;

use choice::Batch;
use tiling::{Layout, SCRATCH_BYTES};
use weights::{Buffer, Matrix, Norm};
use wingbeat_device::operations::Precision;

use crate::step::arguments;
use crate::step::arguments::{Activation, Destination, Specialisation};
use crate::step::queue::{Call, Queue};

#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub buffer: &'a Buffer,
    pub norm: Option<&'a Norm>,
    pub rows: usize,
    /// Receives a converted copy of the rows, if the matmul cannot read them as they are.
    pub scratch: &'a Buffer,
}

pub struct Target<'a> {
    pub buffer: &'a Buffer,
    pub column: usize,
    pub add: bool,
}

impl Source<'_> {
    /// Whether a streaming matmul could apply its norm.
    pub fn is_normed_for(&self, matrix: &Matrix) -> bool {
        self.norm.is_some() && self.buffer.precision == Precision::Full && matrix.order.is_none()
    }

    /// Returns rows that a matmul with this layout can read. If these first need a norm, padding or
    /// reordering, it queues a launch for that. Each row has the inputs of `blocks` blocks.
    pub fn readable(
        self,
        queue: &mut Queue,
        layout: Layout,
        blocks: usize,
        matrix: &Matrix,
    ) -> Self {
        assert!(self.norm.is_none() || blocks == 1, "a norm covers one block's inputs");
        let full = self.buffer.precision == Precision::Full;
        let (size, order) = (matrix.inputs, matrix.order.as_ref());
        let is_ready = self.norm.is_none() && !full && size.is_multiple_of(8) && order.is_none();
        if layout.norms_inside || is_ready {
            return self;
        }
        let copies = if order.is_some() { 2 } else { 1 };
        assert!(copies * blocks * size.next_multiple_of(8) <= self.scratch.stride);
        let arguments = arguments::Prepare {
            input: self.buffer.address(),
            output: self.scratch.address(),
            norm: Norm::argument(self.norm),
            order: order.map_or(0, |order| order.address()),
            input_is_full: full.into(),
            input_stride: self.buffer.stride as i32,
            output_stride: self.scratch.stride as i32,
            blocks: blocks as i32,
            block_size: size as i32,
        };
        queue.push([self.rows, 1, 1], SCRATCH_BYTES, Call::Prepare(arguments));
        Self { buffer: self.scratch, norm: None, ..self }
    }
}

pub fn multiply(queue: &mut Queue, source: Source, matrix: &Matrix, target: Target) {
    let batch = Batch::dense(matrix.dimensions.blocks, source.rows, source.is_normed_for(matrix));
    multiply_as(queue, queue.chooser(matrix, batch).choose(), source, matrix, target);
}

pub fn multiply_as(
    queue: &mut Queue,
    layout: Layout,
    source: Source,
    matrix: &Matrix,
    target: Target,
) {
    let blocks = matrix.dimensions.blocks;
    let plain = blocks == 1 && target.column == 0 && matrix.activation == Activation::Identity;
    assert!(plain || target.buffer.precision == Precision::Working, "f32 rows take plain sums");
    let source = source.readable(queue, layout, blocks, matrix);
    let arguments = describe(queue, layout, source, matrix, target);
    let grid = [source.rows.div_ceil(layout.tiling.rows()), layout.across, blocks * layout.shares];
    let call = Call::Matmul(layout, matrix.dimensions.format, arguments);
    queue.prefetch(matrix);
    queue.push(grid, layout.shared_bytes, call);
}

/// The source must be [`Source::readable`].
pub fn describe(
    queue: &Queue,
    layout: Layout,
    source: Source,
    matrix: &Matrix,
    target: Target,
) -> arguments::Matmul {
    arguments::Matmul {
        weights: matrix.weights(),
        bias: matrix.bias.address(),
        input: source.buffer.address(),
        output: target.buffer.address(),
        norm: Norm::argument(source.norm),
        run_sums: queue.run_sums.address(),
        run_counters: queue.run_counters.address(),
        // A specialised loop takes a ring of at least two stages.
        specialisation: match queue.tuning.specialised_loops != 0 && layout.stages > 1 {
            true => matrix.specialisation,
            false => Specialisation::Generic,
        },
        rows: source.rows as i32,
        inputs: matrix.inputs.next_multiple_of(8) as i32,
        outputs: matrix.outputs as i32,
        splits: layout.splits as i32,
        shares: layout.shares as i32,
        block_outputs: layout.block_outputs as i32,
        stages: layout.stages as i32,
        stage_bytes: layout.stage_bytes as i32,
        ring_bytes: layout.ring_bytes as i32,
        input_stride: source.buffer.stride as i32,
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
    }
}
