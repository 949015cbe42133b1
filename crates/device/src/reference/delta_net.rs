//! Gated DeltaNet, token by token, as [`DeltaNetSpec`] defines it.

use std::ops::Range;

use wingbeat_model::{DeltaNet, DeltaNetSpec};

use super::{Matrix, normed, sigmoid};

#[derive(Clone)]
pub struct State {
    settled: usize,
    /// The state matrix, with one column of `key_size` weights for each value of each value head.
    columns: Vec<Vec<f64>>,
    /// The inputs of all tokens so far, whether settled or not.
    pub inputs: Vec<Vec<f32>>,
}

impl State {
    pub fn new(spec: &DeltaNetSpec) -> Self {
        Self {
            settled: 0,
            columns: vec![vec![0.0; spec.key_size]; spec.value_width()],
            inputs: Vec::new(),
        }
    }

    /// Rewinds to a state whose journal is this range of tokens. Panics if that is not possible.
    pub fn go_back_to(&mut self, journal: Range<usize>) {
        assert!(self.settled == journal.start && journal.end <= self.inputs.len());
        self.inputs.truncate(journal.end);
    }

    /// Applies the first unsettled token to the state, if there is one, and returns its output.
    pub fn settle_next(
        &mut self,
        spec: &DeltaNetSpec,
        weights: &DeltaNet<Matrix>,
    ) -> Option<Vec<f32>> {
        let (gates, rest) = self.inputs.get(self.settled)?.split_at(spec.value_width());
        self.settled += 1;
        let width = spec.convolved_width();
        let convolve = |column: usize| {
            let taps = weights.convolution.chunks(width).rev();
            let terms = taps.zip(self.inputs[..self.settled].iter().rev());
            let sum: f64 = terms
                .map(|(tap, row)| f64::from(tap[column]) * f64::from(row[gates.len() + column]))
                .sum();
            sum * sigmoid(sum)
        };
        let convolved = Vec::from_iter((0..width).map(convolve));
        let mut out = vec![0.0; spec.value_width()];
        for (key_head, member) in
            (0..spec.value_heads).map(|at| (at / spec.group_size(), at % spec.group_size()))
        {
            let head = spec.value_head(key_head, member);
            let [query, key] = [0, spec.key_width()]
                .map(|start| unit(&convolved[start + key_head * spec.key_size..][..spec.key_size]));
            let strength = sigmoid(rest[width + head].into());
            let step = f64::from(rest[width + spec.value_heads + head])
                + f64::from(weights.step_biases[head]);
            let decay = (f64::from(weights.rates[head]) * step.exp().ln_1p()).exp();
            let own = head * spec.value_size..(head + 1) * spec.value_size;
            for at in own.clone() {
                let column = &mut self.columns[at];
                let delta =
                    strength * (convolved[2 * spec.key_width() + at] - decay * dot(column, &key));
                column
                    .iter_mut()
                    .zip(&key)
                    .for_each(|(weight, key)| *weight = decay * *weight + key * delta);
                out[at] = (dot(column, &query) / (spec.key_size as f64).sqrt()) as f32;
            }
            for (at, value) in own.clone().zip(normed(&out[own], Some(&weights.norm))) {
                out[at] = value * gates[at] * sigmoid(gates[at].into()) as f32;
            }
        }
        Some(out)
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn unit(values: &[f64]) -> Vec<f64> {
    let length = (dot(values, values) + f64::from(DeltaNetSpec::EPSILON)).sqrt();
    values.iter().map(|value| value / length).collect()
}
