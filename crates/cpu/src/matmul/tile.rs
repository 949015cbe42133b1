//! The matmul kernel for floats: a tile of rows times a run of panels. It serves the linear layers
//! and both of attention's products.
//!
//! Each output is one lane of one accumulator, which adds the products in order of depth. So the
//! result is bit-identical for any number of rows in the tile.

use super::layout::{BLOCK_WORDS, PanelFormat, Strides};
use super::prefetch::{Part, Prefetcher};
use crate::simd::Simd;

pub struct Product<'a> {
    pub format: PanelFormat,
    pub rows: usize,
    pub tile: *const u32,
    /// A whole number of the format's blocks.
    pub depth: usize,
    pub panels: *const u8,
    pub panel_count: usize,
    pub strides: Strides,
    pub out: *mut f32,
    pub out_stride: usize,
    /// Whether to add to the sums already in `out`.
    pub resume: bool,
    pub ahead: Part<'a>,
}

/// # Safety
///
/// `S` must be supported, and the product's pointers valid for the sizes that it gives.
pub unsafe fn multiply<S: Simd>(product: &Product) {
    macro_rules! by_rows {
        ($format:ident) => {
            by_rows!($format: 1 2 3 4 5 6 7 8 9 10 11 12)
        };
        ($format:ident: $($rows:literal)*) => {
            match product.rows {
                // SAFETY: the caller upholds this function's safety requirements.
                $($rows if const { $rows <= S::TILE_ROWS } => unsafe {
                    S::enter(#[inline(always)] || run::<S, $format, $rows>(product))
                },)*
                rows => unreachable!("a tile of {rows} rows"),
            }
        };
    }
    match product.format {
        PanelFormat::F32 => by_rows!(F32),
        PanelFormat::F16 => by_rows!(F16),
        PanelFormat::Bf16 if const { !S::BF16_DOT } => by_rows!(Bf16),
        PanelFormat::Bf16Pairs if const { S::BF16_DOT } => by_rows!(Bf16Pairs),
        format => unreachable!("{format:?} on {}", S::NAME),
    }
}

/// A [`PanelFormat`] as a type, so that each gets a loop of its own.
trait Fixed {
    const FORMAT: PanelFormat;
}

macro_rules! fixed {
    ($($format:ident)*) => {$(
        struct $format;
        impl Fixed for $format {
            const FORMAT: PanelFormat = PanelFormat::$format;
        }
    )*};
}
fixed!(F32 F16 Bf16 Bf16Pairs);

type Sums<S, const ROWS: usize> = [[<S as Simd>::Vector; 2]; ROWS];

struct Cursor {
    tile: *const u32,
    panel: *const u8,
    strides: Strides,
    prefetcher: Prefetcher,
}

#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    reason = "an iterator's closure would be compiled without the instruction set"
)]
unsafe fn run<S: Simd, F: Fixed, const ROWS: usize>(product: &Product) {
    let Product { tile, panels, strides, out_stride, .. } = *product;
    let blocks = F::FORMAT.blocks(product.depth);
    let prefetcher = Prefetcher::new(product.ahead, product.panel_count * blocks);
    let mut at = Cursor { tile, panel: panels, strides, prefetcher };
    for panel in 0..product.panel_count {
        // SAFETY: the cursor stays within `depth` of the tile and of this panel, and `out` is used
        // for `ROWS` rows of this panel's columns. The caller guarantees that all three are valid.
        unsafe {
            (at.tile, at.panel) = (tile, panels.add(panel * strides.panel));
            let first = product.out.add(panel * 2 * S::LANES);
            let out = |row: usize, half: usize| first.add(row * out_stride + half * S::LANES);
            let mut sums = [[S::splat(0); 2]; ROWS];
            if product.resume {
                for row in 0..ROWS {
                    sums[row] = [S::load(out(row, 0).cast()), S::load(out(row, 1).cast())];
                }
            }
            for _ in 0..blocks {
                block::<S, F, ROWS>(&mut at, &mut sums);
            }
            for row in 0..ROWS {
                for half in 0..2 {
                    S::store(out(row, half), sums[row][half]);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn block<S: Simd, F: Fixed, const ROWS: usize>(at: &mut Cursor, sums: &mut Sums<S, ROWS>) {
    at.prefetcher.round::<S>();
    // SAFETY: the cursor is at the start of a block of the tile and of the panel.
    unsafe {
        if const { ROWS == S::TILE_ROWS } {
            // Long prompts spend their time here, and the compiler finds this too large to unroll.
            macro_rules! each {
                ($($index:literal)*) => { $(word::<S, F, ROWS>(at, $index, sums);)* };
            }
            each!(0 1 2 3 4 5 6 7);
        } else {
            for index in 0..BLOCK_WORDS {
                word::<S, F, ROWS>(at, index, sums);
            }
        }
        at.tile = at.tile.add(ROWS * BLOCK_WORDS);
        at.panel = at.panel.add(at.strides.block);
    }
}

#[inline(always)]
unsafe fn word<S: Simd, F: Fixed, const ROWS: usize>(
    at: &Cursor,
    index: usize,
    sums: &mut Sums<S, ROWS>,
) {
    let half_bytes = F::FORMAT.word_bytes(S::LANES);
    // SAFETY: the word is within the cursor's block.
    unsafe {
        let from = at.panel.add(index * at.strides.word);
        let columns = match F::FORMAT {
            PanelFormat::F32 | PanelFormat::Bf16Pairs => {
                [S::load(from), S::load(from.add(half_bytes))]
            }
            PanelFormat::F16 => [S::load_f16(from), S::load_f16(from.add(half_bytes))],
            PanelFormat::Bf16 => S::load_bf16(from),
        };
        for (row, sums) in sums.iter_mut().enumerate() {
            let x = S::splat(*at.tile.add(row * BLOCK_WORDS + index));
            for (sum, columns) in sums.iter_mut().zip(columns) {
                *sum = match F::FORMAT {
                    PanelFormat::F32 | PanelFormat::F16 | PanelFormat::Bf16 => {
                        S::dot_f32(*sum, x, columns)
                    }
                    PanelFormat::Bf16Pairs => S::dot_bf16(*sum, x, columns),
                };
            }
        }
    }
}
