//! Rounds a group of weights to integer levels and one scale.

use half::f16;

use super::layout::PanelFormat;
use super::math::{ROUNDER, max_magnitude};

/// Sets `levels`, which are 0, so that `scale * level` is near each value, and returns the scale.
#[inline(always)]
pub fn round_group(format: PanelFormat, values: &[f32], levels: &mut [i8]) -> f16 {
    let (lowest, magnitude) = (-((1 << (format.bits() - 1)) as f32), max_magnitude(values));
    let extreme = values.iter().copied().find(|x| x.abs() == magnitude).unwrap_or(f32::NAN);
    // The levels reach further below zero than above, so the extreme value goes there.
    let scale = f16::from_f32(match format {
        PanelFormat::Int4 => best_int4_scale(values, extreme),
        _ => extreme / lowest,
    });
    if scale != f16::ZERO {
        let inverse = scale.to_f32().recip();
        for (level, &x) in levels.iter_mut().zip(values) {
            *level = shifted_level(x * inverse, lowest).to_bits() as i8;
        }
    }
    scale
}

/// With so few levels it pays to try other spacings, each with its least-squares scale.
#[inline(always)]
fn best_int4_scale(values: &[f32], extreme: f32) -> f32 {
    let mut group = [[0.0; 8]; PanelFormat::Int4.group() / 8];
    group.as_flattened_mut()[..values.len()].copy_from_slice(values);
    let (mut best, mut scale) = (0.0, extreme / -8.0);
    for reach in [-8.0, -7.0, -7.5, -8.5, -9.0] {
        let inverse = reach / extreme;
        let (mut overlap, mut size) = ([0.0f32; 8], [0.0f32; 8]);
        for values in &group {
            for lane in 0..8 {
                let level = shifted_level(values[lane] * inverse, -8.0) - ROUNDER;
                overlap[lane] += values[lane] * level;
                size[lane] += level * level;
            }
        }
        // Out of the optimiser's sight, or it splits the loop above to suit what follows.
        let (overlap, size) = std::hint::black_box((overlap, size));
        let (overlap, size): (f32, f32) = (overlap.iter().sum(), size.iter().sum());
        if overlap * overlap / size > best {
            (best, scale) = (overlap * overlap / size, overlap / size);
        }
    }
    scale
}

/// The nearest level plus [`ROUNDER`].
#[inline(always)]
fn shifted_level(x: f32, lowest: f32) -> f32 {
    x.clamp(lowest, -1.0 - lowest) + ROUNDER
}
