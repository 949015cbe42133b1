//! A linear layer across the pool: pack the rows into tiles, then stream the weights past them.

use super::finish::Finish;
use super::kernels::Isa;
use super::layout::Partition;
use super::matrix::{Matrix, STRIP};
use super::memory::{Aligned, Buffer, Shared};
use super::thread_pool::{PerThread, ThreadPool, share_of};
use super::tile::Product;
use crate::model::Norm;

/// Packing fewer values than this is quicker than sharing the work.
const PARALLEL_PACKING: usize = 16_384;
/// A task takes a band of tiles past one strip. The band should stay in the core's own cache from
/// strip to strip, and be long enough to hide the reading of the strip.
const BAND_BYTES: usize = 600 << 10;
const BAND_TILES: (usize, usize) = (4, 8);

pub struct Source<'a> {
    pub buffer: &'a Buffer,
    pub column: usize,
    pub norm: Option<&'a Norm>,
}

pub struct Target<'a> {
    pub buffer: &'a mut Buffer,
    pub column: usize,
    pub add: bool,
}

pub struct Matmul {
    isa: Isa,
    tiles: Aligned<u32>,
    scratch: PerThread<Aligned<f32>>,
}

impl Matmul {
    pub fn new(isa: Isa, pool: &ThreadPool) -> Self {
        Self { isa, tiles: Aligned::default(), scratch: PerThread::new(pool) }
    }

    pub fn run(
        &mut self,
        pool: &mut ThreadPool,
        rows: usize,
        source: Source,
        matrix: &Matrix,
        block: usize,
        target: Target,
    ) {
        let tiling = Partition::new(rows, self.isa.tile_rows());
        self.pack(pool, rows, tiling, source, matrix);

        let Self { isa, tiles, scratch } = &*self;
        let panels = matrix.panels;
        let row_words = panels.format.row_words(panels.depth);
        let fitting = BAND_BYTES / (isa.tile_rows() * row_words * 4);
        let bands = Partition::new(tiling.count, fitting.clamp(BAND_TILES.0, BAND_TILES.1));
        assert!(target.column + matrix.outputs <= target.buffer.stride);
        let (out_stride, out) = (target.buffer.stride, target.buffer.shared());
        let (tasks, threads) = (matrix.strips.count * bands.count, pool.threads());
        pool.run(tasks, &|thread, task| {
            let (strip, band) =
                (task % matrix.strips.count, bands.rows(task / matrix.strips.count));
            let (weights, scales) = matrix.strip_at(block, strip);
            let share = share_of(tasks, thread, threads);
            let next = if share.contains(&task) && task + 1 < share.end {
                matrix.start_of(block, (strip + 1) % matrix.strips.count)
            } else {
                matrix.start_after(thread, threads)
            };
            let ahead = matrix.ahead(matrix.start_of(block, strip), next, tiling);
            let mut scratch = scratch.get(thread);
            for (index, tile) in band.clone().enumerate() {
                let rows = tiling.rows(tile);
                let sums = scratch.at_least(rows.len() * STRIP);
                let product = Product {
                    format: panels.format,
                    rows: rows.len(),
                    tile: tiles[rows.start * row_words..rows.end * row_words].as_ptr(),
                    depth: panels.format.padded(panels.depth),
                    panels: weights,
                    panel_count: STRIP / panels.width,
                    strides: panels.strides,
                    scales,
                    out: sums.as_mut_ptr(),
                    out_stride: STRIP,
                    resume: false,
                    ahead: ahead.part(index, band.len()),
                };
                // SAFETY: the tile, the strip and the sums were each just cut to these sizes.
                unsafe { isa.multiply(&product) };
                let out_start = rows.start * out_stride + target.column;
                let finish =
                    Finish { matrix, strip, out: &out, out_start, out_stride, add: target.add };
                // SAFETY: each tile meets each strip in one task only, and a row's outputs were
                // checked to end before the next row.
                unsafe { isa.finish(&finish, sums.as_chunks_mut().0) };
            }
        });
    }

    fn pack(
        &mut self,
        pool: &mut ThreadPool,
        rows: usize,
        tiling: Partition,
        source: Source,
        matrix: &Matrix,
    ) {
        let (isa, scratch) = (self.isa, &self.scratch);
        let (format, depth) = (matrix.panels.format, matrix.panels.depth);
        let row_words = format.row_words(depth);
        let tiles = Shared::new(self.tiles.at_least(rows * row_words));
        let pack_tile = |thread, tile| {
            let rows = tiling.rows(tile);
            // SAFETY: tiles have no row in common.
            let tile = unsafe { tiles.part(rows.start * row_words, rows.len() * row_words) };
            let mut scratch = scratch.get(thread);
            for (index, row) in rows.clone().enumerate() {
                let mut values = &source.buffer.row(row)[source.column..][..depth];
                if let Some(norm) = source.norm {
                    let normed = scratch.at_least(depth);
                    normed.copy_from_slice(values);
                    isa.normalise(norm, normed);
                    values = normed;
                }
                isa.pack_row(format, values, tile, index, rows.len());
            }
        };
        if rows * depth < PARALLEL_PACKING {
            (0..tiling.count).for_each(|tile| pack_tile(0, tile));
        } else {
            pool.run(tiling.count, &pack_tile);
        }
    }
}
