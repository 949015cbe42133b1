use std::arch::aarch64::{vreinterpretq_f32_u8 as floats, vreinterpretq_u8_f32 as bytes, *};
use std::arch::asm;

use super::{ByteDot, Simd};

/// `DOT` (the dot-product extension) is available on most cores since 2018.
pub struct Neon<const DOT: bool>;

impl<const DOT: bool> Simd for Neon<DOT> {
    const NAME: &str = if DOT { "NEON with dot products" } else { "NEON" };
    const LANES: usize = 4;
    const TILE_ROWS: usize = 12;
    const BYTE_DOT: ByteDot = if DOT { ByteDot::Signed } else { ByteDot::Pairs };

    type Vector = float32x4_t;
    type WithoutBf16 = Self;

    fn is_supported() -> bool {
        !DOT || std::arch::is_aarch64_feature_detected!("dotprod")
    }

    #[inline(never)]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn with_dot<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        if DOT { with_dot(body) } else { body() }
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
    unsafe fn store_low_bytes(to: *mut u8, value: float32x4_t) {
        let halves = vmovn_u32(vreinterpretq_u32_f32(value));
        let narrow = vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves)));
        to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(narrow));
    }

    #[inline(always)]
    unsafe fn store_low_halves(to: *mut u16, value: float32x4_t) {
        vst1_u16(to, vmovn_u32(vreinterpretq_u32_f32(value)));
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> float32x4_t {
        widen(vreinterpret_s16_u8(vld1_u8(from)))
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
        vcvtq_f32_s32(vmovl_s16(load_four(from)))
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(from: *const u8) -> float32x4_t {
        vreinterpretq_f32_s16(vmovl_s8(vld1_s8(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_fp8(from: *const u8) -> float32x4_t {
        widen(vand_s16(vshl_n_s16::<7>(load_four(from)), vdup_n_s16(!0x4000)))
    }

    #[inline(always)]
    unsafe fn and(a: float32x4_t, b: float32x4_t) -> float32x4_t {
        floats(vandq_u8(bytes(a), bytes(b)))
    }

    #[inline(always)]
    unsafe fn or(a: float32x4_t, b: float32x4_t) -> float32x4_t {
        floats(vorrq_u8(bytes(a), bytes(b)))
    }

    #[inline(always)]
    unsafe fn shift_left(value: float32x4_t, count: usize) -> float32x4_t {
        vreinterpretq_f32_u16(vshlq_u16(vreinterpretq_u16_f32(value), vdupq_n_s16(count as i16)))
    }

    #[inline(always)]
    unsafe fn shift_right(value: float32x4_t, count: usize) -> float32x4_t {
        vreinterpretq_f32_u16(vshlq_u16(vreinterpretq_u16_f32(value), vdupq_n_s16(-(count as i16))))
    }

    #[inline(always)]
    unsafe fn look_up(table: &[u8; 16], indices: float32x4_t) -> float32x4_t {
        floats(vqtbl1q_u8(vld1q_u8(table.as_ptr()), bytes(indices)))
    }

    #[inline(always)]
    unsafe fn interleave(a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
        [vzip1q_f32(a, b), vzip2q_f32(a, b)]
    }

    #[inline(always)]
    unsafe fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t {
        vaddq_f32(a, b)
    }

    #[inline(always)]
    unsafe fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t {
        vsubq_f32(a, b)
    }

    #[inline(always)]
    unsafe fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t {
        vmaxq_f32(a, b)
    }

    #[inline(always)]
    unsafe fn max_of_lanes(value: float32x4_t) -> f32 {
        vmaxvq_f32(value)
    }

    #[inline(always)]
    unsafe fn sum_of_lanes(value: float32x4_t) -> f32 {
        vaddv_f32(vadd_f32(vget_low_f32(value), vget_high_f32(value)))
    }

    #[inline(always)]
    unsafe fn add_to_exponents(value: float32x4_t, powers: float32x4_t) -> float32x4_t {
        let raised = vshlq_n_u32::<23>(vreinterpretq_u32_f32(powers));
        vreinterpretq_f32_u32(vaddq_u32(vreinterpretq_u32_f32(value), raised))
    }

    #[inline(always)]
    unsafe fn zero_up_to(value: float32x4_t, x: float32x4_t, limit: float32x4_t) -> float32x4_t {
        vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(value), vcleq_f32(x, limit)))
    }

    #[inline(always)]
    unsafe fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
        vfmaq_f32(c, a, b)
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
    unsafe fn dot_bytes(sum: float32x4_t, codes: float32x4_t, x: float32x4_t) -> float32x4_t {
        if DOT {
            return dot_signed(sum, codes, x);
        }
        let pairs = vreinterpretq_s16_f32(Self::byte_pairs(codes, x));
        vreinterpretq_f32_s16(vaddq_s16(vreinterpretq_s16_f32(sum), pairs))
    }

    #[inline(always)]
    unsafe fn byte_pairs(codes: float32x4_t, x: float32x4_t) -> float32x4_t {
        let (a, b) = (vreinterpretq_s8_f32(codes), vreinterpretq_s8_f32(x));
        vreinterpretq_f32_s16(vpaddq_s16(
            vmull_s8(vget_low_s8(a), vget_low_s8(b)),
            vmull_high_s8(a, b),
        ))
    }

    #[inline(always)]
    unsafe fn add_pairs(sum: float32x4_t, pairs: float32x4_t) -> float32x4_t {
        vreinterpretq_f32_s32(vpadalq_s16(vreinterpretq_s32_f32(sum), vreinterpretq_s16_f32(pairs)))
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

#[inline(always)]
unsafe fn load_four(from: *const u8) -> int16x4_t {
    vget_low_s16(vmovl_s8(vcreate_s8(from.cast::<u32>().read_unaligned().into())))
}

// The next two use assembly, because their intrinsics need a newer Rust than the rest of the crate.
#[inline(always)]
unsafe fn widen(halves: int16x4_t) -> float32x4_t {
    let wide;
    asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) halves, options(pure, nomem, nostack));
    wide
}

#[inline]
#[target_feature(enable = "dotprod")]
unsafe fn dot_signed(mut sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
    asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    sum
}
