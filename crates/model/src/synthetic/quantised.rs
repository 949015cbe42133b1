//! Random weights in every quantised form.

use std::sync::Arc;

use crate::tensor::coding::{Coding, GROUP, Group, Levels, Offsets, Steps};
use crate::{Coded, Model, Tensor};

/// Codings that cover each kind of level and scaling that a file, or a stack of two types, can
/// have.
pub fn codings() -> Vec<Coding> {
    use Offsets::*;
    use Steps::*;
    let (signed, unsigned) = (Levels::signed, Levels::unsigned);
    let all = [
        (signed(8), Zero, Ones, 1, false),
        (unsigned(4), Any, OfGroups, 8, false),
        (signed(6), Zero, OfHalves, 8, false),
        (signed(4), ZeroPoints, Ones, 4, false),
        (Levels::Fp8, Zero, Ones, 4, true),
        (signed(5), Zero, Ones, 1, false),
        (unsigned(2), Any, OfHalves, 8, false),
        (Levels::Iq4, Zero, OfGroups, 8, false),
        (signed(3), Zero, OfHalves, 8, false),
        (signed(8), ZeroPoints, Ones, 1, true),
        (signed(4), Zero, Ones, 3, true),
        (unsigned(5), Any, Ones, 1, false),
        (signed(6), Any, OfHalves, 1, false),
        (signed(8), Any, OfHalves, 2, false),
        (Levels::Fp4, Zero, Ones, 1, false),
    ];
    all.map(|(levels, offsets, steps, span, wide)| Coding { levels, offsets, steps, span, wide })
        .into()
}

/// A random column order, like the one that act-order gives.
pub fn shuffled(columns: usize) -> Arc<[u32]> {
    let mut order: Vec<u32> = (0..columns as u32).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    order.into()
}

/// Random groups that use every feature of `coded`. Each row's Euclidean norm is about `gain`.
pub fn coded_tensor(rows: usize, columns: usize, coded: Coded, gain: f32, seed: u64) -> Tensor {
    let Coding { levels, offsets, steps, span, wide } = coded.coding;
    let (lowest, highest) = levels.ends().unwrap_or((-200, 200));
    let (middle, reach) = ((lowest + highest) as f32 / 2.0, (highest - lowest) as f32 / 2.0);
    let largest_step: i8 = if steps == Steps::Ones { 1 } else { 63 };
    let unit = 1.7 * gain / reach / (columns as f32).sqrt() / f32::from(largest_step);
    let narrow = move |x: f32| if wide { x } else { half::f16::from_f32(x).to_f32() };
    Tensor::of_groups(rows, columns, coded, move |rows, out| {
        for (row, out) in rows.zip(out.chunks_mut(columns.div_ceil(GROUP))) {
            let mut random = fastrand::Rng::with_seed(seed.wrapping_add(row as u64));
            for out in out.chunks_mut(span) {
                let scale =
                    narrow(unit * (0.5 + random.f32()) * if random.bool() { 1.0 } else { -1.0 });
                let offset = match offsets {
                    Offsets::Zero => 0.0,
                    Offsets::Any => narrow(-scale * (middle + reach * (random.f32() - 0.5) / 4.0)),
                    Offsets::ZeroPoints => -scale * random.i8(-2..=2) as f32,
                };
                out.fill_with(|| {
                    let mut pair = || {
                        let step = random.i8((largest_step + 1) / 2..=largest_step);
                        [step, step - random.i8(0..=largest_step / 16)]
                    };
                    let first = pair();
                    let steps = [first, if steps == Steps::OfHalves { pair() } else { first }];
                    // FP8's two codes for NaN are left out.
                    let code = |_| random.u8(..) >> (8 - levels.bits());
                    let codes = std::array::from_fn(code)
                        .map(|code| code - u8::from(levels == Levels::Fp8 && code & 127 == 127));
                    Group { levels: levels.of_codes(&codes), scale, offset, steps }
                });
            }
        }
        Ok(())
    })
}

/// A model of the same shape whose matrices cycle through `codings`. `None` leaves a matrix
/// unchanged. If a coding has a column order, the matrix gets a random one of its own width.
pub fn coded(model: &Model, codings: &[Option<Coded>]) -> Model {
    let mut count = 0;
    model.map_linears(|_, linear| {
        let next = &codings[count % codings.len()];
        count += 1;
        let Some(Coded { coding, order }) = next else { return linear.clone() };
        let coded =
            Coded { coding: *coding, order: order.as_ref().map(|_| shuffled(linear.inputs())) };
        let mut seed = (count as u64) << 40;
        linear.with_blocks(|block| {
            seed += 1 << 20;
            coded_tensor(block.rows, block.columns, coded.clone(), 1.0, seed)
        })
    })
}
