//! The randomised Hadamard transform of [`Levels::Rotated`](super::coding::Levels::Rotated).
//!
//! It is orthogonal, so rotating both a group of weights and a group of activations keeps their dot
//! product. It spreads an outlier evenly over its group, which lets many more values share one
//! quantisation scale. Only additions and one multiplication are used, so every CPU gets the same bits.

/// The size of the transform. It equals a quantisation group, which `coding` checks by its types.
const GROUP: usize = 32;

/// Fixed random signs, times `1 / sqrt(GROUP)`. Without the signs, values with a common offset
/// would add up to a new outlier.
pub const FACTORS: [f32; GROUP] = {
    let (mut factors, mut at) = ([0.176_776_69; GROUP], 0);
    while at < GROUP {
        if 0x82f8_634a_u32 >> at & 1 == 1 {
            factors[at] = -factors[at];
        }
        at += 1;
    }
    factors
};

pub fn rotate(values: &[f32; GROUP]) -> [f32; GROUP] {
    hadamard(times_factors(*values))
}

pub fn rotate_back(values: &[f32; GROUP]) -> [f32; GROUP] {
    times_factors(hadamard(*values))
}

fn times_factors(mut values: [f32; GROUP]) -> [f32; GROUP] {
    for (value, factor) in values.iter_mut().zip(FACTORS) {
        *value *= factor;
    }
    values
}

/// Every stage has the same shape, so vectors can compute it with additions and interleaving.
fn hadamard(mut values: [f32; GROUP]) -> [f32; GROUP] {
    for _ in 0..GROUP.ilog2() {
        let before = values;
        for at in 0..GROUP / 2 {
            values[2 * at] = before[at] + before[GROUP / 2 + at];
            values[2 * at + 1] = before[at] - before[GROUP / 2 + at];
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_is_spread_evenly_and_comes_back() {
        for place in 0..GROUP {
            let values = std::array::from_fn(|at| if at == place { 1.0 } else { 0.0 });
            let rotated = rotate(&values);
            assert!(rotated.iter().all(|x| (x * x * GROUP as f32 - 1.0).abs() < 1e-6));
            assert!(rotate_back(&rotated).iter().zip(values).all(|(a, b)| (a - b).abs() < 1e-6));
        }
    }

    #[test]
    fn a_shared_offset_makes_no_outlier() {
        assert!(rotate(&[1.0; GROUP]).iter().all(|x| x.abs() < 2.0));
    }
}
