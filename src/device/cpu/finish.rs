//! Takes a tile's sums for one strip through bias, activation and gate to the output.

use super::math;
use super::matrix::{Matrix, STRIP};
use super::memory::Shared;
use super::simd::Simd;
use crate::model::Activation;

pub struct Finish<'a> {
    pub matrix: &'a Matrix,
    pub block: usize,
    pub strip: usize,
    pub out: &'a Shared<'a, f32>,
    /// Where the first row's output 0 belongs.
    pub out_start: usize,
    pub out_stride: usize,
    pub add: bool,
}

impl Finish<'_> {
    /// # Safety
    ///
    /// Nothing else may be using this strip's outputs in the rows that `sums` are for.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(&self, sums: &mut [[f32; STRIP]]) {
        if let Some(bias) = &self.matrix.bias {
            let bias = bias.as_chunks::<STRIP>().0[self.matrix.index_of(self.block, self.strip)];
            for sums in &mut *sums {
                math::add(sums, &bias);
            }
        }
        match self.matrix.activation {
            Some(activation) if self.matrix.gated => {
                for (row, sums) in sums.iter().enumerate() {
                    let [mut gates, mut ups]: [[f32; STRIP / 2]; 2] = bytemuck::cast(*sums);
                    math::activate::<S>(activation, &mut gates);
                    if activation == Activation::ClampedSwiglu {
                        ups.iter_mut().for_each(|up| {
                            *up = up.clamp(-Activation::LIMIT, Activation::LIMIT) + 1.0
                        });
                    }
                    for (gate, up) in gates.iter_mut().zip(ups) {
                        *gate *= up;
                    }
                    // SAFETY: the caller has these outputs to itself.
                    unsafe { self.write(row, gates) };
                }
                return;
            }
            Some(activation) => math::activate::<S>(activation, sums.as_flattened_mut()),
            None => {}
        }
        for (row, sums) in sums.iter().enumerate() {
            // SAFETY: the caller has these outputs to itself.
            unsafe { self.write(row, *sums) };
        }
    }

    /// # Safety
    ///
    /// Nothing else may be using this strip's `N` outputs in `row`.
    #[inline(always)]
    unsafe fn write<const N: usize>(&self, row: usize, mut values: [f32; N]) {
        let (first, start) = (self.strip * N, self.out_start + row * self.out_stride);
        // SAFETY: the part is those outputs, which the caller has to itself.
        let out = unsafe { self.out.part(start + first, N.min(self.matrix.outputs - first)) };
        match out.first_chunk_mut::<N>() {
            Some(whole) => {
                if self.add {
                    math::add(&mut values, &{ *whole });
                }
                *whole = values;
            }
            None => write_part(out, values, self.add),
        }
    }
}

/// The last strip's outputs, where they are fewer than the others'.
#[cold]
fn write_part<const N: usize>(out: &mut [f32], values: [f32; N], add: bool) {
    if add { math::add(out, &values) } else { out.copy_from_slice(&values[..out.len()]) }
}
