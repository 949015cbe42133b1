//! Gives each matrix the format that the settings ask for, before any device sees it.

use anyhow::Result;
use half::f16;

use super::{DeviceSettings, Kind, Quantization};
use crate::model::coding::{Coding, GROUP, Group, Levels, Offsets, Steps};
use crate::model::{Convert, Dtype, Linear, Model, Norm, NormKind, Routing, Tensor};

/// Adding this leaves the nearest integer in a float's low bits.
pub const ROUNDER: f32 = 12_582_912.0;
const SPAN: usize = 8;
const INT8: Coding = Coding { span: 2, ..Coding::of(Levels::signed(8)) };
/// Narrower matrices lose too much at four bits, and their models are small anyway.
const NARROW: usize = 1024;

const fn fitted(bits: usize) -> Coding {
    let levels = Levels::unsigned(bits);
    Coding { levels, offsets: Offsets::Any, steps: Steps::OfGroups, span: SPAN, wide: false }
}

/// What a model is rounded to if nothing is asked for. A CPU decodes int8 nearly twice as fast, and
/// only the older families, which have LayerNorm, lose more than 0.5% in perplexity by it.
pub fn usual(kind: Kind, model: &Model) -> Option<Quantization> {
    let is_robust = model.final_norm.kind == NormKind::Rms;
    let mut blocks = model.linears().into_iter().flat_map(|linear| &linear.blocks);
    let is_plain = blocks.all(|block| block.coded().is_none());
    (kind == Kind::Cpu && is_robust && is_plain).then_some(Quantization::Int8)
}

/// The model as a device is to hold it. Nothing is read until the device reads it.
pub fn apply(model: &Model, settings: &DeviceSettings) -> Model {
    let model = &in_order_where_needed(model.clone());
    let mut formats = Formats { quantization: settings.quantization, dtype: settings.dtype };
    let mut changed = model.convert(&mut formats).expect("it reads no weight");
    // A table that is only looked up in passes its errors to one token at a time.
    if model.head.is_some() {
        changed.embedding = formats.at_least(4, &model.embedding);
    }
    let count = model.layers.len();
    for (index, (layer, source)) in changed.layers.iter_mut().zip(&model.layers).enumerate() {
        let (own, source) = (&mut layer.feed_forward, &source.feed_forward);
        // A router is small, and its rounding changes which experts run.
        if let (Some(own), Some(source)) = (&mut own.routed, &source.routed) {
            own.router = source.router.with_blocks(Tensor::widened);
        }
        // The MLP's output suffers most in the first and last layers.
        if let (Some(own), Some(source)) = (&mut own.dense, &source.dense)
            && index.min(count - 1 - index) < count.div_ceil(4)
        {
            own.down = formats.at_least(5, &source.down);
        }
    }
    changed
}

/// Only a matrix that has its inputs to itself can take them in an order of its own. A table has no
/// inputs, and all the experts read one copy.
fn in_order_where_needed(mut model: Model) -> Model {
    let routed = model.layers.iter_mut().flat_map(|layer| &mut layer.feed_forward.routed);
    let experts = routed.flat_map(|moe| [&mut moe.experts.up, &mut moe.experts.down]);
    for linear in experts.chain([&mut model.embedding]).chain(&mut model.positions) {
        if linear.coded().is_some_and(|coded| coded.order.is_some()) {
            *linear = linear.with_blocks(Tensor::widened);
        }
    }
    model
}

struct Formats {
    quantization: Option<Quantization>,
    dtype: Option<Dtype>,
}

impl Formats {
    /// `bits` are what int4 spends on this matrix, unless it is narrow.
    fn at_least(&self, bits: usize, linear: &Linear) -> Linear {
        let coding = match self.quantization {
            Some(Quantization::Int8) => INT8,
            Some(Quantization::Int4) if linear.inputs() >= NARROW => fitted(bits),
            Some(Quantization::Int4) if bits >= 6 => INT8,
            Some(Quantization::Int4) => fitted(5),
            None if self.dtype == Some(Dtype::F32) => return linear.with_blocks(Tensor::widened),
            None => return linear.clone(),
        };
        let is_as_small =
            |levels| levels != Levels::Fp8 && Levels::bits(levels) <= coding.levels.bits();
        if linear.coded().is_some_and(|stored| is_as_small(stored.coding.levels)) {
            return linear.clone();
        }
        linear.with_blocks(|block| rounded(block.clone(), coding))
    }
}

impl Convert for Formats {
    type Linear = Linear;
    type Norm = Norm;
    type Routing = Routing;

    fn convert_linear(&mut self, linear: &Linear) -> Result<Linear> {
        Ok(self.at_least(4, linear))
    }

    fn convert_sensitive(&mut self, linear: &Linear) -> Result<Linear> {
        Ok(self.at_least(6, linear))
    }

    fn convert_norm(&mut self, norm: &Norm) -> Result<Norm> {
        Ok(norm.clone())
    }

    fn convert_routing(&mut self, routing: &Routing) -> Result<Routing> {
        Ok(routing.clone())
    }
}

fn rounded(source: Tensor, coding: Coding) -> Tensor {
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

type Values = [f32; GROUP];

/// Folds a group in eight lanes, which the compiler can keep in vectors.
#[inline(always)]
fn fold(terms: Values, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let [a, b, c, d]: [[f32; 8]; 4] = bytemuck::cast(terms);
    let lanes: [f32; 8] =
        std::array::from_fn(|i| combine(combine(a[i], b[i]), combine(c[i], d[i])));
    let four: [f32; 4] = std::array::from_fn(|i| combine(lanes[i], lanes[i + 4]));
    combine(combine(four[0], four[2]), combine(four[1], four[3]))
}

// Unlike `f32::min` and `f32::max`, each of these is one instruction.
fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

fn larger(a: f32, b: f32) -> f32 {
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
    let ends =
        |pick: fn(f32, f32) -> f32| values.iter().map(|&group| fold(group, pick)).fold(0.0, pick);
    let (low, high) = (ends(smaller), ends(larger));
    // The levels reach further below zero than above, so the extreme value goes there.
    let scale = to_f16(if -low >= high { low } else { high } / -128.0);
    for (values, out) in values.iter().zip(out) {
        let levels = shifted_levels(values, (scale, 0.0), -128.0, 127.0);
        *out =
            Group { levels: levels.map(|level| level.to_bits() as i8), scale, ..Group::default() };
    }
}

/// Fits each group by itself, and then expresses the fits as steps of one scale and one offset.
fn fit_span(values: &[Values], highest: f32, out: &mut [Group]) {
    let mut fits = [(0.0, 0.0); SPAN];
    fits.iter_mut().zip(values).for_each(|(own, values)| *own = fit(values, highest));
    let unit = |largest: f32| to_f16(largest / 127.0 + f16::MIN_POSITIVE_SUBNORMAL.to_f32());
    let scale = unit(fits.iter().map(|fit| fit.0).fold(0.0, larger));
    let offset = unit(fits.iter().map(|fit| fit.1.abs()).fold(0.0, larger));
    for ((values, fit), out) in values.iter().zip(fits).zip(out) {
        let scale_step = (fit.0 / scale).round() as i8;
        // The offset makes up for the scale's rounding in the middle of the levels.
        let shift = (fit.0 - scale * f32::from(scale_step)) * highest / 2.0;
        let steps = [scale_step, ((fit.1 + shift) / offset).round() as i8];
        let line = (scale * f32::from(steps[0]), offset * f32::from(steps[1]));
        let levels = shifted_levels(values, line, 0.0, highest).map(|level| level.to_bits() as i8);
        *out = Group { levels, scale, offset, steps: [steps; 2] };
    }
}

/// Tries several spacings of the levels, and returns the scale and offset that err least. Large
/// weights count for more, since the model depends on them most.
fn fit(values: &Values, highest: f32) -> (f32, f32) {
    let sum = |terms| fold(terms, |a, b| a + b);
    let times = |a: &Values, b: &Values| -> Values { std::array::from_fn(|i| a[i] * b[i]) };
    let (low, high) = (fold(*values, smaller), fold(*values, larger));
    let typical = (sum(times(values, values)) / GROUP as f32).sqrt();
    let weights = values.map(|value| typical + value.abs());
    let weighted = times(&weights, values);
    let (mass, total) = (sum(weights), sum(weighted));
    let (mut best, mut most_explained) = (((high - low) / highest, low), 0.0);
    for stretch in [-0.8, -0.5, -0.25, 0.0, 0.25, 0.5, 0.8] {
        for lean in [0.0, 1.0] {
            let scale = (high - low) / (highest + stretch);
            let levels =
                shifted_levels(values, (scale, low + lean * stretch * scale), 0.0, highest);
            let levels = levels.map(|level| level - ROUNDER);
            let heavy = times(&weights, &levels);
            let mean = sum(heavy) / mass;
            let spread = sum(times(&heavy, &levels)) - mean * mean * mass;
            let overlap = sum(times(&weighted, &levels)) - mean * total;
            let scale = overlap / spread;
            // A spread of nearly nothing is rounding, where all the levels are one.
            if spread > 1e-3 * mass && scale * overlap > most_explained {
                (best, most_explained) = ((scale, total / mass - scale * mean), scale * overlap);
            }
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::synthetic::{self, Shape, Style};

    fn round_trip(columns: usize, values: &[f32], coding: Coding) -> Vec<f32> {
        rounded(Tensor::from_values(columns, values.into()), coding).to_vec().unwrap()
    }

    /// The limits are a little under the errors of even steps over each group's range.
    #[test]
    fn rounding_errs_less_than_even_steps_over_the_range() {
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

    #[test]
    fn only_a_cpu_rounds_unasked_and_only_plain_weights_behind_rms_norms() {
        let [llama, gptj] =
            [Style::Llama, Style::GptJ].map(|style| synthetic::model(style, Shape::TINY, 1));
        let fp8 =
            synthetic::coded(&llama, &[None, None, None, Some(Coding::of(Levels::Fp8).into())]);
        assert_eq!(
            [&llama, &gptj, &fp8].map(|model| usual(Kind::Cpu, model)),
            [Some(Quantization::Int8), None, None]
        );
        assert_eq!(usual(Kind::Cuda(crate::device::Gpus::one(0)), &llama), None);
    }

    #[test]
    fn a_stored_format_is_rounded_again_only_to_a_smaller_one() {
        let plain = synthetic::model(Style::Llama, Shape::TINY, 1);
        let bits = |stored: Levels, quantization, dtype| {
            let model = synthetic::coded(&plain, &[Some(Coding::of(stored).into())]);
            let model =
                apply(&model, &DeviceSettings { quantization, dtype, ..Default::default() });
            model.layers[0].attention_output.coded().map(|coded| coded.coding.levels)
        };
        let (int8, int4) = (Some(Quantization::Int8), Some(Quantization::Int4));
        assert_eq!(bits(Levels::Iq4, int8, None), Some(Levels::Iq4));
        assert_eq!(bits(Levels::Iq4, int4, None), Some(Levels::Iq4));
        assert_eq!(bits(Levels::Fp8, None, Some(Dtype::F16)), Some(Levels::Fp8));
        assert_eq!(bits(Levels::Fp8, int8, None), Some(Levels::signed(8)));
        assert_eq!(bits(Levels::signed(8), int4, None), Some(Levels::unsigned(5)));
        assert_eq!(bits(Levels::signed(8), None, Some(Dtype::F32)), None);
    }
}
