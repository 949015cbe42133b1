//! Rounds a group of weights to integer levels and one scale.

use half::f16;

use super::layout::Format;

/// Fills `levels` so that `scale * level` is near each value, and returns the scale.
pub fn round_group(format: Format, values: &[f32], levels: &mut [i8]) -> f16 {
    let lowest = -((1 << (format.bits() - 1)) as f32);
    let extreme =
        values.iter().fold(0.0f32, |extreme, &x| if x.abs() > extreme.abs() { x } else { extreme });
    if extreme == 0.0 {
        levels.fill(0);
        return f16::ZERO;
    }
    let level = |x: f32, inverse: f32| nearest((x * inverse).clamp(lowest, -1.0 - lowest));
    // The levels reach further below zero than above, so the extreme value goes there.
    let mut scale = extreme / lowest;
    if format == Format::Int4 {
        // With so few levels it pays to try other spacings, each with its least-squares scale.
        let mut best = 0.0;
        for reach in [-8.0, -7.0, -7.5, -8.5, -9.0] {
            let inverse = reach / extreme;
            let (mut overlap, mut size) = ([0.0f32; 8], [0.0f32; 8]);
            for values in values.chunks(8) {
                for ((overlap, size), &x) in overlap.iter_mut().zip(&mut size).zip(values) {
                    *overlap += x * level(x, inverse);
                    *size += level(x, inverse).powi(2);
                }
            }
            let (overlap, size): (f32, f32) = (overlap.iter().sum(), size.iter().sum());
            if overlap * overlap / size > best {
                (best, scale) = (overlap * overlap / size, overlap / size);
            }
        }
    }
    let scale = f16::from_f32(scale);
    let inverse = scale.to_f32().recip();
    for (out, &x) in levels.iter_mut().zip(values) {
        *out = level(x, inverse) as i8;
    }
    scale
}

/// For small numbers. `f32::round` is a library call on the baseline instruction set.
fn nearest(x: f32) -> f32 {
    (x + super::math::ROUNDER) - super::math::ROUNDER
}
