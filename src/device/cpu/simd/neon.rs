use std::arch::aarch64::*;
use std::arch::asm;

use super::Simd;

pub struct Neon;

impl Simd for Neon {
    const NAME: &str = "NEON";
    const LANES: usize = 4;
    const TILE_ROWS: usize = 12;

    type Vector = float32x4_t;

    fn is_supported() -> bool {
        true
    }

    #[inline(never)]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> float32x4_t {
        vdupq_n_f32(f32::from_bits(word))
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> float32x4_t {
        vreinterpretq_f32_u8(vld1q_u8(from))
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, value: float32x4_t) {
        vst1q_f32(to, value);
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> float32x4_t {
        let wide;
        // The intrinsic needs a newer Rust than the rest of the crate.
        asm!(
            "fcvtl {:v}.4s, {:v}.4h",
            lateout(vreg) wide,
            in(vreg) vld1_u8(from),
            options(pure, nomem, nostack),
        );
        wide
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> [float32x4_t; 2] {
        let (pairs, zero) = (vreinterpretq_u16_u8(vld1q_u8(from)), vdupq_n_u16(0));
        [
            vreinterpretq_f32_u16(vtrn1q_u16(zero, pairs)),
            vreinterpretq_f32_u16(vtrn2q_u16(zero, pairs)),
        ]
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> float32x4_t {
        vreinterpretq_f32_s16(vmovl_s8(vld1_s8(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_i4(from: *const u8) -> [float32x4_t; 2] {
        let bytes = vmovl_s8(vld1_s8(from.cast()));
        let low = vshrq_n_s16::<12>(vshlq_n_s16::<12>(bytes));
        [vreinterpretq_f32_s16(low), vreinterpretq_f32_s16(vshrq_n_s16::<4>(bytes))]
    }

    #[inline(always)]
    unsafe fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t {
        vmulq_f32(a, b)
    }

    #[inline(always)]
    unsafe fn dot_f32(sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        vfmaq_f32(sum, a, b)
    }

    #[inline(always)]
    unsafe fn dot_i16(sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        let (a, b) = (vreinterpretq_s16_f32(a), vreinterpretq_s16_f32(b));
        let pairs = vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
        vreinterpretq_f32_s32(vaddq_s32(vreinterpretq_s32_f32(sum), pairs))
    }

    #[inline(always)]
    unsafe fn i32_to_f32(value: float32x4_t) -> float32x4_t {
        vcvtq_f32_s32(vreinterpretq_s32_f32(value))
    }

    #[inline(always)]
    fn prefetch(address: *const u8) {
        // SAFETY: the instruction cannot fault, and changes no register.
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags)) }
    }
}
