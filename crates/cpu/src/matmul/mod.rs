//! Runs a linear layer on the thread pool. It packs the input rows into tiles, and then streams the
//! weights through the kernel.

pub mod arena;
pub mod coded_layout;
pub mod coded_rows;
pub mod coded_tile;
pub mod epilogue;
pub mod layout;
pub mod matrix;
pub mod prefetch;
pub mod tile;
pub mod tuning;

use coded_tile::CodedProduct;
use epilogue::{Epilogue, MOST_SUMS};
use layout::Partition;
use matrix::{Layout, Matrix, STRIP};
use tile::Product;
use wingbeat_model::Norm;

use crate::runtime::kernels::Isa;
use crate::runtime::memory::{Aligned, Buffer, Shared};
use crate::runtime::thread_pool::{PerThread, ThreadPool, share_of};

/// A task multiplies a band of tiles by one strip. The band should stay in the core's private cache
/// from strip to strip, and be long enough to amortise reading the strip.
const BAND_BYTES: usize = 600 << 10;
const BAND_TILES: (usize, usize) = (4, 8);
/// Tiles for quantised weights have many rows, so a band has fewer of them and each is packed in
/// parts.
const CODED_BAND_TILES: (usize, usize) = (1, 4);
const CODED_PACKING_ROWS: usize = 4;
/// With a single tile, one call handles several strips, up to this many bytes. Memory bandwidth
/// that a core leaves unused between strips cannot be recovered.
const RUN_BYTES: usize = 512 << 10;

pub struct Source<'a> {
    pub buffer: &'a Buffer,
    pub column: usize,
    pub norm: Option<&'a Norm>,
    /// The buffer row of each input row. `None` means the buffer's first rows.
    pub rows: Option<&'a [usize]>,
}

impl<'a> Source<'a> {
    pub fn plain(buffer: &'a Buffer) -> Self {
        Self { buffer, column: 0, norm: None, rows: None }
    }
}

pub struct Target<'a> {
    pub buffer: &'a mut Buffer,
    pub column: usize,
    pub add: bool,
}

impl<'a> Target<'a> {
    pub fn plain(buffer: &'a mut Buffer) -> Self {
        Self { buffer, column: 0, add: false }
    }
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
        let (tile_rows, row_words, band_tiles) = match &matrix.layout {
            Layout::Floats(panels) => {
                (self.isa.tile_rows(), panels.format.row_words(panels.depth), BAND_TILES)
            }
            Layout::Codes(panels, _) => {
                (coded_tile::TILE_ROWS, panels.row_words(), CODED_BAND_TILES)
            }
        };
        let tiling = Partition::new(rows, tile_rows);
        self.pack(pool, rows, tiling, row_words, source, matrix);

        let Self { isa, tiles, scratch } = &*self;
        let fitting = BAND_BYTES / (tile_rows * row_words * 4);
        let bands = Partition::new(tiling.count, fitting.clamp(band_tiles.0, band_tiles.1));
        assert!(target.column + matrix.outputs <= target.buffer.stride);
        let (out_stride, out) = (target.buffer.stride, target.buffer.shared());
        let (tasks, threads) = (matrix.strips.count * bands.count, pool.threads());
        let longest_run = match tiling.count {
            1 => (RUN_BYTES / matrix.strip_bytes()).min(MOST_SUMS / rows).max(1),
            _ => 1,
        };
        pool.run_in_runs(tasks, longest_run, &|thread, run| {
            let (first, band) =
                (run.start % matrix.strips.count, bands.rows(run.start / matrix.strips.count));
            let (strips, share) = (first..first + run.len(), share_of(tasks, thread, threads));
            let next = if share.start <= run.start && run.end < share.end {
                matrix.start_of(block, strips.end % matrix.strips.count)
            } else {
                matrix.start_after(thread, threads)
            };
            let ahead = matrix.ahead(block, &strips, next, tiling);
            let mut scratch = scratch.get(thread);
            for (index, tile) in band.clone().enumerate() {
                let rows = tiling.rows(tile);
                let columns = strips.len() * STRIP;
                let sums = scratch.at_least(rows.len() * columns);
                let tile = tiles[rows.start * row_words..rows.end * row_words].as_ptr();
                let ahead = ahead.part(index, band.len());
                let out_start = rows.start * out_stride + target.column;
                let epilogue = Epilogue {
                    matrix,
                    block,
                    strips: strips.clone(),
                    out: &out,
                    out_start,
                    out_stride,
                    add: target.add,
                };
                epilogue.prefetch_outputs(rows.len());
                match &matrix.layout {
                    Layout::Floats(panels) => {
                        let product = Product {
                            format: panels.format,
                            rows: rows.len(),
                            tile,
                            depth: panels.format.padded(panels.depth),
                            panels: matrix.strip_at(block, first),
                            panel_count: columns / panels.width,
                            strides: panels.strides,
                            out: sums.as_mut_ptr(),
                            out_stride: columns,
                            resume: false,
                            ahead,
                        };
                        // SAFETY: the tile, the strips and the sums were each just cut to these sizes.
                        unsafe { isa.multiply(&product) };
                    }
                    Layout::Codes(panels, _) => {
                        let (codes, scaling) = matrix.codes_and_scaling();
                        let first = matrix.index_of(block, first);
                        let product = CodedProduct {
                            panels,
                            rows: rows.len(),
                            tile,
                            codes,
                            scaling,
                            strips: first..first + strips.len(),
                            out: sums.as_mut_ptr(),
                            ahead,
                        };
                        // SAFETY: as above, and the arena laid the panels out for this instruction set.
                        unsafe { isa.multiply_coded(&product) };
                    }
                }
                // SAFETY: each pair of a tile and a strip belongs to one task only, and a row's
                // outputs were checked to end before the next row.
                unsafe { isa.epilogue(&epilogue, sums.as_chunks_mut().0) };
            }
        });
    }

    fn pack(
        &mut self,
        pool: &mut ThreadPool,
        rows: usize,
        tiling: Partition,
        row_words: usize,
        source: Source,
        matrix: &Matrix,
    ) {
        let (isa, scratch, depth) = (self.isa, &self.scratch, matrix.depth);
        let tiles = Shared::new(self.tiles.at_least(rows * row_words));
        let part_rows = match matrix.layout {
            Layout::Floats(_) => isa.tile_rows(),
            Layout::Codes(..) => CODED_PACKING_ROWS,
        };
        let parts = rows.div_ceil(tiling.count).div_ceil(part_rows);
        let pack_part = |thread, task| {
            let (rows, mut scratch) = (tiling.rows(task / parts), scratch.get(thread));
            let (normed, ordered) = scratch.at_least(2 * depth).split_at_mut(depth);
            let start = rows.start * row_words;
            for (index, row) in
                rows.clone().enumerate().skip(task % parts * part_rows).take(part_rows)
            {
                let row = source.rows.map_or(row, |rows| rows[row]);
                let mut values = &source.buffer.row(row)[source.column..][..depth];
                if let Some(norm) = source.norm {
                    normed.copy_from_slice(values);
                    isa.normalise(norm, normed);
                    values = normed;
                }
                match &matrix.layout {
                    Layout::Floats(panels) => {
                        // SAFETY: a float tile is packed by a single task, and tiles have no row in
                        // common.
                        let tile = unsafe { tiles.part(start, rows.len() * row_words) };
                        isa.pack_row(panels.format, values, tile, index, rows.len());
                    }
                    Layout::Codes(panels, coded) => {
                        if let Some(order) = &coded.order {
                            ordered
                                .iter_mut()
                                .zip(&**order)
                                .for_each(|(to, &at)| *to = values[at as usize]);
                            values = ordered;
                        }
                        let words = panels.block_words();
                        let tile = tiles.pointer(start, rows.len() * row_words);
                        // SAFETY: the words are this row's in each of the tile's blocks.
                        unsafe {
                            isa.pack_coded(
                                panels,
                                values,
                                tile.add(index * words),
                                rows.len() * words,
                            )
                        };
                    }
                }
            }
        };
        pool.run_unless_small(tiling.count * parts, rows * depth, &pack_part);
    }
}
