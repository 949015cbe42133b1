//! Attention's softmax over one split of the context, and the merging of splits.
//!
//! Scores are in units of `ln 2`, so that each weight is a power of two.

#![allow(
    clippy::needless_range_loop,
    reason = "an iterator's closure would be compiled without the instruction set"
)]

use std::f32::consts::LN_2;

use wingbeat_device::quantize::ROUNDER;

use super::cache::SPLIT;
use crate::layers::math::SPAN;
use crate::matmul::layout::{BLOCK_WORDS, PanelFormat};
use crate::simd::Simd;

/// Polynomials for `2^x` from -0.5 to 0.5, highest power first. `ROUGH` has a relative error of
/// 1e-4, far less than rounding its result to `bf16` adds. `FINE` has 4e-7.
const ROUGH: &[f32] = &[0.055_008_93, 0.242_210_95, 0.693_282_9, 1.0];
const FINE: &[f32] = &[0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, LN_2, 1.0];

/// `2^x` for `x` up to 0. It is exactly 1 at 0, and 0 below -86, which keeps products from becoming
/// subnormal. A NaN produced by arithmetic stays NaN.
///
/// # Safety
///
/// `S` must be supported.
#[inline(always)]
unsafe fn exp2<S: Simd>(x: S::Vector, polynomial: &[f32]) -> S::Vector {
    // SAFETY: the caller upholds this function's safety requirements.
    unsafe {
        let rounder = S::splat(ROUNDER.to_bits());
        let shifted = S::add(x, rounder);
        let rest = S::sub(x, S::sub(shifted, rounder));
        let mut near_one = S::splat(polynomial[0].to_bits());
        for coefficient in &polynomial[1..] {
            near_one = S::mul_add(near_one, rest, S::splat(coefficient.to_bits()));
        }
        S::zero_up_to(S::add_to_exponents(near_one, shifted), x, S::splat((-86f32).to_bits()))
    }
}

/// Packs `2^(score - max)` for each row of a tile's scores, and stores each row's maximum and sum
/// in `totals`. Only a row's first `len` scores are used, and `len` is a multiple of [`SPAN`].
///
/// # Safety
///
/// `S` must be supported.
#[inline(always)]
pub unsafe fn weigh<S: Simd>(
    format: PanelFormat,
    scores: &[[f32; SPLIT]],
    len: usize,
    tile: &mut [u32],
    totals: &mut [[f32; 2]],
) {
    let (rows, vectors) = (scores.len(), SPAN / S::LANES);
    assert!(len <= SPLIT && len.is_multiple_of(SPAN));
    assert!(tile.len() >= rows * format.row_words(len) && totals.len() == rows);
    // SAFETY: the sizes were just checked.
    unsafe {
        // Find all the maxima first, so that no row's exponentials stall waiting for its maximum.
        for row in 0..rows {
            // Start from a finite value, so that a fully masked row gets weights of 0 and not NaN.
            let mut max = [S::splat(f32::MIN.to_bits()); 2];
            let from = scores[row].as_ptr();
            for at in (0..len).step_by(2 * S::LANES) {
                max[0] = S::max(S::load(from.add(at).cast()), max[0]);
                max[1] =
                    S::max(S::load(from.add((at + S::LANES).min(len - S::LANES)).cast()), max[1]);
            }
            totals[row][0] = S::max_of_lanes(S::max(max[0], max[1]));
        }
        for row in 0..rows {
            // Weight `i` joins partial sum `i % SPAN`, whatever the vectors' width.
            let (max, mut sums) = (S::splat(totals[row][0].to_bits()), [S::splat(0); SPAN]);
            let (mut from, mut to) =
                (scores[row].as_ptr(), tile.as_mut_ptr().add(row * BLOCK_WORDS));
            for _ in 0..len / SPAN {
                let mut weights = [0.0; SPAN];
                for vector in 0..vectors {
                    let at = vector * S::LANES;
                    let below = S::sub(S::load(from.add(at).cast()), max);
                    if S::BF16_DOT && format == PanelFormat::Bf16Pairs {
                        let weight = exp2::<S>(below, ROUGH);
                        sums[vector] = S::add(sums[vector], weight);
                        S::store_bf16(to.cast::<u16>().add(at), weight);
                    } else {
                        let weight = exp2::<S>(below, FINE);
                        sums[vector] = S::add(sums[vector], weight);
                        S::store(weights.as_mut_ptr().add(at), weight);
                    }
                }
                from = from.add(SPAN);
                if S::BF16_DOT && format == PanelFormat::Bf16Pairs {
                    to = to.wrapping_add(rows * BLOCK_WORDS);
                } else {
                    for &block in weights.as_chunks::<BLOCK_WORDS>().0 {
                        to.cast::<[f32; BLOCK_WORDS]>().write(block);
                        to = to.wrapping_add(rows * BLOCK_WORDS);
                    }
                }
            }
            let mut half = vectors / 2;
            while half > 0 {
                for vector in 0..half {
                    sums[vector] = S::add(sums[vector], sums[half + vector]);
                }
                half /= 2;
            }
            totals[row][1] = S::sum_of_lanes(sums[0]);
        }
    }
}

/// Merges one more split's results into those of the earlier splits. Each query's result takes
/// `stride` floats. A fully masked split, whose sum of weights is 0, changes nothing.
///
/// # Safety
///
/// `S` must be supported.
#[inline(always)]
pub unsafe fn merge<S: Simd>(merged: &mut [f32], partial: &[f32], stride: usize) {
    assert!(stride.is_multiple_of(SPAN) && stride > 0);
    for (merged, partial) in merged.chunks_exact_mut(stride).zip(partial.chunks_exact(stride)) {
        let ([old_max, old_sum], [new_max, new_sum]) = (totals(merged), totals(partial));
        if old_sum == 0.0 {
            merged.copy_from_slice(partial);
        } else if new_sum != 0.0 {
            let max = old_max.max(new_max);
            // SAFETY: both results are whole vectors.
            unsafe {
                let keep = exp2::<S>(S::splat((old_max - max).to_bits()), FINE);
                let take = exp2::<S>(S::splat((new_max - max).to_bits()), FINE);
                // The last vector holds the sum of weights, which is rescaled in the same way as
                // the values.
                for at in (0..stride).step_by(S::LANES) {
                    let (to, from) = (merged.as_mut_ptr().add(at), partial.as_ptr().add(at));
                    let kept = S::mul(keep, S::load(to.cast()));
                    S::store(to, S::mul_add(take, S::load(from.cast()), kept));
                }
            }
            merged[stride - 2] = max;
        }
    }
}

/// A result ends with its highest score and its sum of weights.
#[inline(always)]
pub fn totals(result: &[f32]) -> [f32; 2] {
    *result.last_chunk().expect("a result ends with its totals")
}
