//! A linear layer across the pool: pack the rows into tiles, then stream the weights past them.

use super::kernels::Isa;
use super::layout::Tiling;
use super::matrix::{Finish, Matrix, STRIP};
use super::memory::{Buffer, Shared, at_least};
use super::pool::{PerThread, Pool};
use super::tile::{CACHE_LINE, Product};
use crate::model::Norm;

/// How far ahead a single tile fetches weights, in bytes: about memory's latency times its rate.
const PREFETCH_DISTANCE: usize = 2048;
/// Packing fewer values than this is quicker than sharing the work.
const PARALLEL_PACKING: usize = 16_384;
/// The tiles in a task. Its strips come from memory once and then from the cache.
const TASK_TILES: usize = 16;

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
    tiles: Vec<u32>,
    scratch: PerThread<Vec<f32>>,
}

impl Matmul {
    pub fn new(isa: Isa, pool: &Pool) -> Self {
        Self { isa, tiles: Vec::new(), scratch: PerThread::new(pool) }
    }

    pub fn run(
        &mut self,
        pool: &mut Pool,
        rows: usize,
        source: Source,
        matrix: &Matrix,
        block: usize,
        target: Target,
    ) {
        let tiling = Tiling::new(rows, self.isa.tile_rows());
        self.pack(pool, rows, tiling, source, matrix);

        let Self { isa, tiles, scratch } = &*self;
        let panels = matrix.panels;
        let row_words = panels.format.row_words(panels.depth);
        let bands = Tiling::new(tiling.count, TASK_TILES);
        let (out_stride, out) = (target.buffer.stride, target.buffer.shared());
        pool.run(matrix.strips * bands.count, &|thread, task| {
            let (strip, band) = (task % matrix.strips, bands.rows(task / matrix.strips));
            let weights = matrix.strips_at(block, strip..strip + 1);
            let mut scratch = scratch.get(thread);
            for (index, tile) in band.clone().enumerate() {
                let rows = tiling.rows(tile);
                let sums = at_least(&mut scratch, rows.len() * STRIP);
                // Several tiles fetch the next strip between them, each a part.
                let ahead = match band.len() {
                    1 => PREFETCH_DISTANCE,
                    tiles => matrix.strip_bytes + index * matrix.strip_bytes / tiles,
                };
                let product = Product {
                    format: panels.format,
                    rows: rows.len(),
                    tile: tiles[rows.start * row_words..rows.end * row_words].as_ptr(),
                    depth: panels.format.padded(panels.depth),
                    panels: weights,
                    panel_count: STRIP / panels.width,
                    panel_bytes: panels.bytes,
                    out: sums.as_mut_ptr(),
                    out_stride: STRIP,
                    resume: false,
                    prefetch: weights.wrapping_add(ahead),
                    prefetch_step: CACHE_LINE.div_ceil(band.len()),
                };
                // SAFETY: the tile, the strip and the sums were each just cut to these sizes.
                unsafe { isa.multiply(&product) };
                isa.finish(Finish {
                    matrix,
                    strips: strip..strip + 1,
                    sums: sums.as_chunks_mut().0,
                    out: &out,
                    out_start: rows.start * out_stride + target.column,
                    out_stride,
                    add: target.add,
                });
            }
        });
    }

    fn pack(
        &mut self,
        pool: &mut Pool,
        rows: usize,
        tiling: Tiling,
        source: Source,
        matrix: &Matrix,
    ) {
        let (isa, scratch) = (self.isa, &self.scratch);
        let (format, depth) = (matrix.panels.format, matrix.panels.depth);
        let row_words = format.row_words(depth);
        let tiles = Shared::new(at_least(&mut self.tiles, rows * row_words));
        let pack_tile = |thread, tile| {
            let rows = tiling.rows(tile);
            // SAFETY: tiles have no row in common.
            let tile = unsafe { tiles.part(rows.start * row_words, rows.len() * row_words) };
            let mut scratch = scratch.get(thread);
            for (index, row) in rows.clone().enumerate() {
                let mut values = &source.buffer.row(row)[source.column..][..depth];
                if let Some(norm) = source.norm {
                    let normed = at_least(&mut scratch, depth);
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
