//! The epilogue of a linear layer: takes a tile's sums for some strips through bias, activation and
//! gate to the output.

use std::mem::MaybeUninit;
use std::ops::Range;

use wingbeat_model::Activation;

use super::coded_tile::TILE_ROWS;
use super::matrix::{Matrix, STRIP};
use super::prefetch::CACHE_LINE;
use crate::layers::math;
use crate::runtime::memory::Shared;
use crate::simd::{Simd, prefetch_to_write};

/// The most (row, strip) pairs that the epilogue handles at once.
pub const MOST_SUMS: usize = 2 * TILE_ROWS;
/// The number of outputs of a gated strip.
const HALF: usize = STRIP / 2;

pub struct Epilogue<'a> {
    pub matrix: &'a Matrix,
    pub block: usize,
    pub strips: Range<usize>,
    pub out: &'a Shared<'a, f32>,
    /// The offset in `out` of the first row's output 0.
    pub out_start: usize,
    pub out_stride: usize,
    pub add: bool,
}

impl Epilogue<'_> {
    /// The strips' first output, and how many they have.
    #[inline(always)]
    fn outputs(&self) -> (usize, usize) {
        let width = if self.matrix.gated { HALF } else { STRIP };
        let first = self.strips.start * width;
        (first, self.matrix.outputs.min(self.strips.end * width) - first)
    }

    /// Call this before the product. Otherwise the stores to the output miss the cache, and stall
    /// the next product's stores.
    #[inline(always)]
    pub fn prefetch_outputs(&self, rows: usize) {
        let (first, count) = self.outputs();
        let mut to = self.out.pointer(self.out_start + first, count);
        for _ in 0..rows {
            for column in (0..count).step_by(CACHE_LINE / size_of::<f32>()) {
                prefetch_to_write(to.wrapping_add(column).cast());
            }
            to = to.wrapping_add(self.out_stride);
        }
    }

    /// # Safety
    ///
    /// `S` must be supported, and nothing else may be using these strips' outputs in the rows that
    /// `sums` covers. Each row of `sums` has all the strips in order.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(&self, sums: &mut [[f32; STRIP]]) {
        if let Some(bias) = &self.matrix.bias {
            let bias = &bias[self.matrix.index_of(self.block, self.strips.start) * STRIP..];
            for row in sums.chunks_mut(self.strips.len()) {
                for (sums, bias) in row.iter_mut().zip(bias.as_chunks::<STRIP>().0) {
                    // SAFETY: both have a strip's values.
                    unsafe { add::<S, STRIP>(sums.as_mut_ptr(), bias.as_ptr()) };
                }
            }
        }
        if !self.matrix.gated {
            if let Some(activation) = self.matrix.activation {
                math::activate::<S>(activation, sums.as_flattened_mut());
            }
            // SAFETY: the caller upholds this function's safety requirements.
            return unsafe { self.write::<S, STRIP>(sums) };
        }
        // Gather the gates contiguously, so that one simple loop applies the activation to all of
        // them.
        let mut halves = [[MaybeUninit::<[f32; HALF]>::uninit(); MOST_SUMS]; 2];
        for (row, sums) in sums.iter().enumerate() {
            for half in 0..2 {
                // SAFETY: both have half a strip's values.
                unsafe {
                    copy::<S, HALF>(
                        halves[half][row].as_mut_ptr().cast(),
                        sums[half * HALF..].as_ptr(),
                    )
                };
            }
        }
        // SAFETY: this many rows of each were just written.
        let [gates, ups] = halves.each_mut().map(|half| unsafe {
            std::slice::from_raw_parts_mut(half.as_mut_ptr().cast::<f32>(), sums.len() * HALF)
        });
        let activation = self.matrix.activation.expect("a gate has an activation");
        math::activate::<S>(activation, gates);
        if activation == Activation::ClampedSwiglu {
            for up in &mut *ups {
                *up = up.clamp(-Activation::LIMIT, Activation::LIMIT) + 1.0;
            }
        }
        for (gate, up) in gates.iter_mut().zip(ups) {
            *gate *= *up;
        }
        // SAFETY: the caller upholds this function's safety requirements.
        unsafe { self.write::<S, HALF>(gates.as_chunks().0) };
    }

    /// # Safety
    ///
    /// As for [`Epilogue::run`].
    #[inline(always)]
    unsafe fn write<S: Simd, const N: usize>(&self, sums: &[[f32; N]]) {
        let (first, count) = self.outputs();
        for (row, strips) in sums.chunks(self.strips.len()).enumerate() {
            let start = self.out_start + row * self.out_stride + first;
            // SAFETY: the part is these strips' outputs in the row, and the caller has exclusive
            // access to it.
            let (whole, rest) = unsafe { self.out.part(start, count) }.as_chunks_mut::<N>();
            for (out, values) in whole.iter_mut().zip(strips) {
                // SAFETY: both have `N` values.
                unsafe {
                    match self.add {
                        true => add::<S, N>(out.as_mut_ptr(), values.as_ptr()),
                        false => copy::<S, N>(out.as_mut_ptr(), values.as_ptr()),
                    }
                }
            }
            if !rest.is_empty() {
                write_part(rest, &strips[whole.len()], self.add);
            }
        }
    }
}

/// This and [`copy`] use explicit vectors, because the compiler would vectorise a plain loop across
/// rows.
#[inline(always)]
unsafe fn add<S: Simd, const N: usize>(to: *mut f32, from: *const f32) {
    for at in (0..N).step_by(S::LANES) {
        // SAFETY: the caller has `N` values at each pointer.
        unsafe {
            S::store(to.add(at), S::add(S::load(to.add(at).cast()), S::load(from.add(at).cast())))
        };
    }
}

#[inline(always)]
unsafe fn copy<S: Simd, const N: usize>(to: *mut f32, from: *const f32) {
    for at in (0..N).step_by(S::LANES) {
        // SAFETY: the caller has `N` values at each pointer.
        unsafe { S::store(to.add(at), S::load(from.add(at).cast())) };
    }
}

/// Writes the last strip's outputs when that strip is not full.
#[cold]
fn write_part(out: &mut [f32], values: &[f32], add: bool) {
    if add { math::add(out, values) } else { out.copy_from_slice(&values[..out.len()]) }
}
