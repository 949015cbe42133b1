use std::arch::x86_64::{_mm512_castps_si512 as bits, _mm512_castsi512_ps as floats, *};

use super::avx2::Avx2;
use super::{ByteDot, Simd};

/// Skylake has neither feature. `VNNI` came with Cascade Lake, and `BF16` with Zen 4 and Sapphire
/// Rapids.
pub struct Avx512<const VNNI: bool, const BF16: bool>;

impl<const VNNI: bool, const BF16: bool> Simd for Avx512<VNNI, BF16> {
    const NAME: &str = match (VNNI, BF16) {
        (_, true) => "AVX-512 with bf16",
        (true, _) => "AVX-512 with VNNI",
        _ => "AVX-512",
    };
    const LANES: usize = 16;
    const TILE_ROWS: usize = 12;
    const BF16_DOT: bool = BF16;
    const BYTE_DOT: ByteDot = if VNNI { ByteDot::Unsigned } else { ByteDot::Pairs };

    type Vector = __m512;
    type WithoutBf16 = Avx512<VNNI, false>;

    fn is_supported() -> bool {
        is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"))
            && (!BF16 || is_x86_feature_detected!("avx512bf16"))
    }

    #[inline(always)]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")]
        fn with_bf16<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
        fn with_neither<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        if BF16 {
            with_bf16(body)
        } else if VNNI {
            with_vnni(body)
        } else {
            with_neither(body)
        }
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> __m512 {
        _mm512_set1_ps(f32::from_bits(word))
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> __m512 {
        _mm512_loadu_ps(from.cast())
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, value: __m512) {
        _mm512_storeu_ps(to, value);
    }

    #[inline(always)]
    unsafe fn store_low_bytes(to: *mut u8, value: __m512) {
        _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(bits(value)));
    }

    #[inline(always)]
    unsafe fn store_low_halves(to: *mut u16, value: __m512) {
        _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(bits(value)));
    }

    #[inline(always)]
    unsafe fn store_bf16(to: *mut u16, value: __m512) {
        to.cast::<__m256bh>().write_unaligned(_mm512_cvtneps_pbh(value));
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> __m512 {
        _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> [__m512; 2] {
        let pairs = _mm512_loadu_si512(from.cast());
        let second = _mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff));
        [floats(_mm512_slli_epi32::<16>(pairs)), floats(second)]
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> __m512 {
        _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(from: *const u8) -> __m512 {
        floats(_mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_fp8(from: *const u8) -> __m512 {
        let raised = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
        _mm512_cvtph_ps(_mm256_and_si256(raised, _mm256_set1_epi16(!0x4000)))
    }

    #[inline(always)]
    unsafe fn and(a: __m512, b: __m512) -> __m512 {
        floats(_mm512_and_si512(bits(a), bits(b)))
    }

    #[inline(always)]
    unsafe fn or(a: __m512, b: __m512) -> __m512 {
        floats(_mm512_or_si512(bits(a), bits(b)))
    }

    #[inline(always)]
    unsafe fn shift_left(value: __m512, count: usize) -> __m512 {
        floats(_mm512_sll_epi16(bits(value), _mm_cvtsi32_si128(count as i32)))
    }

    #[inline(always)]
    unsafe fn shift_right(value: __m512, count: usize) -> __m512 {
        floats(_mm512_srl_epi16(bits(value), _mm_cvtsi32_si128(count as i32)))
    }

    #[inline(always)]
    unsafe fn look_up(table: &[u8; 16], bytes: __m512) -> __m512 {
        let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
        floats(_mm512_shuffle_epi8(table, bits(bytes)))
    }

    #[inline(always)]
    unsafe fn interleave(a: __m512, b: __m512) -> [__m512; 2] {
        let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
        [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
    }

    #[inline(always)]
    unsafe fn add(a: __m512, b: __m512) -> __m512 {
        _mm512_add_ps(a, b)
    }

    #[inline(always)]
    unsafe fn sub(a: __m512, b: __m512) -> __m512 {
        _mm512_sub_ps(a, b)
    }

    #[inline(always)]
    unsafe fn max(a: __m512, b: __m512) -> __m512 {
        _mm512_max_ps(a, b)
    }

    #[inline(always)]
    unsafe fn max_of_lanes(value: __m512) -> f32 {
        _mm512_reduce_max_ps(value)
    }

    #[inline(always)]
    unsafe fn sum_of_lanes(value: __m512) -> f32 {
        let (low, high) = (_mm512_castps512_ps256(value), _mm512_extractf32x8_ps::<1>(value));
        Avx2::<false>::sum_of_lanes(_mm256_add_ps(low, high))
    }

    #[inline(always)]
    unsafe fn add_to_exponents(value: __m512, powers: __m512) -> __m512 {
        floats(_mm512_add_epi32(bits(value), _mm512_slli_epi32::<23>(bits(powers))))
    }

    #[inline(always)]
    unsafe fn zero_up_to(value: __m512, x: __m512, limit: __m512) -> __m512 {
        _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLE_UQ>(x, limit), value)
    }

    #[inline(always)]
    unsafe fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 {
        _mm512_fmadd_ps(a, b, c)
    }

    #[inline(always)]
    unsafe fn mul(a: __m512, b: __m512) -> __m512 {
        _mm512_mul_ps(a, b)
    }

    #[inline(always)]
    unsafe fn dot_f32(sum: __m512, a: __m512, b: __m512) -> __m512 {
        in_order!("avx512f", zmm_reg: __m512, sum, a, b, "vfmadd231ps {sum}, {a}, {b}")
    }

    #[inline(always)]
    unsafe fn dot_i16(sum: __m512, a: __m512, b: __m512) -> __m512 {
        if VNNI {
            in_order!("avx512f,avx512vnni", zmm_reg: __m512, sum, a, b, "vpdpwssd {sum}, {a}, {b}")
        } else {
            in_order!("avx512bw", zmm_reg: __m512, sum, a, b, "vpmaddwd {t}, {a}, {b}; vpaddd {sum}, {sum}, {t}", t)
        }
    }

    #[inline(always)]
    unsafe fn dot_bytes(sum: __m512, codes: __m512, x: __m512) -> __m512 {
        if VNNI {
            in_order!("avx512f,avx512vnni", zmm_reg: __m512, sum, codes, x, "vpdpbusd {sum}, {a}, {b}")
        } else {
            in_order!("avx512bw", zmm_reg: __m512, sum, codes, x, "vpmaddubsw {t}, {a}, {b}; vpaddw {sum}, {sum}, {t}", t)
        }
    }

    #[inline(always)]
    unsafe fn byte_pairs(codes: __m512, x: __m512) -> __m512 {
        floats(_mm512_maddubs_epi16(bits(codes), bits(x)))
    }

    #[inline(always)]
    unsafe fn add_pairs(sum: __m512, pairs: __m512) -> __m512 {
        floats(_mm512_add_epi32(bits(sum), _mm512_madd_epi16(bits(pairs), _mm512_set1_epi16(1))))
    }

    #[inline(always)]
    unsafe fn dot_bf16(sum: __m512, a: __m512, b: __m512) -> __m512 {
        in_order!("avx512f", zmm_reg: __m512, sum, a, b, "vdpbf16ps {sum}, {a}, {b}")
    }

    #[inline(always)]
    unsafe fn i32_to_f32(value: __m512) -> __m512 {
        _mm512_cvtepi32_ps(bits(value))
    }
}
