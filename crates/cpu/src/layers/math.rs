//! Loops over one row, free of branches so that they compile to the instruction set's vectors.
//! Element `i` always joins partial sum `i % 16`, whatever the vector's width or the row's length.

use wingbeat_device::quantize::{ROUNDER, larger};
use wingbeat_device::sampling::FULL_WEIGHT;
use wingbeat_model::{Activation, DeltaNetSpec, Norm, NormKind};

use crate::matmul::layout::{BLOCK_WORDS, PanelFormat};
use crate::simd::Simd;

pub const SPAN: usize = 16;

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(x: f32, highest_first: [f32; N]) -> f32 {
    let mut sum = highest_first[0];
    for &coefficient in &highest_first[1..] {
        sum = S::mul_add_one(sum, x, coefficient);
    }
    sum
}

/// `exp(x)` for `x` up to 88. It is exactly 1 at 0, and 0 below -60, which keeps products from
/// becoming subnormal. A NaN produced by arithmetic stays NaN.
#[inline(always)]
pub fn exp<S: Simd>(x: f32) -> f32 {
    let shifted = S::mul_add_one(x, std::f32::consts::LOG2_E, ROUNDER);
    let rest = S::mul_add_one(shifted - ROUNDER, -std::f32::consts::LN_2, x);
    let near_one = polynomial::<S, 6>(
        rest,
        [0.008_290_314, 0.041_897_93, 0.166_676_36, 0.499_991_5, 0.999_999_7, 1.0],
    );
    let scaled = f32::from_bits(near_one.to_bits().wrapping_add(shifted.to_bits() << 23));
    if x <= -60.0 { 0.0 } else { scaled }
}

#[inline(always)]
fn sigmoid_times<S: Simd>(x: f32, of: f32) -> f32 {
    x / (1.0 + exp::<S>(-larger(of, -80.0)))
}

#[inline(always)]
pub fn activate<S: Simd>(activation: Activation, values: &mut [f32]) {
    match activation {
        Activation::Silu => {
            for x in values {
                *x = sigmoid_times::<S>(*x, *x);
            }
        }
        Activation::ClampedSwiglu => {
            for x in values {
                let clamped = if *x > Activation::LIMIT { Activation::LIMIT } else { *x };
                *x = sigmoid_times::<S>(clamped, Activation::SLOPE * clamped);
            }
        }
        Activation::GeluTanh => {
            for x in values {
                *x = sigmoid_times::<S>(
                    *x,
                    *x * S::mul_add_one(*x * *x, 0.071_354_814, 1.595_769_2),
                );
            }
        }
        Activation::Gelu => {
            for x in values {
                // The normal distribution's tail, by Abramowitz and Stegun's formula 7.1.26.
                let t = 1.0 / S::mul_add_one(x.abs(), 0.231_641_9, 1.0);
                let series = polynomial::<S, 6>(
                    t,
                    [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8, 0.0],
                );
                let tail = series * exp::<S>(-0.5 * *x * *x);
                *x *= if *x > 0.0 { 1.0 - tail } else { tail };
            }
        }
    }
}

/// Multiplies each value by the sigmoid of its logit.
#[inline(always)]
pub fn gate<S: Simd>(logits: &[f32], values: &mut [f32]) {
    for (value, &logit) in values.iter_mut().zip(logits) {
        *value = sigmoid_times::<S>(*value, logit);
    }
}

/// A depthwise convolution: sums `rows` weighted by the matching `taps`, and applies SiLU.
#[inline(always)]
pub fn convolve<S: Simd>(taps: &[f32], rows: &[f32], stride: usize, out: &mut [f32]) {
    out.fill(0.0);
    for (tap, row) in taps.chunks(out.len()).zip(rows.chunks(stride)) {
        for ((sum, &weight), &x) in out.iter_mut().zip(tap).zip(row) {
            *sum = S::mul_add_one(weight, x, *sum);
        }
    }
    activate::<S>(Activation::Silu, out);
}

/// Folds `values` into 16 partial results, then those into one.
macro_rules! reduce {
    ($spans_and_rest:expr, $start:expr, |$partial:ident, $x:pat_param| $fold:expr, $join:expr) => {{
        let mut partials = [$start; SPAN];
        let (spans, rest) = $spans_and_rest;
        for span in spans {
            for (slot, $x) in partials.iter_mut().zip(span) {
                let $partial = *slot;
                *slot = $fold;
            }
        }
        // Hide the partial results from the optimiser, or it restructures the loop above to suit
        // the code below.
        let mut partials = std::hint::black_box(partials);
        for (slot, $x) in partials.iter_mut().zip(rest) {
            let $partial = *slot;
            *slot = $fold;
        }
        let quarters: [[f32; 4]; 4] = bytemuck::cast(partials);
        let mut four = [0.0; 4];
        for (i, one) in four.iter_mut().enumerate() {
            *one =
                $join($join(quarters[0][i], quarters[2][i]), $join(quarters[1][i], quarters[3][i]));
        }
        $join($join(four[0], four[2]), $join(four[1], four[3]))
    }};
}

#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    reduce!(values.as_chunks::<SPAN>(), f32::NEG_INFINITY, |max, &x| larger(max, x), larger)
}

#[inline(always)]
fn sum(values: &[f32]) -> f32 {
    reduce!(values.as_chunks::<SPAN>(), 0.0f32, |sum, &x| sum + x, std::ops::Add::add)
}

/// Infinite or NaN if any value is.
#[inline(always)]
pub fn max_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |max, x| max.max(x.abs().to_bits())))
}

/// Replaces each value by `exp((value - max) * scale)` and returns their sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(values: &mut [f32], max: f32, scale: f32) -> f32 {
    reduce!(
        values.as_chunks_mut::<SPAN>(),
        0.0f32,
        |sum, x| {
            *x = exp::<S>((*x - max) * scale);
            sum + *x
        },
        std::ops::Add::add
    )
}

/// Computes the sampling rule's integer weights. Logits below the threshold `bar` get 0.
#[inline(always)]
pub fn weigh<S: Simd>(logits: &[f32], max: f32, scale: f32, bar: f32, weights: &mut [u32]) {
    for (weight, &logit) in weights.iter_mut().zip(logits) {
        let share = if logit >= bar { exp::<S>((logit - max) * scale) } else { 0.0 };
        let share = if (0.0..2.0).contains(&share) { share } else { 0.0 };
        // SAFETY: the product is from 0 to below 2^32.
        *weight = unsafe { (share * FULL_WEIGHT).to_int_unchecked() };
    }
}

#[inline(always)]
fn sum_of_squares<S: Simd>(values: &[f32]) -> f32 {
    reduce!(
        values.as_chunks::<SPAN>(),
        0.0f32,
        |sum, &x| S::mul_add_one(x, x, sum),
        std::ops::Add::add
    )
}

#[inline(always)]
pub fn set_length<S: Simd>(values: &mut [f32], length: f32) {
    let scale = length / (sum_of_squares::<S>(values) + DeltaNetSpec::EPSILON).sqrt();
    values.iter_mut().for_each(|x| *x *= scale);
}

#[inline(always)]
pub fn normalise<S: Simd>(norm: &Norm, row: &mut [f32]) {
    let row = &mut row[..norm.weight.len()];
    if norm.kind == NormKind::Layer {
        let mean = sum(row) / row.len() as f32;
        row.iter_mut().for_each(|x| *x -= mean);
    }
    let squares = sum_of_squares::<S>(row);
    let scale = (squares / row.len() as f32 + norm.epsilon).sqrt().recip();
    for (x, weight) in row.iter_mut().zip(&norm.weight) {
        *x = *x * scale * weight;
    }
    if let Some(bias) = &norm.bias {
        add(row, bias);
    }
}

#[inline(always)]
pub fn add(sums: &mut [f32], values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}

/// `sums = keep * sums + take * values`.
#[inline(always)]
pub fn blend<S: Simd>(sums: &mut [f32], keep: f32, values: &[f32], take: f32) {
    for (sum, &value) in sums.iter_mut().zip(values) {
        *sum = S::mul_add_one(take, value, keep * *sum);
    }
}

/// Makes `values`, padded with zeros, row `row` of a tile of `rows` rows.
///
/// # Safety
///
/// `S` must be supported.
#[inline(always)]
pub unsafe fn pack_row<S: Simd>(
    format: PanelFormat,
    values: &[f32],
    tile: &mut [u32],
    row: usize,
    rows: usize,
) {
    let blocks = tile.as_chunks_mut::<BLOCK_WORDS>().0;
    // This is a macro because a closure may not be inlined, and would then be compiled without the
    // instruction set.
    macro_rules! pack {
        ($count:expr, |$from:ident, $to:ident| $write:expr) => {{
            let (whole, rest) = values.as_chunks::<$count>();
            let mut last = [0.0; $count];
            if !rest.is_empty() {
                last[..rest.len()].copy_from_slice(rest);
            }
            for block in 0..values.len().div_ceil($count) {
                let ($from, $to) =
                    (whole.get(block).unwrap_or(&last), &mut blocks[block * rows + row]);
                $write
            }
        }};
    }
    match format {
        PanelFormat::F32 | PanelFormat::F16 | PanelFormat::Bf16 => {
            pack!(8, |from, to| *to = bytemuck::cast(*from))
        }
        PanelFormat::Bf16Pairs => pack!(16, |from, to| {
            for at in (0..16).step_by(S::LANES) {
                // SAFETY: the block takes 16 values, and only a set with `BF16_DOT` has this format.
                unsafe {
                    S::store_bf16(
                        to.as_mut_ptr().cast::<u16>().add(at),
                        S::load(from[at..].as_ptr().cast()),
                    )
                };
            }
        }),
    }
}
