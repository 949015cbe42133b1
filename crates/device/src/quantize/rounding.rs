//! Quantises floats into groups of integer levels. It uses no fused multiply-add, so that every CPU
//! produces the same weights.

use std::array::from_fn;

use half::f16;
use wingbeat_model::Tensor;
use wingbeat_model::coding::{Coding, GROUP, Group, Levels, Offsets, Steps};

/// Adding this (1.5 * 2^23) leaves the nearest integer in a float's low bits.
pub const ROUNDER: f32 = 12_582_912.0;
pub const INT8: Coding = Coding { span: 2, ..Coding::of(Levels::signed(8)) };
const SPAN: usize = 16;
/// This many groups are fitted at once, one in each vector lane.
const LANES: usize = 4;

/// The candidate grids: how many levels to stretch a group's range by, and whether the stretch is
/// at the low end (1.0) or the high end (0.0).
const SPACINGS: [(f32, f32); 9] = [
    (0.0, 0.0),
    (-0.7, 0.0),
    (-0.7, 1.0),
    (-0.35, 0.0),
    (-0.35, 1.0),
    (0.35, 0.0),
    (0.35, 1.0),
    (0.7, 0.0),
    (0.7, 1.0),
];

type Values = [f32; GROUP];
type Lanes = [f32; LANES];

pub const fn fitted(bits: usize) -> Coding {
    let levels = Levels::unsigned(bits);
    Coding { levels, offsets: Offsets::Any, steps: Steps::OfGroups, span: SPAN, wide: false }
}

pub fn rounded(source: Tensor, coding: Coding) -> Tensor {
    let (columns, per_row) = (source.columns, source.groups_per_row());
    Tensor::of_groups(source.rows, columns, coding, move |rows, out| {
        let mut values = vec![0.0; rows.len() * columns];
        source.read(rows, &mut values)?;
        let mut padded = vec![[0.0; GROUP]; per_row];
        for (values, out) in values.chunks(columns).zip(out.chunks_mut(per_row)) {
            padded.as_flattened_mut()[..columns].copy_from_slice(values);
            for (values, out) in padded.chunks(coding.span).zip(out.chunks_mut(coding.span)) {
                if coding == INT8 {
                    round_to_int8(values, out);
                } else {
                    fit_span(values, ((1 << coding.levels.bits()) - 1) as f32, out);
                }
            }
        }
        Ok(())
    })
}

// Unlike `f32::min` and `f32::max`, each of these is one instruction.
#[inline(always)]
fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

fn to_f16(value: f32) -> f32 {
    f16::from_f32(value).to_f32()
}

/// Each value's nearest level from `lowest` to `highest`, plus [`ROUNDER`].
#[inline(always)]
fn shifted_levels(
    values: &Values,
    (scale, offset): (f32, f32),
    lowest: f32,
    highest: f32,
) -> Values {
    let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
    let mut levels = *values;
    for level in &mut levels {
        *level = smaller(larger((*level - offset) * inverse, lowest), highest) + ROUNDER;
    }
    levels
}

fn round_to_int8(values: &[Values], out: &mut [Group]) {
    let (mut low, mut high) = ([0.0; LANES], [0.0; LANES]);
    for values in values.as_flattened().as_chunks::<LANES>().0 {
        low = from_fn(|lane| smaller(low[lane], values[lane]));
        high = from_fn(|lane| larger(high[lane], values[lane]));
    }
    let (low, high) = (low.into_iter().fold(0.0, smaller), high.into_iter().fold(0.0, larger));
    // int8 reaches -128 but only 127, so the value of largest magnitude is mapped to -128.
    let scale = to_f16(if -low >= high { low } else { high } / -128.0);
    for (values, out) in values.iter().zip(out) {
        let levels = shifted_levels(values, (scale, 0.0), -128.0, 127.0);
        *out =
            Group { levels: levels.map(|level| level.to_bits() as i8), scale, ..Group::default() };
    }
}

/// Fits each group separately, and then expresses the groups' scales and offsets as integer
/// multiples (steps) of one scale and one offset for the span.
fn fit_span(values: &[Values], highest: f32, out: &mut [Group]) {
    let mut fits = [(0.0, 0.0); SPAN];
    for (fits, groups) in fits.chunks_mut(LANES).zip(values.chunks(LANES)) {
        let mut side_by_side = [[0.0; LANES]; GROUP];
        for (lane, values) in groups.iter().enumerate() {
            side_by_side.iter_mut().zip(values).for_each(|(lanes, &value)| lanes[lane] = value);
        }
        fits.copy_from_slice(&fit(&side_by_side, highest));
    }
    let unit = |largest: f32| to_f16(largest / 127.0 + f16::MIN_POSITIVE_SUBNORMAL.to_f32());
    let scale = unit(fits.iter().map(|fit| fit.0).fold(0.0, larger));
    let offset = unit(fits.iter().map(|fit| fit.1.abs()).fold(0.0, larger));
    for ((values, fit), out) in values.iter().zip(fits).zip(out) {
        let scale_step = (fit.0 / scale).round() as i8;
        // Shift the offset so that the scale's rounding error cancels at the middle level.
        let shift = (fit.0 - scale * f32::from(scale_step)) * highest / 2.0;
        let steps = [scale_step, ((fit.1 + shift) / offset).round() as i8];
        let line = (scale * f32::from(steps[0]), offset * f32::from(steps[1]));
        let levels = shifted_levels(values, line, 0.0, highest).map(|level| level.to_bits() as i8);
        *out = Group { levels, scale, offset, steps: [steps; 2] };
    }
}

/// Tries each of `SPACINGS`, and returns the scale and offset with the least weighted squared error
/// for each lane. Large weights count for more, since the model depends on them most.
fn fit(values: &[Lanes; GROUP], highest: f32) -> [(f32, f32); LANES] {
    let fold = |start: Lanes, term: fn(f32, f32) -> f32| {
        values.iter().fold(start, |all, values| from_fn(|lane| term(all[lane], values[lane])))
    };
    let (low, high) = (fold(values[0], smaller), fold(values[0], larger));
    let typical = fold([0.0; LANES], |sum, x| sum + x * x).map(|sum| (sum / GROUP as f32).sqrt());
    let weights: [Lanes; GROUP] =
        from_fn(|at| from_fn(|lane| typical[lane] + values[at][lane].abs()));
    let (mut mass, mut total) = ([0.0; LANES], [0.0; LANES]);
    for (weights, values) in weights.iter().zip(values) {
        mass = from_fn(|lane| mass[lane] + weights[lane]);
        total = from_fn(|lane| total[lane] + weights[lane] * values[lane]);
    }
    let mut best = from_fn(|lane| ((high[lane] - low[lane]) / highest, low[lane]));
    let mut most_explained = [0.0; LANES];
    for (stretch, lean) in SPACINGS {
        let inverse = from_fn(|lane| (highest + stretch) / (high[lane] - low[lane]));
        let shift = from_fn(|lane| -low[lane] * inverse[lane] - lean * stretch);
        let [first, second, mixed] = moments(values, &weights, (inverse, shift), highest);
        for lane in 0..LANES {
            let mean = first[lane] / mass[lane];
            let spread = second[lane] - mean * first[lane];
            let overlap = mixed[lane] - mean * total[lane];
            let scale = overlap / spread;
            // A spread near zero means that all the levels are equal, and is only rounding noise.
            if spread > 1e-3 * mass[lane] && scale * overlap > most_explained[lane] {
                best[lane] = (scale, total[lane] / mass[lane] - scale * mean);
                most_explained[lane] = scale * overlap;
            }
        }
    }
    best
}

/// The weighted sums of the levels, of their squares, and of the levels times the values. It is not
/// inlined, so that the compiler vectorises it across the lanes.
#[inline(never)]
fn moments(
    values: &[Lanes; GROUP],
    weights: &[Lanes; GROUP],
    (inverse, shift): (Lanes, Lanes),
    highest: f32,
) -> [Lanes; 3] {
    let [mut first, mut second, mut mixed] = [[0.0; LANES]; 3];
    for (values, weights) in values.iter().zip(weights) {
        for lane in 0..LANES {
            let unrounded =
                smaller(larger(values[lane] * inverse[lane] + shift[lane], 0.0), highest);
            let level = unrounded + ROUNDER - ROUNDER;
            let heavy = weights[lane] * level;
            first[lane] += heavy;
            second[lane] += heavy * level;
            mixed[lane] += heavy * values[lane];
        }
    }
    [first, second, mixed]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(columns: usize, values: &[f32], coding: Coding) -> Vec<f32> {
        rounded(Tensor::from_values(columns, values.into()), coding).to_vec().unwrap()
    }

    /// The limits are slightly below the errors of plain min-max quantisation.
    #[test]
    fn rounding_has_less_error_than_min_max_quantisation() {
        let mut random = fastrand::Rng::with_seed(1);
        let weights: Vec<f32> =
            (0..64_000).map(|_| (0..12).map(|_| random.f32()).sum::<f32>() - 6.0).collect();
        for (coding, limit) in
            [(INT8, 0.006), (fitted(6), 0.0182), (fitted(5), 0.0365), (fitted(4), 0.075)]
        {
            let found = round_trip(1280, &weights, coding);
            let squares: f32 = found.iter().zip(&weights).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (squares / weights.len() as f32).sqrt();
            assert!(error < limit, "{coding:?}: {error}");
        }
    }

    #[test]
    fn a_constant_row_keeps_its_value() {
        for (value, coding) in
            [0.0, -1.5, 3.0, 1e-4].into_iter().flat_map(|x| [(x, INT8), (x, fitted(4))])
        {
            for columns in [5, 64] {
                let found = round_trip(columns, &vec![value; columns], coding);
                let is_near = |found: &f32| (found - value).abs() <= 0.02 * value.abs();
                assert!(found.iter().all(is_near), "{value} became {found:?} in {coding:?}");
            }
        }
    }
}
