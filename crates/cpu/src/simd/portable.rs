//! Scalar loops in place of vector instructions. This is the fallback for other CPUs. With other
//! parameters it emulates any instruction set, so that the set's tiling and arithmetic can be
//! tested on any machine.

use std::array::from_fn;

use super::{ByteDot, Simd};
use crate::matmul::layout::to_bf16;

pub struct Portable<
    const LANES: usize = 4,
    const TILE_ROWS: usize = 4,
    const BF16_DOT: bool = false,
    const BYTE_DOT: u8 = { ByteDot::Pairs as u8 },
    const FUSED: bool = false,
>;

fn float(word: u32) -> f32 {
    f32::from_bits(word)
}

fn halves(word: u32) -> [u32; 2] {
    [word << 16, word & !0xffff]
}

/// Applies `change` to each half of a word, with the same half of another.
fn each_half(a: u32, b: u32, change: impl Fn(u16, u16) -> u16) -> u32 {
    u32::from(change(a as u16, b as u16))
        | u32::from(change((a >> 16) as u16, (b >> 16) as u16)) << 16
}

impl<
    const N: usize,
    const TILE_ROWS: usize,
    const BF16_DOT: bool,
    const BYTE_DOT: u8,
    const FUSED: bool,
> Simd for Portable<N, TILE_ROWS, BF16_DOT, BYTE_DOT, FUSED>
{
    const NAME: &str = "portable code";
    const LANES: usize = N;
    const TILE_ROWS: usize = TILE_ROWS;
    const BF16_DOT: bool = BF16_DOT;
    const BYTE_DOT: ByteDot =
        [ByteDot::Pairs, ByteDot::Unsigned, ByteDot::Signed][BYTE_DOT as usize];
    const NATIVE: bool = false;

    type Vector = [u32; N];
    type WithoutBf16 = Self;

    fn is_supported() -> bool {
        true
    }

    /// `f64` holds the product exactly, so it emulates a fused multiply-add much faster than the
    /// library function does. The double rounding changes the last bit of about one result in 500
    /// million.
    fn mul_add_one(a: f32, b: f32, c: f32) -> f32 {
        if FUSED { (f64::from(a) * f64::from(b) + f64::from(c)) as f32 } else { a * b + c }
    }

    #[inline(never)]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    unsafe fn splat(word: u32) -> [u32; N] {
        [word; N]
    }

    unsafe fn load(from: *const u8) -> [u32; N] {
        from.cast::<[u32; N]>().read_unaligned()
    }

    unsafe fn store(to: *mut f32, value: [u32; N]) {
        to.cast::<[u32; N]>().write_unaligned(value);
    }

    #[inline(never)]
    unsafe fn store_low_bytes(to: *mut u8, value: [u32; N]) {
        to.cast::<[u8; N]>().write(value.map(|word| word as u8));
    }

    #[inline(never)]
    unsafe fn store_low_halves(to: *mut u16, value: [u32; N]) {
        to.cast::<[u16; N]>().write_unaligned(value.map(|word| word as u16));
    }

    #[inline(never)]
    unsafe fn store_bf16(to: *mut u16, value: [u32; N]) {
        to.cast::<[u16; N]>().write_unaligned(value.map(|word| to_bf16(float(word))));
    }

    unsafe fn load_f16(from: *const u8) -> [u32; N] {
        from.cast::<[half::f16; N]>().read_unaligned().map(|value| value.to_f32().to_bits())
    }

    unsafe fn load_bf16(from: *const u8) -> [[u32; N]; 2] {
        let pairs = Self::load(from);
        from_fn(|half| pairs.map(|word| halves(word)[half]))
    }

    #[inline(never)]
    unsafe fn load_i8(from: *const u8) -> [u32; N] {
        from.cast::<[i8; N]>().read().map(|byte| f32::from(byte).to_bits())
    }

    #[inline(never)]
    unsafe fn load_i8_pairs(from: *const u8) -> [u32; N] {
        from.cast::<[[i8; 2]; N]>().read().map(|pair| bytemuck::cast(pair.map(i16::from)))
    }

    #[inline(never)]
    unsafe fn load_fp8(from: *const u8) -> [u32; N] {
        let halves = from.cast::<[i8; N]>().read().map(|byte| i16::from(byte) << 7 & !0x4000);
        Self::load_f16(halves.as_ptr().cast())
    }

    #[inline(never)]
    unsafe fn and(a: [u32; N], b: [u32; N]) -> [u32; N] {
        from_fn(|i| a[i] & b[i])
    }

    #[inline(never)]
    unsafe fn or(a: [u32; N], b: [u32; N]) -> [u32; N] {
        from_fn(|i| a[i] | b[i])
    }

    #[inline(never)]
    unsafe fn shift_left(value: [u32; N], bits: usize) -> [u32; N] {
        value.map(|word| each_half(word, 0, |half, _| half << bits))
    }

    #[inline(never)]
    unsafe fn shift_right(value: [u32; N], bits: usize) -> [u32; N] {
        value.map(|word| each_half(word, 0, |half, _| half >> bits))
    }

    #[inline(never)]
    unsafe fn look_up(table: &[u8; 16], bytes: [u32; N]) -> [u32; N] {
        bytes.map(|word| {
            u32::from_le_bytes(word.to_le_bytes().map(|at| table[usize::from(at & 15)]))
        })
    }

    #[inline(never)]
    unsafe fn interleave(a: [u32; N], b: [u32; N]) -> [[u32; N]; 2] {
        from_fn(|half| from_fn(|i| [a, b][i % 2][(half * N + i) / 2]))
    }

    #[inline(never)]
    unsafe fn add(a: [u32; N], b: [u32; N]) -> [u32; N] {
        from_fn(|i| (float(a[i]) + float(b[i])).to_bits())
    }

    #[inline(never)]
    unsafe fn sub(a: [u32; N], b: [u32; N]) -> [u32; N] {
        from_fn(|i| (float(a[i]) - float(b[i])).to_bits())
    }

    #[inline(never)]
    unsafe fn max(a: [u32; N], b: [u32; N]) -> [u32; N] {
        from_fn(|i| float(a[i]).max(float(b[i])).to_bits())
    }

    #[inline(never)]
    unsafe fn max_of_lanes(value: [u32; N]) -> f32 {
        value.into_iter().map(float).fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(never)]
    unsafe fn sum_of_lanes(value: [u32; N]) -> f32 {
        let mut sums = value.map(float);
        for half in (0..N.ilog2()).rev().map(|power| 1 << power) {
            (0..half).for_each(|i| sums[i] += sums[half + i]);
        }
        sums[0]
    }

    #[inline(never)]
    unsafe fn add_to_exponents(value: [u32; N], powers: [u32; N]) -> [u32; N] {
        from_fn(|i| value[i].wrapping_add(powers[i] << 23))
    }

    #[inline(never)]
    unsafe fn zero_up_to(value: [u32; N], x: [u32; N], limit: [u32; N]) -> [u32; N] {
        from_fn(|i| if float(x[i]) <= float(limit[i]) { 0 } else { value[i] })
    }

    #[inline(never)]
    unsafe fn mul_add(a: [u32; N], b: [u32; N], c: [u32; N]) -> [u32; N] {
        Self::dot_f32(c, a, b)
    }

    #[inline(never)]
    unsafe fn mul(a: [u32; N], b: [u32; N]) -> [u32; N] {
        from_fn(|i| (float(a[i]) * float(b[i])).to_bits())
    }

    unsafe fn dot_f32(sum: [u32; N], a: [u32; N], b: [u32; N]) -> [u32; N] {
        from_fn(|i| Self::mul_add_one(float(a[i]), float(b[i]), float(sum[i])).to_bits())
    }

    #[inline(never)]
    unsafe fn dot_i16(sum: [u32; N], a: [u32; N], b: [u32; N]) -> [u32; N] {
        let product = |a: u32, b: u32| i32::from(a as i16) * i32::from(b as i16);
        from_fn(|i| (sum[i] as i32 + product(a[i], b[i]) + product(a[i] >> 16, b[i] >> 16)) as u32)
    }

    #[inline(never)]
    unsafe fn dot_bytes(sum: [u32; N], codes: [u32; N], x: [u32; N]) -> [u32; N] {
        if Self::BYTE_DOT == ByteDot::Pairs {
            let pairs = Self::byte_pairs(codes, x);
            return from_fn(|i| each_half(sum[i], pairs[i], u16::wrapping_add));
        }
        let level = |code: u8| match Self::BYTE_DOT {
            ByteDot::Signed => i32::from(code as i8),
            _ => i32::from(code),
        };
        from_fn(|i| {
            let bytes = codes[i].to_le_bytes().into_iter().zip(x[i].to_le_bytes());
            sum[i]
                .wrapping_add_signed(bytes.map(|(code, x)| level(code) * i32::from(x as i8)).sum())
        })
    }

    #[inline(never)]
    unsafe fn byte_pairs(codes: [u32; N], x: [u32; N]) -> [u32; N] {
        let product = |code: u16, x: u16| (code & 255).wrapping_mul(x as i8 as u16);
        let pair = |codes, x| product(codes, x).wrapping_add(product(codes >> 8, x >> 8));
        from_fn(|i| each_half(codes[i], x[i], pair))
    }

    #[inline(never)]
    unsafe fn add_pairs(sum: [u32; N], pairs: [u32; N]) -> [u32; N] {
        Self::dot_i16(sum, pairs, [0x0001_0001; N])
    }

    unsafe fn dot_bf16(sum: [u32; N], a: [u32; N], b: [u32; N]) -> [u32; N] {
        from_fn(|i| {
            let (a, b) = (halves(a[i]).map(float), halves(b[i]).map(float));
            (float(sum[i]) + a[1] * b[1] + a[0] * b[0]).to_bits()
        })
    }

    #[inline(never)]
    unsafe fn i32_to_f32(value: [u32; N]) -> [u32; N] {
        value.map(|word| (word as i32 as f32).to_bits())
    }
}
