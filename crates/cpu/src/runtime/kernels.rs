//! The kernels of one instruction set behind one object, so that nothing above them is generic.
//!
//! This file and the operations import each other on purpose. It instantiates their generic inner
//! loops for each instruction set, and their outer loops call those through an [`Isa`].

use std::marker::PhantomData;

use wingbeat_device::ActivationRounding;
use wingbeat_model::Norm;

use crate::attention::cache::SPLIT;
use crate::attention::softmax;
use crate::bench::peak;
use crate::layers::recurrence::RowPlaces;
use crate::layers::{math, recurrence};
use crate::matmul::coded_layout::{ByteDot, CodedPanels};
use crate::matmul::coded_tile::CodedProduct;
use crate::matmul::epilogue::Epilogue;
use crate::matmul::layout::{Instruction, PanelFormat};
use crate::matmul::matrix::STRIP;
use crate::matmul::tile::Product;
use crate::matmul::{coded_rows, coded_tile, tile};
use crate::simd::Simd;
use crate::simd::portable::Portable;

/// A handle to one instruction set's kernels. It exists only if the CPU supports that set.
pub type Isa = &'static dyn Kernels;

struct For<S>(PhantomData<S>);

fn if_supported<S: Simd>() -> Option<Isa> {
    S::is_supported().then_some(&For::<S>(PhantomData))
}

/// The instruction sets that this CPU supports, fastest first.
pub fn supported() -> Vec<Isa> {
    let all = [
        #[cfg(target_arch = "x86_64")]
        if_supported::<crate::simd::avx512::Avx512<true, true>>(),
        #[cfg(target_arch = "x86_64")]
        if_supported::<crate::simd::avx512::Avx512<true, false>>(),
        #[cfg(target_arch = "x86_64")]
        if_supported::<crate::simd::avx512::Avx512<false, false>>(),
        #[cfg(target_arch = "x86_64")]
        if_supported::<crate::simd::avx2::Avx2<true>>(),
        #[cfg(target_arch = "x86_64")]
        if_supported::<crate::simd::avx2::Avx2<false>>(),
        #[cfg(target_arch = "aarch64")]
        if_supported::<crate::simd::neon::Neon<true>>(),
        #[cfg(target_arch = "aarch64")]
        if_supported::<crate::simd::neon::Neon<false>>(),
        if_supported::<Portable>(),
    ];
    all.into_iter().flatten().collect()
}

/// Portable emulations of AVX-512 with bf16, AVX-512, AVX-VNNI and NEON, with the same tiling and
/// arithmetic. Every instruction set gives the same bits as one of these, so any machine can test
/// them all.
#[cfg(test)]
pub fn emulations() -> Vec<Isa> {
    let all = [
        if_supported::<Portable<16, 12, true, { ByteDot::Unsigned as u8 }, true>>(),
        if_supported::<Portable<16, 12, false, { ByteDot::Pairs as u8 }, true>>(),
        if_supported::<Portable<8, 6, false, { ByteDot::Unsigned as u8 }, true>>(),
        if_supported::<Portable<4, 12, false, { ByteDot::Signed as u8 }, true>>(),
    ];
    all.into_iter().flatten().collect()
}

/// Declares each method, and defines it as its body compiled for the instruction set `S`.
macro_rules! kernels {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        pub trait Kernels: Sync {
            fn name(&self) -> &'static str;
            fn panel_width(&self) -> usize;
            fn tile_rows(&self) -> usize;
            fn bf16(&self) -> PanelFormat;
            fn byte_dot(&self) -> ByteDot;
            fn activation_rounding(&self) -> ActivationRounding;
            /// # Safety
            ///
            /// The requirements of [`coded_rows::pack_row`] must hold.
            unsafe fn pack_coded(&self, panels: &CodedPanels, values: &[f32], to: *mut u32, stride: usize);
            /// # Safety
            ///
            /// The panels must be this instruction set's, and the pointers valid for the sizes.
            unsafe fn multiply_coded(&self, product: &CodedProduct);
            /// # Safety
            ///
            /// The product's pointers must be valid for the sizes that it gives.
            unsafe fn multiply(&self, product: &Product);
            /// # Safety
            ///
            /// The requirements of [`Epilogue::run`] must hold.
            unsafe fn epilogue(&self, epilogue: &Epilogue, sums: &mut [[f32; STRIP]]);
            $($(#[$doc])* fn $name(&self, $($argument: $type),*) $(-> $result)?;)*
        }

        impl<S: Simd> Kernels for For<S> {
            fn name(&self) -> &'static str {
                S::NAME
            }

            fn panel_width(&self) -> usize {
                2 * S::LANES
            }

            fn tile_rows(&self) -> usize {
                S::TILE_ROWS
            }

            fn bf16(&self) -> PanelFormat {
                if S::BF16_DOT { PanelFormat::Bf16Pairs } else { PanelFormat::Bf16 }
            }

            fn byte_dot(&self) -> ByteDot {
                S::BYTE_DOT
            }

            fn activation_rounding(&self) -> ActivationRounding {
                |levels| S::BYTE_DOT.instruction(levels).largest_integer()
            }

            unsafe fn pack_coded(&self, panels: &CodedPanels, values: &[f32], to: *mut u32, stride: usize) {
                // SAFETY: `if_supported` made `self`, and the caller guarantees a valid pointer.
                unsafe {
                    S::WithoutBf16::enter(#[inline(always)] move || {
                        coded_rows::pack_row::<S::WithoutBf16>(panels, values, to, stride)
                    })
                }
            }

            unsafe fn multiply_coded(&self, product: &CodedProduct) {
                // SAFETY: `if_supported` made `self`, and the caller guarantees the rest.
                unsafe { coded_tile::multiply::<S::WithoutBf16>(product) }
            }

            unsafe fn multiply(&self, product: &Product) {
                // SAFETY: `if_supported` made `self`, and the caller guarantees valid pointers.
                unsafe { tile::multiply::<S>(product) }
            }

            unsafe fn epilogue(&self, epilogue: &Epilogue, sums: &mut [[f32; STRIP]]) {
                // SAFETY: `if_supported` made `self`, and the caller owns the outputs.
                unsafe { S::enter(#[inline(always)] move || epilogue.run::<S>(sums)) }
            }

            $(fn $name(&self, $($argument: $type),*) $(-> $result)? {
                // SAFETY: `if_supported` made `self`.
                unsafe { S::enter(#[inline(always)] move || $body) }
            })*
        }
    };
}

kernels! {
    fn read(bytes: &[u8], streams: usize, ahead: usize) {
        peak::read::<S>(bytes, streams, ahead)
    }
    fn multiply_registers(instruction: Instruction) {
        peak::multiply_registers::<S>(instruction)
    }
    fn pack_row(format: PanelFormat, values: &[f32], tile: &mut [u32], row: usize, rows: usize) {
        math::pack_row::<S>(format, values, tile, row, rows)
    }
    fn normalise(norm: &Norm, row: &mut [f32]) {
        math::normalise::<S>(norm, row)
    }
    fn max(values: &[f32]) -> f32 {
        math::max(values)
    }
    fn all_finite(values: &[f32]) -> bool {
        math::max_magnitude(values).is_finite()
    }
    fn exp(x: f32) -> f32 {
        math::exp::<S>(x)
    }
    fn exponentiate(values: &mut [f32], max: f32, scale: f32) -> f32 {
        math::exponentiate::<S>(values, max, scale)
    }
    fn softmax(format: PanelFormat, scores: &[[f32; SPLIT]], len: usize, tile: &mut [u32], totals: &mut [[f32; 2]]) {
        softmax::weigh::<S>(format, scores, len, tile, totals)
    }
    fn merge(merged: &mut [f32], partial: &[f32], stride: usize) {
        softmax::merge::<S>(merged, partial, stride)
    }
    fn blend(sums: &mut [f32], keep: f32, values: &[f32], take: f32) {
        math::blend::<S>(sums, keep, values, take)
    }
    fn gate(logits: &[f32], values: &mut [f32]) {
        math::gate::<S>(logits, values)
    }
    fn convolve(taps: &[f32], rows: &[f32], stride: usize, out: &mut [f32]) {
        math::convolve::<S>(taps, rows, stride, out)
    }
    fn set_length(values: &mut [f32], length: f32) {
        math::set_length::<S>(values, length)
    }
    fn recur(places: RowPlaces, rows: &mut [f32], panel: &mut [f32]) {
        recurrence::recur::<S>(places, rows, panel)
    }
    fn weigh(logits: &[f32], max: f32, scale: f32, bar: f32, weights: &mut [u32]) {
        math::weigh::<S>(logits, max, scale, bar, weights)
    }
}
