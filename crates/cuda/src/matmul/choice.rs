//! Chooses a matmul's layout. All of them sum in the same order.
//!
//! A wave is one block on every multiprocessor. The choice is the cheapest layout whose waves are
//! full enough, or else the one that comes nearest to that.

use std::cmp::Reverse;

use super::packing::{Dimensions, WeightFormat};
use super::record::{STEP_INPUTS, TILE_OUTPUTS};
use super::tiling::{Layout, SCRATCH_BYTES, STREAM_WARPS, Tiling};
use crate::driver::Properties;
use crate::step::tuning::Tuning;

const NORMED_ROW_PADDING: usize = 32;
/// One row's inputs for one step.
const STEP_BYTES: usize = 2 * STEP_INPUTS;
/// A streaming block keeps at least this many of its warps busy.
const LEAST_BUSY_WARPS: usize = 4;
/// A multiprocessor has registers for 32 streaming warps. A launch that takes more than this many on
/// each leaves too few for the next kernel to start early.
const MOST_WARPS: usize = 20;

/// The room for split-K partial sums: four large tiles for each multiprocessor.
pub fn run_sums_bytes(gpu: &Properties) -> usize {
    gpu.multiprocessors << 18
}

/// The rows that a matrix is multiplied by.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// This many of the matrix's blocks (experts or heads) get about `rows` rows each, and at most
    /// `most_rows`.
    pub blocks: usize,
    pub rows: usize,
    pub most_rows: usize,
    /// Whether the input is f32 and has a norm.
    pub normed: bool,
    /// K can be split among thread blocks only if the host knows how many groups of rows there are.
    pub may_share: bool,
}

impl Batch {
    pub fn dense(blocks: usize, rows: usize, normed: bool) -> Self {
        Self { blocks, rows, most_rows: rows, normed, may_share: true }
    }
}

#[derive(Clone, Copy)]
pub struct Chooser<'a> {
    pub gpu: &'a Properties,
    pub tuning: &'a Tuning,
    pub matrix: Dimensions,
    pub batch: Batch,
}

impl Chooser<'_> {
    pub fn choose(self) -> Layout {
        let rows = self.batch.rows;
        let streams = rows <= self.tuning.stream_rows.max(Tiling::Stream.rows());
        self.choose_among(|tiling| match tiling {
            Tiling::Narrow | Tiling::Stream => streams,
            Tiling::Short => !streams,
            _ => !streams && rows > tiling.rows() / 2,
        })
    }

    pub fn choose_among(self, allowed: impl Fn(Tiling) -> bool) -> Layout {
        let tuning = self.tuning;
        let unwanted = |layout: &Layout| match tuning.shared_runs {
            0 => layout.shares > 1,
            1 => false,
            _ => layout.shares == 1,
        };
        // Tiles of the wrong width are still taken if there are no others, as with quantised weights.
        let whole_blocks = self.groups(Tiling::Stream)
            * (self.matrix.tiles * self.splits()).div_ceil(STREAM_WARPS);
        let has_wrong_width = |layout: &Layout| match layout.tiling {
            Tiling::Stream => 100 * whole_blocks < tuning.whole_tiles * self.gpu.multiprocessors,
            Tiling::Narrow => tuning.whole_tiles == 0,
            _ => false,
        };
        let fill_score = |layout: &Layout| {
            let wanted = match layout.tiling {
                Tiling::Narrow | Tiling::Stream | Tiling::Short => tuning.wave_fill,
                Tiling::Small => tuning.small_tiles,
                Tiling::Large | Tiling::Unsplit => tuning.large_tiles,
            };
            (1000 * self.fill_percent(layout)).checked_div(wanted).unwrap_or(1000).min(1000)
        };
        let crowds_out_next = |layout: &Layout| {
            let blocks = self.groups(layout.tiling) * layout.across * layout.shares;
            let is_large = blocks * layout.threads / 32 > MOST_WARPS * self.gpu.multiprocessors;
            self.leaves_room() && layout.tiling.streams() && is_large
        };
        let rank = |layout: &Layout| {
            let fill = Reverse(fill_score(layout));
            (
                unwanted(layout),
                has_wrong_width(layout),
                fill,
                crowds_out_next(layout),
                self.cost(layout),
            )
        };
        let layouts = self.layouts().filter(|layout| allowed(layout.tiling));
        layouts.min_by_key(rank).expect("every GPU has room for some layout")
    }

    /// Every layout that the GPU has room for. Among streaming ones, the better come first.
    pub fn layouts(self) -> impl Iterator<Item = Layout> {
        let splits = self.splits();
        let share_counts = (0..=splits.ilog2()).map(|power| 1 << power);
        let streaming = share_counts.clone().flat_map(move |shares| {
            let runs = splits / shares;
            let parts = (LEAST_BUSY_WARPS.div_ceil(runs)..=STREAM_WARPS / runs).rev();
            let narrow = (self.matrix.format == WeightFormat::Plain).then_some(Tiling::Narrow);
            [Tiling::Stream].into_iter().chain(narrow).flat_map(move |tiling| {
                parts.clone().map(move |parts| self.streaming(tiling, parts, shares))
            })
        });
        let tiled = share_counts.filter(move |&n| n == 1 || n == splits).flat_map(move |shares| {
            let sizes: [(_, &[usize]); 4] = [
                (Tiling::Unsplit, if shares == splits { &[8, 6] } else { &[] }),
                (Tiling::Large, &[8, 6]),
                (Tiling::Small, &[4]),
                (Tiling::Short, &[4, 3, 2]),
            ];
            sizes.into_iter().flat_map(move |(tiling, sizes)| {
                sizes.iter().filter_map(move |&tiles| self.tiled(tiling, tiles, shares))
            })
        });
        streaming.chain(tiled).filter(move |layout| {
            let tile_bytes = 4 * splits * layout.tiling.rows() * layout.block_outputs;
            let bytes = self.groups(layout.tiling) * layout.across * tile_bytes;
            layout.shares == 1 || self.batch.may_share && bytes <= run_sums_bytes(self.gpu)
        })
    }

    /// Into how many runs K is cut. This fixes the order of summation, so it must not depend on the number of rows.
    fn splits(self) -> usize {
        // A row uses about eight experts at most.
        let warps = self.matrix.tiles * self.matrix.blocks.min(8);
        let wanted = self.tuning.split_warps.div_ceil(warps).next_power_of_two();
        wanted.min(STREAM_WARPS).min(1 << self.matrix.steps.ilog2())
    }

    fn leaves_room(self) -> bool {
        self.tuning.leave_room != 0 && self.tuning.overlap != 0 && self.gpu.overlaps_kernels()
    }

    /// Counts the groups of rows in all of the matrix's blocks.
    fn groups(self, tiling: Tiling) -> usize {
        self.batch.blocks * self.batch.rows.div_ceil(tiling.rows())
    }

    fn waves(self, tiling: Tiling, across: usize, shares: usize) -> usize {
        let blocks = self.groups(tiling) * across * shares;
        blocks.div_ceil(self.gpu.multiprocessors).max(tiling.least_together())
    }

    /// A block at the matrix's edge counts only for the outputs that it has.
    fn fill_percent(self, layout: &Layout) -> usize {
        let Layout { tiling, across, shares, block_outputs, .. } = *layout;
        let room = self.waves(tiling, across, shares) * self.gpu.multiprocessors * block_outputs;
        100 * self.groups(tiling) * shares * self.matrix.tiles * TILE_OUTPUTS / room
    }

    /// The bytes that tiles move through L2. Streaming layouts all move about the same.
    fn cost(self, layout: &Layout) -> usize {
        if layout.tiling.streams() {
            return 0;
        }
        let (Dimensions { record_bytes, tiles, steps, .. }, rows) =
            (self.matrix, layout.tiling.rows());
        let operands = steps * (tiles * record_bytes + layout.across * rows * STEP_BYTES);
        let runs = if layout.shares > 1 { layout.splits } else { 0 };
        self.groups(layout.tiling) * (operands + 2 * 4 * runs * rows * tiles * TILE_OUTPUTS)
    }

    /// Returns `None` unless eight warps fit on a multiprocessor.
    fn tiled(self, tiling: Tiling, tiles: usize, shares: usize) -> Option<Layout> {
        let Dimensions { format, record_bytes, .. } = self.matrix;
        let stage_bytes = (tiles * record_bytes).next_multiple_of(128) + tiling.rows() * STEP_BYTES;
        let across = self.matrix.tiles.div_ceil(tiles);
        let bytes = |stages: usize| (stages * stage_bytes).max(tiling.sums_bytes());
        let fits = |blocks, stages| self.gpu.fits(blocks, bytes(stages));
        // Three stages keep a step in flight while the block waits at its barrier.
        let wanted = self.waves(tiling, across, shares).min(tiling.most_together());
        let together = (tiling.least_together()..=wanted).rfind(|&blocks| fits(blocks, 3));
        let together = together.unwrap_or(tiling.least_together());
        let least_stages = if tiling == Tiling::Unsplit { 3 } else { 2 };
        let stages = (least_stages..=tiling.most_stages(format)).rfind(|&n| fits(together, n))?;
        Some(Layout {
            tiling,
            threads: tiling.threads(),
            splits: self.splits(),
            shares,
            block_outputs: tiles * TILE_OUTPUTS,
            across,
            stages,
            stage_bytes,
            ring_bytes: 0,
            shared_bytes: bytes(stages),
            norms_inside: false,
        })
    }

    /// A block that is alone on its multiprocessor leaves memory idle while it starts and ends, and
    /// keeps the next kernel from starting early. So rings are only as deep as lets several blocks fit.
    fn streaming(self, tiling: Tiling, parts: usize, shares: usize) -> Layout {
        let (matrix, splits, rows) = (self.matrix, self.splits(), self.batch.most_rows);
        let tile_parts = if tiling == Tiling::Narrow { 2 } else { 1 };
        let across = (tile_parts * matrix.tiles).div_ceil(parts);
        let busy_warps = parts * splits / shares;
        let leaves_room = self.leaves_room();
        let layout = |stages: usize, norms_inside: bool| {
            let normed_row_bytes = 2 * (matrix.steps * STEP_INPUTS + NORMED_ROW_PADDING);
            let (input_bytes, normed_bytes) = match norms_inside {
                true => (0, SCRATCH_BYTES + rows * normed_row_bytes),
                false => (rows.min(tiling.rows()) * STEP_BYTES, 0),
            };
            let stage_bytes = matrix.record_bytes / tile_parts + input_bytes;
            let ring_bytes = stages.min(matrix.steps.div_ceil(splits)) * stage_bytes;
            let rings_bytes = busy_warps * ring_bytes;
            Layout {
                tiling,
                threads: if leaves_room { 32 * busy_warps } else { tiling.threads() },
                splits,
                shares,
                block_outputs: parts * TILE_OUTPUTS / tile_parts,
                across,
                stages,
                stage_bytes,
                ring_bytes,
                shared_bytes: (rings_bytes + normed_bytes).max(tiling.sums_bytes()),
                norms_inside,
            }
        };
        // Turing's copies are synchronous, so more than one stage would gain nothing.
        let least_stages = if self.gpu.is_turing() { 1 } else { 2 };
        let norms_inside = self.batch.normed
            && rows <= self.tuning.fused_norm_rows.min(tiling.rows())
            && self.gpu.fits(1, layout(least_stages, true).shared_bytes);
        let waves = self.waves(tiling, across, shares);
        let together = match waves <= tiling.most_together() {
            true => waves.max(self.tuning.deep_rings),
            false => self.tuning.deep_rings.max(1),
        };
        let deepest = |blocks: usize| {
            (least_stages..=tiling.most_stages(matrix.format)).rfind(|&stages| {
                Tiling::can_stream(matrix.format, stages)
                    && self.gpu.fits(blocks, layout(stages, norms_inside).shared_bytes)
            })
        };
        // If twice the launch fits at once, the launch takes half of the shared memory at most.
        let twice = (2 * self.groups(tiling) * across * shares).div_ceil(self.gpu.multiprocessors);
        let within_half = leaves_room.then(|| deepest(twice.max(together))).flatten();
        layout(within_half.or_else(|| deepest(together)).unwrap_or(least_stages), norms_inside)
    }
}

#[cfg(test)]
mod tests {
    use wingbeat_model::synthetic::{Shape, Style};
    use wingbeat_model::{Dtype, synthetic};

    use super::*;
    use crate::matmul::packing::Packing;

    /// Each matrix of Qwen2.5-Coder 1.5B and 7B, and whether its input has a norm.
    fn matrices(format: WeightFormat) -> Vec<(Dimensions, bool)> {
        let shapes = [[151_936, 1536, 8960, 12, 2], [152_064, 3584, 18_944, 28, 4]];
        let each = shapes.map(|[vocab, hidden, inner, heads, kv_heads]| {
            let shape =
                Shape { vocab, hidden, inner, heads, kv_heads, head_size: 128, ..Shape::TINY };
            let mut codings = synthetic::codings().into_iter();
            let coded = codings.find(|&own| WeightFormat::of(Some(own)) == format).map(Into::into);
            let model = synthetic::coded(&synthetic::model(Style::Llama, shape, 1), &[coded]);
            let mlp = model.layers[0].feed_forward.dense.as_ref().unwrap();
            let qkv = model.layers[0].linears()[0];
            assert_eq!(qkv.outputs(), model.spec.attention.input_width());
            let (output, head) = (&model.layers[0].mixer_output, &model.embedding);
            [(qkv, true), (output, false), (&mlp.up, true), (&mlp.down, false), (head, true)]
                .map(|(linear, normed)| (Packing::new(linear, Dtype::Bf16).dimensions(), normed))
        });
        each.concat()
    }

    fn layout(gpu: &Properties, (matrix, normed): (Dimensions, bool), rows: usize) -> Layout {
        Chooser { gpu, tuning: &Tuning::USUAL, matrix, batch: Batch::dense(1, rows, normed) }
            .choose()
    }

    /// The kernel has 64 registers a thread, so 16 warps take half of a multiprocessor's.
    #[test]
    fn a_decode_matmul_leaves_about_half_of_a_multiprocessor_to_the_next_kernel() {
        let gpu = &Properties::known()[0];
        for matrix in WeightFormat::ALL.into_iter().flat_map(matrices) {
            let layout = layout(gpu, matrix, 1);
            let blocks = blocks(layout, 1);
            let is_output_layer = matrix.0.tiles > 9000;
            let warps = blocks * layout.threads / 32;
            assert!(is_output_layer || warps <= 18 * gpu.multiprocessors, "{layout:?}");
            let twice = (2 * blocks).div_ceil(gpu.multiprocessors);
            assert!(is_output_layer || gpu.fits(twice, layout.shared_bytes), "{layout:?}");
        }
    }

    fn blocks(layout: Layout, rows: usize) -> usize {
        rows.div_ceil(layout.tiling.rows()) * layout.across * layout.shares
    }

    #[test]
    fn decoding_gives_every_multiprocessor_a_block() {
        let matrices = matrices(WeightFormat::Plain);
        for gpu in Properties::known() {
            for (&matrix, rows) in matrices.iter().flat_map(|one| (1..=8).map(move |n| (one, n))) {
                let layout = layout(&gpu, matrix, rows);
                assert!(blocks(layout, rows) >= gpu.multiprocessors, "{layout:?} on {gpu:?}");
            }
        }
    }

    #[test]
    fn waves_are_four_fifths_full_at_every_row_count() {
        for matrix in WeightFormat::ALL.into_iter().flat_map(matrices) {
            for gpu in &Properties::known()[..3] {
                for rows in 1..=2048 {
                    let layout = layout(gpu, matrix, rows);
                    let blocks = blocks(layout, rows);
                    let room = blocks.next_multiple_of(gpu.multiprocessors);
                    assert!(5 * blocks >= 4 * room, "{rows} rows, {layout:?} on {gpu:?}");
                    assert!(blocks * layout.tiling.threads() * 5 >= gpu.multiprocessors * 256 * 4);
                }
            }
        }
    }

    #[test]
    fn every_launch_splits_alike_and_has_room_for_two_blocks_or_eight_warps() {
        for matrix in WeightFormat::ALL.into_iter().flat_map(matrices) {
            let splits = layout(&Properties::known()[0], matrix, 1).splits;
            for gpu in Properties::known() {
                for rows in (1..=2048).step_by(7).chain([2, 3, 9, 32, 33, 65, 16_384]) {
                    let layout = layout(&gpu, matrix, rows);
                    let together = if layout.tiling == Tiling::Large { 1 } else { 2 };
                    assert!(gpu.fits(together, layout.shared_bytes), "{layout:?} on {gpu:?}");
                    assert_eq!(layout.splits, splits);
                    assert_eq!(layout.norms_inside, matrix.1 && rows <= 2);
                }
            }
        }
    }
}
