//! Plain loops in place of instructions: the fallback for other CPUs, and with other parameters a
//! twin of any instruction set, so that its tiling can be tested on any machine.

use std::array::from_fn;

use super::Simd;

pub struct Portable<
    const LANES: usize = 4,
    const TILE_ROWS: usize = 4,
    const BF16_DOT: bool = false,
>;

fn float(word: u32) -> f32 {
    f32::from_bits(word)
}

fn halves(word: u32) -> [u32; 2] {
    [word << 16, word & !0xffff]
}

fn pair([first, second]: [i8; 2]) -> u32 {
    u32::from(i16::from(first) as u16) | u32::from(i16::from(second) as u16) << 16
}

impl<const N: usize, const TILE_ROWS: usize, const BF16_DOT: bool> Simd
    for Portable<N, TILE_ROWS, BF16_DOT>
{
    const NAME: &str = "portable code";
    const LANES: usize = N;
    const TILE_ROWS: usize = TILE_ROWS;
    const BF16_DOT: bool = BF16_DOT;
    const FUSED: bool = false;

    type Vector = [u32; N];

    fn is_supported() -> bool {
        true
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

    unsafe fn load_f16(from: *const u8) -> [u32; N] {
        from.cast::<[half::f16; N]>().read_unaligned().map(|value| value.to_f32().to_bits())
    }

    unsafe fn load_bf16(from: *const u8) -> [[u32; N]; 2] {
        let pairs = Self::load(from);
        from_fn(|half| pairs.map(|word| halves(word)[half]))
    }

    unsafe fn load_i8(from: *const u8) -> [u32; N] {
        from.cast::<[[i8; 2]; N]>().read().map(pair)
    }

    unsafe fn load_i4(from: *const u8) -> [[u32; N]; 2] {
        let bytes = from.cast::<[[i8; 2]; N]>().read();
        [4, 0].map(|shift| bytes.map(|two| pair(two.map(|byte| byte << shift >> 4))))
    }

    unsafe fn mul(a: [u32; N], b: [u32; N]) -> [u32; N] {
        from_fn(|i| (float(a[i]) * float(b[i])).to_bits())
    }

    unsafe fn dot_f32(sum: [u32; N], a: [u32; N], b: [u32; N]) -> [u32; N] {
        from_fn(|i| (float(sum[i]) + float(a[i]) * float(b[i])).to_bits())
    }

    unsafe fn dot_i16(sum: [u32; N], a: [u32; N], b: [u32; N]) -> [u32; N] {
        let product = |a: u32, b: u32| i32::from(a as i16) * i32::from(b as i16);
        from_fn(|i| (sum[i] as i32 + product(a[i], b[i]) + product(a[i] >> 16, b[i] >> 16)) as u32)
    }

    unsafe fn dot_bf16(sum: [u32; N], a: [u32; N], b: [u32; N]) -> [u32; N] {
        from_fn(|i| {
            let (a, b) = (halves(a[i]).map(float), halves(b[i]).map(float));
            (float(sum[i]) + a[1] * b[1] + a[0] * b[0]).to_bits()
        })
    }

    unsafe fn i32_to_f32(value: [u32; N]) -> [u32; N] {
        value.map(|word| (word as i32 as f32).to_bits())
    }
}
