//! The reference implementation of sampling. Devices may compute the same result in a faster way.
//!
//! 1. A logit that is not finite fails the sample.
//! 2. The repetition penalty is applied, then the additions, then the mask of allowed tokens.
//! 3. Greedy sampling takes the highest logit, and among equals the lowest id.
//! 4. A draw gives each token the integer weight `floor(2^31 * exp((logit - max) / temperature))`.
//!    Integer sums do not depend on their order, so a device may add them in any order.
//! 5. Top-k, top-p and min-p, in that order, each raise a threshold that a token must reach. Tokens
//!    with equal logits are kept or dropped together.
//! 6. The random bits, as a fraction of the total weight, select a token from the cumulative
//!    weights in order of id.

use crate::{Adjustment, Draw, Outcome, Pick, Picked, Report, Sample, Step};

/// The weight of the best token.
pub const FULL_WEIGHT: f32 = (1u32 << 31) as f32;

/// The result is clamped to be finite and above zero, so that no product with it is NaN.
pub fn inverse_temperature(temperature: f32) -> f32 {
    temperature.recip().clamp(1e-30, 1e30)
}

impl Draw {
    /// Top-p keeps the best tokens until their weights add up to this.
    pub fn mass_needed(&self, total: u64) -> u64 {
        ((f64::from(self.top_p) * total as f64).ceil() as u64).clamp(1, total)
    }

    /// Min-p keeps the tokens that have at least this weight.
    pub fn least_weight(&self) -> u32 {
        (self.min_p * FULL_WEIGHT) as u32
    }

    /// The token drawn is the first whose cumulative weight exceeds this.
    pub fn target(&self, total: u64) -> u64 {
        ((u128::from(self.random_bits) * u128::from(total)) >> 64) as u64
    }
}

/// Applies a sample's penalties, biases and mask to `logits`. `input` is the row's input token.
pub fn adjust(step: &Step, sample: &Sample, input: u32, logits: &mut [f32]) {
    let if_input = &step.adjustments[sample.if_input.clone()];
    let own = if_input.iter().find(|each| each.token == input).or(if_input.last());
    let overrides = &step.overrides[step.overrides_of(sample)];
    let is_not_overridden = |shared: &Adjustment| {
        overrides.binary_search_by_key(&shared.token, |each| each.adjustment.token).is_err()
    };
    let shared =
        step.adjustments[sample.adjustments.clone()].iter().copied().filter(is_not_overridden);
    let others = shared.chain(overrides.iter().map(|each| each.adjustment));
    let others = others.filter(|each| own.is_none() || each.token != input);
    for adjustment in others.chain(own.map(|own| Adjustment { token: input, ..*own })) {
        let logit = &mut logits[adjustment.token as usize];
        if adjustment.repeated && *logit < 0.0 {
            *logit *= sample.repetition_penalty;
        } else if adjustment.repeated {
            *logit /= sample.repetition_penalty;
        }
        *logit += adjustment.add;
    }
    if !sample.allowed.is_empty() {
        let words = step.allowed[sample.allowed.clone()].iter().chain(std::iter::repeat(&0));
        for (logits, &word) in logits.chunks_mut(32).zip(words).filter(|(_, word)| **word != !0) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word & (1 << bit) == 0 { f32::NEG_INFINITY } else { *logit };
            }
        }
    }
}

/// Appends one pick to `outcome`. `exp` is the device's own, since implementations round
/// differently.
pub fn sample(
    step: &Step,
    sample: &Sample,
    input: u32,
    logits: &[f32],
    exp: fn(f32) -> f32,
    outcome: &mut Outcome,
) {
    let mut adjusted = logits.to_vec();
    adjust(step, sample, input, &mut adjusted);
    let ranked = rank(&adjusted);
    let start = outcome.top.len();
    if ranked.is_empty() || !logits.iter().all(|logit| logit.is_finite()) {
        outcome.picks.push(Picked { token: None, logprob: 0.0, top: start..start });
        return;
    }
    let token = match sample.pick {
        Pick::Given(token) => token,
        Pick::Best => ranked[0],
        Pick::Draw(settings) => draw(&adjusted, ranked, &settings, exp),
    };
    let logprob = match sample.report {
        None => 0.0,
        Some(Report { top, adjusted_at }) => {
            let scores = if adjusted_at.is_some() { &adjusted } else { logits };
            let logprobs = log_softmax(scores, adjusted_at.map_or(1.0, inverse_temperature));
            outcome
                .top
                .extend(rank(scores).into_iter().take(top).map(|id| (id, logprobs[id as usize])));
            logprobs[token as usize]
        }
    };
    outcome.picks.push(Picked { token: Some(token), logprob, top: start..outcome.top.len() });
}

/// The tokens that are not banned, best first.
fn rank(logits: &[f32]) -> Vec<u32> {
    let mut ids: Vec<u32> =
        (0..logits.len() as u32).filter(|&id| logits[id as usize] > f32::NEG_INFINITY).collect();
    // Adding zero makes -0 equal to +0.
    ids.sort_by(|&a, &b| (logits[b as usize] + 0.0).total_cmp(&(logits[a as usize] + 0.0)));
    ids
}

fn draw(logits: &[f32], mut kept: Vec<u32>, draw: &Draw, exp: fn(f32) -> f32) -> u32 {
    let logit = |id: u32| logits[id as usize];
    let (max, scale) = (logit(kept[0]), inverse_temperature(draw.temperature));
    let weight = |id: u32| (exp((logit(id) - max) * scale) * FULL_WEIGHT) as u32;
    let total = |ids: &[u32]| ids.iter().map(|&id| u64::from(weight(id))).sum::<u64>();
    let first_past = |ids: &[u32], mass: u64| {
        let mut sum = 0;
        let found = ids.iter().find(|&&id| {
            sum += u64::from(weight(id));
            sum > mass
        });
        *found.expect("the mass is below the total")
    };

    if let Some(&last) = (draw.top_k as usize).checked_sub(1).and_then(|k| kept.get(k)) {
        kept.retain(|&id| logit(id) >= logit(last));
    }
    let last = first_past(&kept, draw.mass_needed(total(&kept)) - 1);
    kept.retain(|&id| logit(id) >= logit(last) && weight(id) >= draw.least_weight());
    kept.sort_unstable();
    first_past(&kept, draw.target(total(&kept)))
}

fn log_softmax(logits: &[f32], scale: f32) -> Vec<f32> {
    let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let shifted = || logits.iter().map(|&logit| (logit - max) * scale);
    let log_sum = shifted().map(|x| f64::from(x).exp()).sum::<f64>().ln() as f32;
    shifted().map(|x| (x - log_sum).max(f32::MIN)).collect()
}

#[cfg(test)]
mod tests {
    use wingbeat_core::random_bits;

    use super::*;

    const PLAIN: Draw = Draw { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, random_bits: 0 };

    /// Draws from probabilities 0.1, 0.4, 0.2 and 0.3.
    fn check(settings: Draw, expected: [f32; 4]) {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut shares = [0.0f32; 4];
        for position in 0..20_000 {
            let settings = Draw { random_bits: random_bits(7, position), ..settings };
            shares[draw(&logits, rank(&logits), &settings, f32::exp) as usize] += 1.0 / 20_000.0;
        }
        let total: f32 = expected.iter().sum();
        for (share, weight) in shares.into_iter().zip(expected) {
            assert!((share - weight / total).abs() < 0.01, "{settings:?}: {shares:?}");
            assert_eq!(share == 0.0, weight == 0.0, "{settings:?}: {shares:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        check(PLAIN, [1.0, 4.0, 2.0, 3.0]);
        check(Draw { temperature: 0.5, ..PLAIN }, [1.0, 16.0, 4.0, 9.0]);
        check(Draw { temperature: 1e-40, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
        check(Draw { temperature: f32::MAX, top_k: 2, ..PLAIN }, [0.0, 1.0, 0.0, 1.0]);
        check(Draw { top_k: 3, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]);
        check(Draw { top_k: u32::MAX, ..PLAIN }, [1.0, 4.0, 2.0, 3.0]);
        check(Draw { top_p: 0.75, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]);
        check(Draw { top_p: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
        check(Draw { top_k: 3, top_p: 0.75, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        check(Draw { min_p: 0.6, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        check(Draw { min_p: 1.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
    }
}
