//! Chooses a matmul kernel and its share-out among blocks. All of them sum in the same order.

use super::driver::Properties;
use super::packing::{Dimensions, STEP_INPUTS, TILE_OUTPUTS, WeightFormat};
use super::tuning::Tuning;

const STREAM_WARPS: usize = 8;
const NORMED_ROW_PADDING: usize = 32;
/// For a block's reductions.
pub const SCRATCH_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tiling {
    /// `Stream8` in half tiles, for a 16-bit matrix that has too few tiles to fill the GPU.
    /// Quantised weights would be unpacked twice over.
    Narrow,
    Stream8,
    Stream32,
    Small,
    Large,
    /// `Large` for a matrix with one split.
    Unsplit,
}

impl Tiling {
    pub fn kernels() -> impl Iterator<Item = (Self, WeightFormat)> {
        let tilings = [Self::Stream8, Self::Stream32, Self::Small, Self::Large, Self::Unsplit];
        let kernels =
            tilings.into_iter().flat_map(|own| WeightFormat::ALL.map(|format| (own, format)));
        kernels.chain([(Self::Narrow, WeightFormat::Plain)])
    }

    /// The most that a block takes.
    pub fn rows(self) -> usize {
        match self {
            Self::Narrow | Self::Stream8 => 8,
            Self::Stream32 => 32,
            Self::Small => 64,
            Self::Large | Self::Unsplit => 128,
        }
    }

    pub fn threads(self) -> usize {
        if matches!(self, Self::Small | Self::Unsplit) { 128 } else { 256 }
    }

    /// How many blocks a matrix's outputs take.
    fn across(self, matrix: Dimensions, splits: usize) -> usize {
        match self {
            Self::Narrow => (2 * matrix.tiles).div_ceil(STREAM_WARPS / splits),
            Self::Stream8 | Self::Stream32 => matrix.tiles.div_ceil(STREAM_WARPS / splits),
            _ => matrix.tiles.div_ceil(self.rows() / TILE_OUTPUTS),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub tiling: Tiling,
    pub splits: usize,
    pub across: usize,
    /// Of a streaming warp.
    pub stages: usize,
    pub ring_bytes: usize,
    pub shared_bytes: usize,
    pub norms_inside: bool,
}

#[derive(Clone, Copy)]
pub struct Chooser<'a> {
    pub gpu: &'a Properties,
    pub tuning: &'a Tuning,
    pub matrix: Dimensions,
}

impl Chooser<'_> {
    /// For `blocks` of the matrix's blocks with about `rows` rows each.
    pub fn tiling(self, blocks: usize, rows: usize) -> Tiling {
        let (tuning, splits) = (self.tuning, self.splits());
        let enough = |tiling: Tiling, percent: usize| {
            100 * blocks * tiling.across(self.matrix, splits) * rows.div_ceil(tiling.rows())
                >= percent * self.gpu.multiprocessors
        };
        if rows <= Tiling::Stream8.rows() {
            Tiling::Stream8
        } else if rows <= tuning.stream_rows || !enough(Tiling::Small, tuning.small_tiles) {
            Tiling::Stream32
        } else if rows <= Tiling::Small.rows() || !enough(Tiling::Large, tuning.large_tiles) {
            Tiling::Small
        } else {
            Tiling::Large
        }
    }

    /// Into how many runs K is cut. This fixes the order of summation, so no row count may enter it.
    fn splits(self) -> usize {
        // About as many experts as a row uses.
        let warps = self.matrix.tiles * self.matrix.blocks.min(8);
        let wanted = self.tuning.split_warps.div_ceil(warps).next_power_of_two();
        wanted.min(STREAM_WARPS).min(1 << self.matrix.steps.ilog2())
    }

    /// For `groups` groups of rows that each suit `tiling`. `to_norm` counts the rows of an f32
    /// input that has a norm.
    pub fn layout(self, tiling: Tiling, groups: usize, to_norm: Option<usize>) -> Layout {
        let (matrix, splits) = (self.matrix, self.splits());
        let too_few = 100 * groups * tiling.across(matrix, splits)
            < self.tuning.whole_tiles * self.gpu.multiprocessors;
        let tiling = match tiling {
            Tiling::Stream8 if too_few && matrix.format == WeightFormat::Plain => Tiling::Narrow,
            Tiling::Large if splits == 1 => Tiling::Unsplit,
            other => other,
        };
        if matches!(tiling, Tiling::Narrow | Tiling::Stream8 | Tiling::Stream32) {
            return self.streaming(tiling, to_norm);
        }
        let (across, size) = (tiling.across(matrix, splits), tiling.rows());
        let stages = if tiling == Tiling::Small { 5 } else { 3 };
        let weights = (size / TILE_OUTPUTS * matrix.format.record_bytes()).next_multiple_of(128);
        let shared_bytes = (stages * (weights + 2 * STEP_INPUTS * size)).max(4 * size * (size + 4));
        Layout { tiling, splits, across, stages, ring_bytes: 0, shared_bytes, norms_inside: false }
    }

    /// A block that has a multiprocessor to itself leaves memory idle while it starts and ends, and
    /// keeps the next kernel out. So where shared memory is small, rings are half as deep.
    fn streaming(self, tiling: Tiling, to_norm: Option<usize>) -> Layout {
        let (matrix, splits) = (self.matrix, self.splits());
        let (deep, record_bytes) = match (tiling, matrix.format) {
            (Tiling::Narrow, format) => (8, format.record_bytes() / 2),
            (_, format) => {
                (if format == WeightFormat::Plain { 4 } else { 8 }, format.record_bytes())
            }
        };
        let layout = |stages: usize, normed_bytes: usize| {
            let ring_bytes = stages.min(matrix.steps.div_ceil(splits)) * record_bytes;
            let sums_bytes = 4 * tiling.rows() * (STREAM_WARPS * TILE_OUTPUTS + 4);
            Layout {
                tiling,
                splits,
                across: tiling.across(matrix, splits),
                stages,
                ring_bytes,
                shared_bytes: (STREAM_WARPS * ring_bytes + normed_bytes).max(sums_bytes),
                norms_inside: normed_bytes > 0,
            }
        };
        let row_bytes = 2 * (matrix.steps * STEP_INPUTS + NORMED_ROW_PADDING);
        let normed_bytes = to_norm
            .filter(|&rows| rows <= self.tuning.fused_norm_rows.min(Tiling::Stream8.rows()))
            .map(|rows| SCRATCH_BYTES + rows * row_bytes)
            .filter(|&bytes| self.gpu.fits(1, layout(deep / 2, bytes).shared_bytes))
            .unwrap_or(0);
        let (deep, shallow) = (layout(deep, normed_bytes), layout(deep / 2, normed_bytes));
        let roomy = self.gpu.fits(self.tuning.deep_rings.max(1), deep.shared_bytes);
        if roomy { deep } else { shallow }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::cuda::budget::Formats;
    use crate::model::Dtype;
    use crate::model::synthetic::{self, Shape, Style};

    /// Each matrix of Qwen2.5-Coder 1.5B and 7B, and whether its input has a norm.
    fn matrices(format: WeightFormat) -> Vec<(Dimensions, bool)> {
        let shapes = [[151_936, 1536, 8960, 12, 2], [152_064, 3584, 18_944, 28, 4]];
        let each = shapes.map(|[vocab, hidden, inner, heads, kv_heads]| {
            let shape =
                Shape { vocab, hidden, inner, heads, kv_heads, head_size: 128, ..Shape::TINY };
            let model = synthetic::model(Style::Llama, shape, 1);
            let mlp = model.layers[0].feed_forward.dense.as_ref().unwrap();
            let qkv = model.layers[0].linears()[0];
            assert_eq!(qkv.outputs(), model.spec.attention.input_width());
            let (output, head) = (&model.layers[0].attention_output, &model.embedding);
            let formats = Formats { dtype: Dtype::Bf16, weights: format };
            [(qkv, true), (output, false), (&mlp.up, true), (&mlp.down, false), (head, true)]
                .map(|(linear, normed)| (formats.packing(linear, false).dimensions(), normed))
        });
        each.concat()
    }

    /// An H100, an A100, an RTX 4090 and an RTX 5090.
    fn gpus() -> [Properties; 4] {
        [(132, 227), (108, 163), (128, 99), (170, 99)]
            .map(|(multiprocessors, kib)| Properties::imagined(multiprocessors, kib << 10))
    }

    fn layout(gpu: &Properties, (matrix, normed): (Dimensions, bool), rows: usize) -> Layout {
        let chooser = Chooser { gpu, tuning: &Tuning::USUAL, matrix };
        let tiling = chooser.tiling(1, rows);
        chooser.layout(tiling, rows.div_ceil(tiling.rows()), normed.then_some(rows))
    }

    #[test]
    fn decoding_gives_every_multiprocessor_a_block() {
        let matrices = matrices(WeightFormat::Plain);
        for gpu in gpus() {
            for (&matrix, rows) in matrices.iter().flat_map(|one| (1..=8).map(move |n| (one, n))) {
                let layout = layout(&gpu, matrix, rows);
                assert!(layout.across >= gpu.multiprocessors, "{layout:?} on {gpu:?}");
            }
        }
        let on_h100: Vec<_> =
            matrices.iter().map(|&one| layout(&gpus()[0], one, 1).across).collect();
        assert_eq!(on_h100, [256, 192, 280, 192, 1187, 288, 224, 296, 224, 1188]);
    }

    #[test]
    fn every_launch_fits_and_splits_alike_and_two_streaming_blocks_fit_together() {
        for matrix in WeightFormat::ALL.into_iter().flat_map(matrices) {
            let splits = layout(&gpus()[0], matrix, 1).splits;
            for gpu in gpus() {
                for rows in [1, 2, 3, 8, 9, 32, 33, 64, 65, 128, 500, 2048, 16_384] {
                    let layout = layout(&gpu, matrix, rows);
                    let together = if rows <= 32 { 2 } else { 1 };
                    assert!(gpu.fits(together, layout.shared_bytes), "{layout:?} on {gpu:?}");
                    assert_eq!(layout.splits, splits);
                    assert_eq!(layout.norms_inside, matrix.1 && rows <= 2);
                }
            }
        }
    }
}
