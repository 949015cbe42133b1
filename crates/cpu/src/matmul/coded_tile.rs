//! The matmul kernel for quantised weights. It unpacks each group of a panel once, and multiplies
//! every row of the tile by it.
//!
//! A block's products are integers, whose sum is exact, and each output accumulates the blocks in
//! order of depth. So the result is bit-identical for any number of rows in the tile.

#![allow(
    clippy::needless_range_loop,
    reason = "an iterator's closure would be compiled without the instruction set"
)]

use std::mem::MaybeUninit;
use std::ops::Range;

use wingbeat_model::coding::{Coding, Levels, Offsets, Steps};

use super::coded_layout::{
    ByteDot, CodedPanels, GROUP_WORDS, MOST_BLOCK_GROUPS, TRAILER_WORDS, block_groups, block_words,
    byte_masks,
};
use super::layout::Instruction;
use super::matrix::STRIP;
use super::prefetch::{Part, Prefetcher};
use crate::simd::{Both, Simd};

/// This is enough rows to amortise the unpacking, while the tile's sums still fit in the L1 cache.
pub const TILE_ROWS: usize = 48;
const SCALING_AHEAD: usize = 1024;

/// A tile times a run of strips.
pub struct CodedProduct<'a> {
    pub panels: &'a CodedPanels,
    pub rows: usize,
    /// The packed activations. The rows are interleaved block by block.
    pub tile: *const u32,
    /// The starts of the matrix's codes, and of its scales, offsets and steps.
    pub codes: *const u8,
    pub scaling: *const u8,
    /// The strips are numbered across all the matrix's blocks.
    pub strips: Range<usize>,
    /// `rows` rows of [`STRIP`] for each strip.
    pub out: *mut f32,
    pub ahead: Part<'a>,
}

/// A kernel's `KIND` is the bit width of plain integer codes, or one of these values.
const IQ4: usize = 0;
const FP8: usize = 1;
const FP4: usize = 7;
const ROTATED: usize = 9;

/// # Safety
///
/// `S` must be supported and the panels laid out for it, and the product's pointers must be valid
/// for the sizes that it gives.
pub unsafe fn multiply<S: Simd>(product: &CodedProduct) {
    let Coding { levels, offsets, steps, .. } = product.panels.coding;
    let kind = match levels {
        Levels::Integer { bits, .. } => bits,
        Levels::Iq4 => IQ4,
        Levels::Fp4 => FP4,
        Levels::Fp8 => FP8,
        Levels::Rotated => ROTATED,
    };
    macro_rules! among {
        ($(($kind:tt, $halves:literal, $offsets:literal))*) => {
            match (kind, steps == Steps::OfHalves, offsets != Offsets::Zero) {
                // SAFETY: the caller upholds this function's safety requirements.
                $(($kind, $halves, $offsets) => unsafe {
                    Kernel::<S, $kind, $halves, $offsets>::enter(product)
                },)*
                _ => unreachable!("{:?}", product.panels.coding),
            }
        };
        ($($bits:literal)*) => {
            among!((IQ4, false, false) (FP4, false, false) (FP8, false, false) (ROTATED, false, false)
                $(($bits, false, false) ($bits, false, true) ($bits, true, false) ($bits, true, true))*)
        };
    }
    among!(2 3 4 5 6 8)
}

/// Repeats the body with constant indices. The compiler finds these loops too large to unroll.
macro_rules! unrolled {
    ($index:ident < $count:expr => $body:block) => {
        unrolled!($index, $count, $body; 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $count:expr, $body:block; $($each:literal)*) => {
        if const { S::NATIVE } {
            $(if const { $each < $count } {
                let $index: usize = $each;
                $body
            })*
        } else {
            for &$index in std::hint::black_box(&[$($each),*][..]) {
                let $index: usize = $index;
                if $index < $count $body
            }
        }
    };
}

/// One word of codes, as the one, two or four operands that the instruction needs for it.
type Operands<S> = [Both<S>; 4];

/// Unpacked operands are stored here explicitly, because the compiler's own spills are not aligned
/// to cache lines.
#[repr(align(64))]
struct Unpacked<S: Simd>([Operands<S>; GROUP_WORDS]);

/// The weights for one block or half block, which are the same for every row.
struct Weights<'a, S: Simd> {
    /// The start of each of the block's `groups`.
    codes: [*const u8; MOST_BLOCK_GROUPS],
    groups: usize,
    table: &'a [u8; 16],
    part: usize,
    scale: Both<S>,
    offset: Both<S>,
}

#[repr(align(64))]
struct Sums<S: Simd>([Both<S>; TILE_ROWS]);

struct Kernel<S, const KIND: usize, const HALVES: bool, const OFFSETS: bool>(S);

impl<S: Simd, const KIND: usize, const HALVES: bool, const OFFSETS: bool>
    Kernel<S, KIND, HALVES, OFFSETS>
{
    const LEVELS: Levels = match KIND {
        IQ4 => Levels::Iq4,
        FP4 => Levels::Fp4,
        FP8 => Levels::Fp8,
        ROTATED => Levels::Rotated,
        bits => Levels::unsigned(bits),
    };
    const INSTRUCTION: Instruction = S::BYTE_DOT.instruction(Self::LEVELS);
    const OPERANDS: usize = 4 / Self::INSTRUCTION.products();
    const PARTS: usize = if HALVES { 2 } else { 1 };
    const WORDS: usize = GROUP_WORDS / Self::PARTS;
    const BLOCK_GROUPS: usize = block_groups(Self::LEVELS);
    const ROW_WORDS: usize = block_words(Self::LEVELS, Self::INSTRUCTION);
    /// Whether the codes are integers of 8 bits, which need no unpacking.
    const BYTES: bool = KIND == 8 || KIND == ROTATED;
    /// Whether unpacked codes stay in registers. That needs 32 registers, which the instruction
    /// sets with 12-row float tiles have.
    const FITS_REGISTERS: bool = S::TILE_ROWS == 12 && Self::OPERANDS == 1 && !Self::BYTES;
    /// Whether products are first added up in `i16`.
    const IN_PAIRS: bool =
        matches!((S::BYTE_DOT, Self::INSTRUCTION), (ByteDot::Pairs, Instruction::I8));
    /// Whether codes are widened with their signs, so that their sums need no correction.
    const WIDENED: bool = Self::BYTES && Self::OPERANDS == 2;
    /// How many words can be accumulated in an `i16` without overflow. Each adds up to 2 x 127
    /// times a code.
    const RUN: usize = match KIND {
        5 => 4,
        6 => 2,
        _ => 8,
    };

    #[inline(always)]
    unsafe fn enter(product: &CodedProduct) {
        // SAFETY: the caller upholds this function's safety requirements.
        unsafe {
            if const { S::NATIVE } && product.rows == 1 {
                S::enter(
                    #[inline(always)]
                    || Self::run::<true>(product),
                );
            } else {
                S::enter(
                    #[inline(always)]
                    || Self::run::<false>(product),
                );
            }
        }
    }

    /// With `ALONE`, the one row's sums stay in registers.
    #[inline(always)]
    unsafe fn run<const ALONE: bool>(product: &CodedProduct) {
        let (panels, rows) = (*product.panels, if ALONE { 1 } else { product.rows });
        let (coding, per_strip) = (panels.coding, STRIP / (2 * S::LANES));
        let (before, count) = (product.strips.start * per_strip, product.strips.len() * per_strip);
        let mut prefetcher = Prefetcher::new(product.ahead, count * panels.groups);
        if const { KIND == ROTATED } {
            prefetcher.slow_down(Self::passes(rows));
        }
        // A panel's sums are accumulated contiguously here, whatever the output's stride.
        let mut own = MaybeUninit::<Sums<S>>::uninit();
        let sums: *mut f32 = own.as_mut_ptr().cast();
        assert!(rows <= TILE_ROWS);
        // SAFETY: the pointers stay within the strips' groups and the tile's, and `out` is used for
        // `rows` rows of the strips. The caller guarantees that all three are valid.
        unsafe {
            let mut scaling = product.scaling.add(before * panels.scaling_bytes());
            let (zero, lowest) = (S::splat(0), S::splat(f32::from(panels.lowest()).to_bits()));
            let table = Self::LEVELS.table().map(|level| level.wrapping_sub(panels.lowest()) as u8);
            for panel in 0..count {
                let mut alone = [zero; 2];
                let sums = if ALONE { (&raw mut alone).cast() } else { sums };
                for row in 0..rows {
                    sums.cast::<Both<S>>().add(row).write([zero; 2]);
                }
                let first = (before + panel) * panels.groups;
                let (mut tile, mut factors, mut left) = (product.tile, [[zero; 2]; 2], 0);
                for group in (0..panels.groups).step_by(Self::BLOCK_GROUPS) {
                    if left == 0 {
                        (factors, left) = (Self::factors(coding, &mut scaling), coding.span);
                    }
                    left -= Self::BLOCK_GROUPS;
                    let groups = Self::BLOCK_GROUPS.min(panels.groups - group).max(1);
                    let mut codes = [product.codes; MOST_BLOCK_GROUPS];
                    for at in 0..Self::BLOCK_GROUPS {
                        codes[at] =
                            product.codes.wrapping_add(panels.group_start(first + group + at));
                    }
                    if const { KIND != ROTATED } {
                        prefetcher.round::<S>();
                    }
                    unrolled!(part, Self::PARTS, {
                        let [scale, mut offset] = match HALVES || coding.steps != Steps::Ones {
                            true => Self::stepped(factors, &mut scaling),
                            false => factors,
                        };
                        for half in 0..2 {
                            offset[half] = S::mul_add(lowest, scale[half], offset[half]);
                        }
                        let mut weights = Weights { codes, groups, table: &table, part, scale, offset };
                        if const { ALONE } {
                            Self::add::<1, true>(&weights, std::ptr::null(), tile, sums, &mut prefetcher);
                        } else {
                            Self::pass(&mut weights, tile, sums, rows, &mut prefetcher);
                        }
                    }; 0 1);
                    tile = tile.add(rows * Self::ROW_WORDS);
                }
                for row in 0..rows {
                    let out = product.out.add((row * count + panel) * 2 * S::LANES);
                    out.cast::<Both<S>>().write_unaligned(sums.cast::<Both<S>>().add(row).read());
                }
            }
        }
    }

    /// Loads a span's scales and offsets, and advances `from`.
    #[inline(always)]
    unsafe fn factors(coding: Coding, from: &mut *const u8) -> [Both<S>; 2] {
        // SAFETY: `from` is at the start of a span.
        unsafe {
            let mut factors = [[S::splat(0); 2]; 2];
            for which in 0..1 + usize::from(OFFSETS) {
                S::prefetch(from.wrapping_add(SCALING_AHEAD));
                for half in 0..2 {
                    factors[which][half] =
                        if coding.wide { S::load(*from) } else { S::load_f16(*from) };
                    *from = from.add(S::LANES * coding.factor_bytes());
                }
            }
            for half in 0..2 {
                if KIND == FP8 {
                    factors[0][half] = S::mul(factors[0][half], S::splat(256f32.to_bits()));
                } else if OFFSETS && coding.offsets == Offsets::ZeroPoints {
                    let negative = S::mul(factors[0][half], S::splat((-1f32).to_bits()));
                    factors[1][half] = S::mul(factors[1][half], negative);
                }
            }
            factors
        }
    }

    /// Multiplies `factors` by the next steps, and advances `from`.
    #[inline(always)]
    unsafe fn stepped(mut factors: [Both<S>; 2], from: &mut *const u8) -> [Both<S>; 2] {
        S::prefetch(from.wrapping_add(SCALING_AHEAD));
        for which in 0..1 + usize::from(OFFSETS) {
            for half in 0..2 {
                // SAFETY: `from` is within a group's steps.
                unsafe {
                    factors[which][half] = S::mul(factors[which][half], S::load_i8(*from));
                    *from = from.add(S::LANES);
                }
            }
        }
        factors
    }

    /// Unpacks one operand. `index` is the word's index within the current part of the group.
    #[inline(always)]
    unsafe fn unpack(weights: &Weights<S>, group: usize, index: usize, operand: usize) -> Both<S> {
        let (codes, word) = (weights.codes[group], weights.part * Self::WORDS + index);
        // SAFETY: `codes` is the start of a group of a panel.
        unsafe {
            let mut both = [S::splat(0); 2];
            for half in 0..2 {
                let vector = 2 * (word * Self::OPERANDS + operand) + half;
                both[half] = if const { KIND == FP8 } {
                    S::load_fp8(codes.add(vector * S::LANES))
                } else if const { Self::WIDENED } {
                    S::load_i8_pairs(codes.add(vector * 2 * S::LANES))
                } else if const { Self::BYTES } {
                    S::load(codes.add(vector * 4 * S::LANES))
                } else if const { KIND == IQ4 || KIND == FP4 } {
                    let bytes = S::look_up(
                        weights.table,
                        Self::bytes(codes.add(half * 4 * S::LANES), word),
                    );
                    match (Self::OPERANDS, operand) {
                        (1, _) => bytes,
                        (_, 0) => S::and(bytes, S::splat(0x00ff_00ff)),
                        _ => S::shift_right(bytes, 8),
                    }
                } else {
                    Self::bytes(codes.add(half * 4 * S::LANES), word)
                };
            }
            both
        }
    }

    /// Reassembles one word's codes from their bit planes.
    #[inline(always)]
    unsafe fn bytes(codes: *const u8, word: usize) -> S::Vector {
        let bits = Self::LEVELS.bits();
        // SAFETY: a group has a line of two vectors for each bit of its codes.
        unsafe {
            let mut bytes = S::splat(0);
            unrolled!(size, 8, {
                if bits & size != 0 {
                    let low = bits & !(2 * size - 1);
                    let bit = 8 * low + word * size;
                    let line = S::load(codes.add(bit / 8 * 8 * S::LANES));
                    let moved = match (bit % 8).checked_sub(low) {
                        Some(excess) => S::shift_right(line, excess),
                        None => S::shift_left(line, low - bit % 8),
                    };
                    bytes = S::or(bytes, S::and(moved, S::splat(byte_masks(size) << low)));
                }
            }; 4 2 1);
            bytes
        }
    }

    /// Unpacks the weights, and multiplies all the rows by them.
    #[inline(always)]
    unsafe fn pass(
        weights: &mut Weights<S>,
        mut tile: *const u32,
        mut sums: *mut f32,
        mut rows: usize,
        prefetcher: &mut Prefetcher,
    ) {
        let mut unpacked = MaybeUninit::<Unpacked<S>>::uninit();
        let mut words: *mut Operands<S> = unpacked.as_mut_ptr().cast();
        // 8-bit codes need no unpacking, so they are loaded directly from the panel.
        if const { !Self::BYTES } {
            unrolled!(word < Self::WORDS => {
                for operand in 0..Self::OPERANDS {
                    // SAFETY: the weights are those of one group, and `unpacked` has room for each
                    // operand.
                    unsafe { words.add(word).cast::<Both<S>>().add(operand).write(Self::unpack(weights, 0, word, operand)) };
                }
            });
            if const { !Self::FITS_REGISTERS } {
                words = std::hint::black_box(words);
            }
        }
        macro_rules! at_once {
            ($($rows:literal)*) => {$(
                if const { Self::takes_at_once($rows) } {
                    while rows >= $rows {
                        if const { KIND == 8 } {
                            // Without this, the compiler loads all the operands first and has to
                            // spill them.
                            weights.codes[0] = std::hint::black_box(weights.codes[0]);
                        }
                        // SAFETY: the tile and the sums have this many rows left.
                        unsafe {
                            Self::add::<$rows, false>(weights, words, tile, sums, prefetcher);
                            tile = tile.add($rows * Self::ROW_WORDS);
                            sums = sums.add($rows * 2 * S::LANES);
                        }
                        rows -= $rows;
                    }
                }
            )*};
        }
        at_once!(6 4 3 2 1);
    }

    /// Whether a loop is generated for this many rows. More rows share each operand load, but `i16`
    /// sums need twice the registers, and operands that stay in registers need sixteen.
    const fn takes_at_once(rows: usize) -> bool {
        match (S::NATIVE, Self::IN_PAIRS, Self::FITS_REGISTERS) {
            (false, ..) => rows == 1,
            (_, true, true) => matches!(rows, 2 | 1),
            (_, true, false) => matches!(rows, 3 | 1),
            _ if Self::OPERANDS == 2 => matches!(rows, 6 | 2 | 1),
            _ if Self::BYTES => matches!(rows, 6 | 4 | 2 | 1),
            _ => matches!(rows, 4 | 2 | 1),
        }
    }

    /// How many times [`Kernel::pass`] goes over the weights.
    #[inline(always)]
    fn passes(mut rows: usize) -> usize {
        let mut passes = 0;
        for at_once in [6, 4, 3, 2, 1] {
            if Self::takes_at_once(at_once) {
                (passes, rows) = (passes + rows / at_once, rows % at_once);
            }
        }
        passes
    }

    /// With `ALONE` or 8 bits, `unpacked` is not read: each word is unpacked as it is needed.
    #[inline(always)]
    unsafe fn add<const ROWS: usize, const ALONE: bool>(
        weights: &Weights<S>,
        unpacked: *const Operands<S>,
        tile: *const u32,
        sums: *mut f32,
        prefetcher: &mut Prefetcher,
    ) {
        let part = weights.part;
        let trailer = Self::ROW_WORDS - TRAILER_WORDS;
        // SAFETY: the tile and the sums have `ROWS` rows, and `pass` wrote the operands that are read.
        unsafe {
            macro_rules! splat {
                ($row:expr, $word:expr) => {
                    S::splat(*tile.add($row * Self::ROW_WORDS + $word))
                };
            }
            let (mut exact, mut pairs) = ([[S::splat(0); 2]; ROWS], [[S::splat(0); 2]; ROWS]);
            if !OFFSETS && KIND != FP8 && !Self::WIDENED {
                for row in 0..ROWS {
                    exact[row] = [splat!(row, trailer + 1 + part); 2];
                }
            }
            for group in 0..weights.groups.min(Self::BLOCK_GROUPS) {
                if const { KIND == ROTATED } {
                    prefetcher.tick::<S>();
                }
                unrolled!(word < Self::WORDS => {
                    unrolled!(operand, Self::OPERANDS, {
                        let both = match const { ALONE || Self::BYTES } {
                            true => Self::unpack(weights, group, word, operand),
                            false => unpacked.add(word).cast::<Both<S>>().add(operand).read(),
                        };
                        for row in 0..ROWS {
                            let x = splat!(row, (group * GROUP_WORDS + part * Self::WORDS + word) * Self::OPERANDS + operand);
                            if const { matches!(Self::INSTRUCTION, Instruction::I16) } {
                                let starts = KIND == 8 && word + operand == 0;
                                exact[row] = S::dot_i16_both((!starts).then_some(exact[row]), x, both);
                                continue;
                            }
                            for half in 0..2 {
                                let codes = both[half];
                                let (sum, pair) = (&mut exact[row][half], &mut pairs[row][half]);
                                match const { Self::INSTRUCTION } {
                                    Instruction::I8 if const { Self::IN_PAIRS } => {
                                        *pair = match word % Self::RUN {
                                            0 => S::byte_pairs(codes, x),
                                            _ => S::dot_bytes(*pair, codes, x),
                                        };
                                        if (word + 1).is_multiple_of(Self::RUN) || word + 1 == Self::WORDS {
                                            *sum = S::add_pairs(*sum, *pair);
                                        }
                                    }
                                    Instruction::I8 => *sum = S::dot_bytes(*sum, codes, x),
                                    _ => *sum = S::dot_f32(*sum, x, codes),
                                }
                            }
                        }
                    }; 0 1 2 3);
                });
            }
            for row in 0..ROWS {
                for half in 0..2 {
                    let (place, scale) =
                        (sums.add((2 * row + half) * S::LANES), weights.scale[half]);
                    let mut sum = S::load(place.cast());
                    if KIND == FP8 {
                        sum = S::mul_add(exact[row][half], scale, sum);
                    } else {
                        let scale = S::mul(scale, splat!(row, trailer));
                        sum = S::mul_add(S::i32_to_f32(exact[row][half]), scale, sum);
                    }
                    if OFFSETS {
                        sum =
                            S::mul_add(weights.offset[half], splat!(row, trailer + 1 + part), sum);
                    }
                    S::store(place, sum);
                }
            }
        }
    }
}
