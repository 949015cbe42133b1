use std::arch::x86_64::*;

use super::Simd;

/// With `BF16`: Zen 4, Sapphire Rapids and later. Without: Cascade Lake and Ice Lake.
pub struct Avx512<const BF16: bool>;

impl<const BF16: bool> Simd for Avx512<BF16> {
    const NAME: &str = if BF16 { "AVX-512 with bf16" } else { "AVX-512" };
    const LANES: usize = 16;
    const TILE_ROWS: usize = 12;
    const BF16_DOT: bool = BF16;

    type Vector = __m512;

    fn is_supported() -> bool {
        is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
            && (!BF16 || is_x86_feature_detected!("avx512bf16"))
    }

    #[inline(always)]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")]
        fn with_bf16<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn without_bf16<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        if BF16 { with_bf16(body) } else { without_bf16(body) }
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
    unsafe fn load_f16(from: *const u8) -> __m512 {
        _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> [__m512; 2] {
        let pairs = _mm512_loadu_si512(from.cast());
        let second = _mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff));
        [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(pairs)), _mm512_castsi512_ps(second)]
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> __m512 {
        _mm512_castsi512_ps(_mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_i4(from: *const u8) -> [__m512; 2] {
        let bytes = _mm512_castps_si512(Self::load_i8(from));
        let low = _mm512_srai_epi16::<12>(_mm512_slli_epi16::<12>(bytes));
        [_mm512_castsi512_ps(low), _mm512_castsi512_ps(_mm512_srai_epi16::<4>(bytes))]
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
        in_order!("avx512f,avx512vnni", zmm_reg: __m512, sum, a, b, "vpdpwssd {sum}, {a}, {b}")
    }

    #[inline(always)]
    unsafe fn dot_bf16(sum: __m512, a: __m512, b: __m512) -> __m512 {
        in_order!("avx512f", zmm_reg: __m512, sum, a, b, "vdpbf16ps {sum}, {a}, {b}")
    }

    #[inline(always)]
    unsafe fn i32_to_f32(value: __m512) -> __m512 {
        _mm512_cvtepi32_ps(_mm512_castps_si512(value))
    }
}
