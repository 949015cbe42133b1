//! The vector operations that the kernels are written over, one file per instruction set.

// Each method is a few intrinsics whose only requirements are the ones that `Simd` states.
#![allow(unsafe_op_in_unsafe_fn)]

/// Adds to `$sum` with exactly these instructions, in source order. With intrinsics, the compiler
/// splits, regroups and delays them until the sums no longer fit in registers.
#[cfg(target_arch = "x86_64")]
macro_rules! in_order {
    ($features:literal, $class:ident: $vector:ty, $sum:ident, $a:ident, $b:ident, $code:literal $(, $spare:ident)?) => {{
        #[inline]
        #[target_feature(enable = $features)]
        unsafe fn add(mut sum: $vector, a: $vector, b: $vector) -> $vector {
            $(let $spare: $vector;)?
            std::arch::asm!(
                $code,
                sum = inout($class) sum,
                a = in($class) a,
                b = in($class) b,
                $($spare = out($class) $spare,)?
                options(nomem, nostack, preserves_flags),
            );
            $(let _ = $spare;)?
            sum
        }
        add($sum, $a, $b)
    }};
}

use crate::matmul::coded_layout::ByteDot;

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;

/// One vector for each half of a panel's columns.
pub type Both<S> = [<S as Simd>::Vector; 2];

/// A vector is `LANES` words of 32 bits. A word is an `f32`, an `i32`, two 16-bit values or four bytes.
///
/// # Safety
///
/// Every unsafe method needs [`Simd::is_supported`] to hold, and its pointer to be valid for the
/// bytes that it names. No alignment is needed.
pub trait Simd: Sync + 'static {
    const NAME: &str;
    const LANES: usize;
    /// How many rows of two accumulators fit in the registers beside their operands.
    const TILE_ROWS: usize;
    /// Whether [`Simd::dot_bf16`] is an instruction.
    const BF16_DOT: bool = false;
    const BYTE_DOT: ByteDot;
    /// Whether the methods are real instructions. Unrolling loops over emulated ones only slows
    /// compilation.
    const NATIVE: bool = true;

    type Vector: Copy;
    /// The same instruction set without [`Simd::BF16_DOT`], so that two sets can share a compiled
    /// kernel.
    type WithoutBf16: Simd;

    fn is_supported() -> bool;

    /// `a * b + c`, rounded as [`Simd::mul_add`] rounds it.
    #[inline(always)]
    fn mul_add_one(a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    /// Runs `body`, which must be `#[inline(always)]`, compiled for this instruction set.
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R;

    unsafe fn splat(word: u32) -> Self::Vector;
    unsafe fn load(from: *const u8) -> Self::Vector;
    unsafe fn store(to: *mut f32, value: Self::Vector);
    /// The low 8 bits of each word, as `LANES` bytes.
    unsafe fn store_low_bytes(to: *mut u8, value: Self::Vector);
    /// The low 16 bits of each word.
    unsafe fn store_low_halves(to: *mut u16, value: Self::Vector);
    /// Rounds each `f32` to the nearest `bf16`. Also needs `BF16_DOT`.
    unsafe fn store_bf16(_to: *mut u16, _value: Self::Vector) {
        unreachable!("{} does not round to bf16", Self::NAME)
    }
    /// `LANES` values of `f16`.
    unsafe fn load_f16(from: *const u8) -> Self::Vector;
    /// `LANES` pairs of `bf16`, as a vector of the first of each and a vector of the second.
    unsafe fn load_bf16(from: *const u8) -> [Self::Vector; 2];
    /// `LANES` signed bytes, as `f32`.
    unsafe fn load_i8(from: *const u8) -> Self::Vector;
    /// `2 * LANES` signed bytes, as pairs of `i16`.
    unsafe fn load_i8_pairs(from: *const u8) -> Self::Vector;
    /// Loads `LANES` FP8 values as `f32`, divided by 256 because their bits are converted as `f16`.
    unsafe fn load_fp8(from: *const u8) -> Self::Vector;

    unsafe fn and(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn or(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Both shifts act on each 16-bit element separately, and shift in zeros.
    unsafe fn shift_left(value: Self::Vector, bits: usize) -> Self::Vector;
    unsafe fn shift_right(value: Self::Vector, bits: usize) -> Self::Vector;
    /// Replaces each byte, which must be below 16, by its entry in `table`.
    unsafe fn look_up(table: &[u8; 16], bytes: Self::Vector) -> Self::Vector;

    /// Interleaves the words of `a` and `b`, starting with the first of `a`.
    unsafe fn interleave(a: Self::Vector, b: Self::Vector) -> Both<Self>;

    unsafe fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn sub(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// If one operand is NaN, the result may be either operand.
    unsafe fn max(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn max_of_lanes(value: Self::Vector) -> f32;
    /// Adds the upper half of the lanes to the lower half, until one is left.
    unsafe fn sum_of_lanes(value: Self::Vector) -> f32;
    /// Adds the low 9 bits of each word of `powers` to the sign and exponent of an `f32`.
    unsafe fn add_to_exponents(value: Self::Vector, powers: Self::Vector) -> Self::Vector;
    /// `value`, or zero where `x <= limit`.
    unsafe fn zero_up_to(value: Self::Vector, x: Self::Vector, limit: Self::Vector)
    -> Self::Vector;
    unsafe fn mul(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`. Unlike [`Simd::dot_f32`], the compiler may reorder it.
    unsafe fn mul_add(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `sum + a * b`.
    unsafe fn dot_f32(sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Adds both products of each pair of `i16` to an `i32`.
    unsafe fn dot_i16(sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// [`Simd::dot_i16`] of `x` with each of two vectors. With `None`, the sums start from zero.
    #[inline(always)]
    unsafe fn dot_i16_both(
        sums: Option<Both<Self>>,
        x: Self::Vector,
        codes: Both<Self>,
    ) -> Both<Self> {
        let sums = sums.unwrap_or([Self::splat(0); 2]);
        [Self::dot_i16(sums[0], x, codes[0]), Self::dot_i16(sums[1], x, codes[1])]
    }
    /// Adds the products of codes and signed bytes, as [`Simd::BYTE_DOT`] says.
    unsafe fn dot_bytes(sum: Self::Vector, codes: Self::Vector, x: Self::Vector) -> Self::Vector;
    /// Multiplies codes by signed bytes, and adds adjacent products into `i16`. The codes must be
    /// below 128.
    unsafe fn byte_pairs(codes: Self::Vector, x: Self::Vector) -> Self::Vector;
    /// Adds both of each pair of `i16` to an `i32`.
    unsafe fn add_pairs(sum: Self::Vector, pairs: Self::Vector) -> Self::Vector;
    /// Adds both products of each pair of `bf16` to an `f32`. Also needs `BF16_DOT`.
    unsafe fn dot_bf16(_sum: Self::Vector, _a: Self::Vector, _b: Self::Vector) -> Self::Vector {
        unreachable!("{} has no bf16 dot product", Self::NAME)
    }
    unsafe fn i32_to_f32(value: Self::Vector) -> Self::Vector;

    /// Any address is safe to prefetch.
    #[inline(always)]
    fn prefetch(_address: *const u8) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 CPU has the instruction, and it cannot fault.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
        }
    }
}

/// Any address is safe to prefetch.
#[inline(always)]
pub fn prefetch_to_write(_address: *const u8) {
    // SAFETY: neither instruction can fault or change a register. An x86-64 CPU without `prefetchw`
    // treats it as a no-op.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _address, options(nostack, preserves_flags));
    }
}
