use std::arch::x86_64::{_mm256_castps_si256 as bits, _mm256_castsi256_ps as floats, *};

use super::{Both, ByteDot, Simd};

macro_rules! fold_lanes {
    ($join:ident, $value:ident) => {{
        let four = $join(_mm256_castps256_ps128($value), _mm256_extractf128_ps::<1>($value));
        let two = $join(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($join(two, _mm_movehdup_ps(two)))
    }};
}

/// `VNNI` is available on Intel's desktops and laptops from Alder Lake on.
pub struct Avx2<const VNNI: bool>;

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const NAME: &str = if VNNI { "AVX2 with VNNI" } else { "AVX2" };
    const LANES: usize = 8;
    const TILE_ROWS: usize = 6;
    const BYTE_DOT: ByteDot = if VNNI { ByteDot::Unsigned } else { ByteDot::Pairs };

    type Vector = __m256;
    type WithoutBf16 = Self;

    fn is_supported() -> bool {
        is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"))
    }

    #[inline(always)]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,f16c")]
        fn without<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        if VNNI { with_vnni(body) } else { without(body) }
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> __m256 {
        _mm256_set1_ps(f32::from_bits(word))
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> __m256 {
        _mm256_loadu_ps(from.cast())
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, value: __m256) {
        _mm256_storeu_ps(to, value);
    }

    #[inline(always)]
    unsafe fn store_low_bytes(to: *mut u8, value: __m256) {
        let halves = low_halves(_mm256_and_si256(bits(value), _mm256_set1_epi32(0xff)));
        _mm_storel_epi64(to.cast(), _mm_packus_epi16(halves, halves));
    }

    #[inline(always)]
    unsafe fn store_low_halves(to: *mut u16, value: __m256) {
        _mm_storeu_si128(
            to.cast(),
            low_halves(_mm256_and_si256(bits(value), _mm256_set1_epi32(0xffff))),
        );
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> __m256 {
        _mm256_cvtph_ps(_mm_loadu_si128(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> [__m256; 2] {
        let pairs = _mm256_loadu_si256(from.cast());
        let second = _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff));
        [floats(raise_low_halves(pairs)), floats(second)]
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> __m256 {
        _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(from: *const u8) -> __m256 {
        floats(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_fp8(from: *const u8) -> __m256 {
        let raised = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
        _mm256_cvtph_ps(_mm_and_si128(raised, _mm_set1_epi16(!0x4000)))
    }

    #[inline(always)]
    unsafe fn and(a: __m256, b: __m256) -> __m256 {
        floats(_mm256_and_si256(bits(a), bits(b)))
    }

    #[inline(always)]
    unsafe fn or(a: __m256, b: __m256) -> __m256 {
        floats(_mm256_or_si256(bits(a), bits(b)))
    }

    #[inline(always)]
    unsafe fn shift_left(value: __m256, count: usize) -> __m256 {
        floats(_mm256_sll_epi16(bits(value), _mm_cvtsi32_si128(count as i32)))
    }

    #[inline(always)]
    unsafe fn shift_right(value: __m256, count: usize) -> __m256 {
        floats(_mm256_srl_epi16(bits(value), _mm_cvtsi32_si128(count as i32)))
    }

    #[inline(always)]
    unsafe fn look_up(table: &[u8; 16], bytes: __m256) -> __m256 {
        let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
        floats(_mm256_shuffle_epi8(table, bits(bytes)))
    }

    #[inline(always)]
    unsafe fn interleave(a: __m256, b: __m256) -> [__m256; 2] {
        let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
        [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
    }

    #[inline(always)]
    unsafe fn add(a: __m256, b: __m256) -> __m256 {
        _mm256_add_ps(a, b)
    }

    #[inline(always)]
    unsafe fn sub(a: __m256, b: __m256) -> __m256 {
        _mm256_sub_ps(a, b)
    }

    #[inline(always)]
    unsafe fn max(a: __m256, b: __m256) -> __m256 {
        _mm256_max_ps(a, b)
    }

    #[inline(always)]
    unsafe fn max_of_lanes(value: __m256) -> f32 {
        fold_lanes!(_mm_max_ps, value)
    }

    #[inline(always)]
    unsafe fn sum_of_lanes(value: __m256) -> f32 {
        fold_lanes!(_mm_add_ps, value)
    }

    #[inline(always)]
    unsafe fn add_to_exponents(value: __m256, powers: __m256) -> __m256 {
        floats(_mm256_add_epi32(bits(value), _mm256_slli_epi32::<23>(bits(powers))))
    }

    #[inline(always)]
    unsafe fn zero_up_to(value: __m256, x: __m256, limit: __m256) -> __m256 {
        _mm256_and_ps(value, _mm256_cmp_ps::<_CMP_NLE_UQ>(x, limit))
    }

    #[inline(always)]
    unsafe fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 {
        _mm256_fmadd_ps(a, b, c)
    }

    #[inline(always)]
    unsafe fn mul(a: __m256, b: __m256) -> __m256 {
        _mm256_mul_ps(a, b)
    }

    #[inline(always)]
    unsafe fn dot_f32(sum: __m256, a: __m256, b: __m256) -> __m256 {
        in_order!("avx2,fma", ymm_reg: __m256, sum, a, b, "vfmadd231ps {sum}, {a}, {b}")
    }

    #[inline(always)]
    unsafe fn dot_i16(sum: __m256, a: __m256, b: __m256) -> __m256 {
        add_i32(sum, pair_products(a, b))
    }

    #[inline(always)]
    unsafe fn dot_i16_both(sums: Option<Both<Self>>, x: __m256, codes: Both<Self>) -> Both<Self> {
        // Zen 3 is faster with both products before either sum.
        let products = [pair_products(x, codes[0]), pair_products(x, codes[1])];
        match sums {
            Some(sums) => [add_i32(sums[0], products[0]), add_i32(sums[1], products[1])],
            None => products,
        }
    }

    #[inline(always)]
    unsafe fn dot_bytes(sum: __m256, codes: __m256, x: __m256) -> __m256 {
        if VNNI {
            in_order!("avx2,avxvnni", ymm_reg: __m256, sum, codes, x, "{{vex}} vpdpbusd {sum}, {a}, {b}")
        } else {
            in_order!("avx2", ymm_reg: __m256, sum, codes, x, "vpmaddubsw {t}, {a}, {b}; vpaddw {sum}, {sum}, {t}", t)
        }
    }

    #[inline(always)]
    unsafe fn byte_pairs(codes: __m256, x: __m256) -> __m256 {
        floats(_mm256_maddubs_epi16(bits(codes), bits(x)))
    }

    #[inline(always)]
    unsafe fn add_pairs(sum: __m256, pairs: __m256) -> __m256 {
        floats(_mm256_add_epi32(bits(sum), _mm256_madd_epi16(bits(pairs), _mm256_set1_epi16(1))))
    }

    #[inline(always)]
    unsafe fn i32_to_f32(value: __m256) -> __m256 {
        _mm256_cvtepi32_ps(bits(value))
    }
}

/// Packs words whose high halves are zero into 16-bit values.
#[inline(always)]
unsafe fn low_halves(words: __m256i) -> __m128i {
    _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words))
}

/// Defines a function that is exactly one instruction, which the compiler cannot reorder (see
/// `in_order`).
macro_rules! instruction {
    ($name:ident, $code:literal) => {
        #[inline]
        #[target_feature(enable = "avx2")]
        unsafe fn $name(a: __m256, b: __m256) -> __m256 {
            let result;
            std::arch::asm!(
                concat!($code, " {}, {}, {}"),
                lateout(ymm_reg) result,
                in(ymm_reg) a,
                in(ymm_reg) b,
                options(nomem, nostack, preserves_flags),
            );
            result
        }
    };
}
instruction!(pair_products, "vpmaddwd");
instruction!(add_i32, "vpaddd");

/// Shifts left by 16 bits, using a shuffle. Intel runs shifts on the same ports as multiplies, but
/// shuffles on another. It is assembly because the compiler would turn the intrinsic back into a
/// shift.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn raise_low_halves(words: __m256i) -> __m256i {
    #[repr(align(32))]
    struct Aligned([[u32; 4]; 2]);
    static BYTES: Aligned = Aligned([[0x0100_8080, 0x0504_8080, 0x0908_8080, 0x0d0c_8080]; 2]);
    let raised;
    std::arch::asm!(
        "vpshufb {raised}, {words}, ymmword ptr [{bytes}]",
        raised = lateout(ymm_reg) raised,
        words = in(ymm_reg) words,
        bytes = in(reg) BYTES.0.as_ptr(),
        options(pure, readonly, nostack, preserves_flags),
    );
    raised
}
