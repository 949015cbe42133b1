//! Quantises activations to the integers that quantised weights are multiplied by.
//!
//! A row is cut into blocks that each get their own scale, so the result depends only on the row
//! itself. No fused multiply-add is used, so every CPU gives the same bits.

#![allow(
    clippy::needless_range_loop,
    reason = "an iterator's closure would be compiled without the instruction set"
)]

use half::f16;
use wingbeat_device::quantize::ROUNDER;
use wingbeat_model::Tensor;
use wingbeat_model::coding::{Coding, GROUP, Group, Levels, Offsets, Steps};
use wingbeat_model::rotation::FACTORS;

use super::coded_layout::{ByteDot, CodedPanels, MOST_BLOCK_GROUPS, TRAILER_WORDS};
use super::layout::Instruction;
use crate::runtime::kernels;
use crate::simd::Simd;

const ROTATED_BLOCK: usize = MOST_BLOCK_GROUPS * GROUP;
const FEWEST_LANES: usize = 4;

/// Quantises a matrix to the CPU's int8 format. Its rows are rotated and rounded exactly as
/// activations are.
pub fn rotated(source: Tensor) -> Tensor {
    let (isa, columns, groups) = (kernels::supported()[0], source.columns, source.groups_per_row());
    let (coding, byte_dot) = (Coding::ROTATED, ByteDot::Signed);
    let panels = CodedPanels { coding, width: 1, groups, streams: 1, stream_bytes: 0, byte_dot };
    Tensor::of_groups(source.rows, columns, coding, move |rows, out| {
        let (mut values, mut words) =
            (vec![0.0; rows.len() * columns], vec![0; panels.row_words()]);
        source.read(rows, &mut values)?;
        for (values, out) in values.chunks(columns).zip(out.chunks_mut(groups)) {
            // SAFETY: `words` has the size of one row with contiguous blocks.
            unsafe { isa.pack_coded(&panels, values, words.as_mut_ptr(), panels.block_words()) };
            for (block, out) in words.chunks(panels.block_words()).zip(out.chunks_mut(coding.span))
            {
                let (levels, trailer) = block.split_at(ROTATED_BLOCK / 4);
                let exact = f32::from_bits(trailer[0]);
                let scale = f16::from_f32(exact).to_f32();
                for (&levels, out) in bytemuck::cast_slice(levels).iter().zip(out) {
                    *out = Group { levels, scale, ..Group::default() };
                    // A subnormal `f16` scale is imprecise, so the levels are adjusted to
                    // compensate.
                    if (scale - exact).abs() > exact / 1024.0 {
                        out.levels = levels.map(|it| (f32::from(it) * exact / scale).round() as i8);
                    }
                }
            }
        }
        Ok(())
    })
}

/// Quantises and packs one row of activations. Its blocks are written `stride` words apart,
/// starting at `to`.
///
/// # Safety
///
/// `S` must be supported. Those words must be valid, and no other thread may use them.
#[inline(always)]
pub unsafe fn pack_row<S: Simd>(panels: &CodedPanels, values: &[f32], to: *mut u32, stride: usize) {
    // SAFETY: the caller upholds this function's safety requirements.
    unsafe {
        match panels.coding.levels {
            Levels::Rotated => pack_blocks::<S, ROTATED_BLOCK>(panels, values, to, stride),
            _ => pack_blocks::<S, GROUP>(panels, values, to, stride),
        }
    }
}

/// [`pack_row`], for blocks of `N` values.
#[inline(always)]
unsafe fn pack_blocks<S: Simd, const N: usize>(
    panels: &CodedPanels,
    values: &[f32],
    to: *mut u32,
    stride: usize,
) {
    let (whole, rest) = values.as_chunks::<N>();
    let mut last = [0.0; N];
    last[..rest.len()].copy_from_slice(rest);
    let (instruction, lowest, count) = (panels.instruction(), panels.lowest(), N / S::LANES);
    let (is_narrow, has_offsets) =
        (instruction == Instruction::I8, panels.coding.offsets != Offsets::Zero);
    let has_halves = N == GROUP && panels.coding.steps == Steps::OfHalves;
    for index in 0..values.len().div_ceil(N) {
        let (values, to) = (whole.get(index).unwrap_or(&last), to.wrapping_add(index * stride));
        // SAFETY: a block has `count` vectors, and at most one block's words are written.
        unsafe {
            let Some(reach) = instruction.largest_integer().map(f32::from) else {
                to.cast::<[f32; N]>().write(*values);
                continue;
            };
            let mut vectors = [S::splat(0); ROTATED_BLOCK / FEWEST_LANES];
            for at in 0..count {
                vectors[at] = S::load(values.as_ptr().add(at * S::LANES).cast());
            }
            if N == ROTATED_BLOCK {
                for group in 0..MOST_BLOCK_GROUPS {
                    rotate::<S>(&mut vectors[group * GROUP / S::LANES..]);
                }
            }
            let mut largest = S::splat(0);
            for at in 0..count {
                largest = S::max(largest, S::and(vectors[at], S::splat(u32::MAX >> 1)));
            }
            let largest = S::max_of_lanes(largest);
            let inverse = S::splat(if largest > 1e-20 { reach / largest } else { 0.0 }.to_bits());

            // Levels are small integers, so their sums are exact in any order.
            let (rounder, mut sums) = (S::splat(ROUNDER.to_bits()), [S::splat(0); 2]);
            for at in 0..count {
                let shifted = S::add(S::mul(vectors[at], inverse), rounder);
                sums[2 * at / count] = S::add(sums[2 * at / count], S::sub(shifted, rounder));
                match is_narrow {
                    true => S::store_low_bytes(to.cast::<u8>().add(at * S::LANES), shifted),
                    false => S::store_low_halves(to.cast::<u16>().add(at * S::LANES), shifted),
                }
            }
            let sums = match has_halves {
                true => [S::sum_of_lanes(sums[0]), S::sum_of_lanes(sums[1])],
                false => [S::sum_of_lanes(S::add(sums[0], sums[1])), 0.0],
            };
            // A non-finite input makes a sum NaN, and the last term propagates that to the scale.
            let scale = largest * reach.recip() + 0.0 * (sums[0] + sums[1]);
            let mut trailer = [scale.to_bits(), 0, 0, 0];
            for half in 0..2 {
                trailer[1 + half] = match has_offsets {
                    true => (scale * sums[half]).to_bits(),
                    false => i32::from(lowest).wrapping_mul(whole_number(sums[half])) as u32,
                };
            }
            let words = N / instruction.products();
            to.add(words).cast::<[u32; TRAILER_WORDS]>().write(trailer);
        }
    }
}

/// Converts a float of magnitude below 2^22 to an integer. It is faster than `as`, which saturates.
#[inline(always)]
fn whole_number(value: f32) -> i32 {
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// [`wingbeat_model::rotation::rotate`], on the group that `vectors` starts with.
///
/// # Safety
///
/// `S` must be supported.
#[inline(always)]
unsafe fn rotate<S: Simd>(vectors: &mut [S::Vector]) {
    let count = GROUP / S::LANES;
    // SAFETY: there is a factor for each value of a group.
    unsafe {
        for at in 0..count {
            vectors[at] = S::mul(vectors[at], S::load(FACTORS.as_ptr().add(at * S::LANES).cast()));
        }
        for _ in 0..GROUP.ilog2() {
            let mut next = [[S::splat(0); 2]; GROUP / FEWEST_LANES / 2];
            for at in 0..count / 2 {
                let (a, b) = (vectors[at], vectors[count / 2 + at]);
                next[at] = S::interleave(S::add(a, b), S::sub(a, b));
            }
            for at in 0..count {
                vectors[at] = next[at / 2][at % 2];
            }
        }
    }
}
