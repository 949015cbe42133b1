//! Implements the sampling rule without sorting the vocabulary.

use std::ops::Range;

use wingbeat_device::sampling::{FULL_WEIGHT, adjust, inverse_temperature};
use wingbeat_device::{Draw, Pick, Report, Sample, Step};

use crate::runtime::kernels::Isa;
use crate::runtime::memory::at_least;

/// Searches skip this many tokens at a time.
const STRIDE: usize = 128;

#[derive(Default)]
pub struct Answer {
    pub token: Option<u32>,
    pub logprob: f32,
    pub top: Vec<(u32, f32)>,
}

#[derive(Default)]
pub struct Sampler {
    adjusted: Vec<f32>,
    exponentials: Vec<f32>,
    search: Search,
}

#[derive(Default)]
struct Search {
    weights: Vec<u32>,
    candidates: Vec<(u32, f32)>,
}

impl Sampler {
    pub fn sample(
        &mut self,
        isa: Isa,
        step: &Step,
        sample: &Sample,
        input: u32,
        logits: &[f32],
        answer: &mut Answer,
    ) {
        answer.top.clear();
        (answer.token, answer.logprob) = (None, 0.0);
        let overrides = step.overrides_of(sample);
        let adjusted = if [&sample.adjustments, &overrides, &sample.if_input, &sample.allowed]
            .into_iter()
            .all(Range::is_empty)
        {
            logits
        } else {
            logits.clone_into(&mut self.adjusted);
            adjust(step, sample, input, &mut self.adjusted);
            &self.adjusted
        };
        let max = isa.max(adjusted);
        if !isa.all_finite(logits) || !max.is_finite() {
            return;
        }
        let token = match sample.pick {
            Pick::Given(token) => token,
            Pick::Best => {
                at_least_bar(isa, adjusted, max).next().expect("the maximum is a logit").0
            }
            Pick::Draw(draw) => self.search.draw(isa, adjusted, max, &draw),
        };
        answer.token = Some(token);

        let Some(Report { top, adjusted_at }) = sample.report else { return };
        let scores = if adjusted_at.is_some() { adjusted } else { logits };
        let (max, scale) = (isa.max(scores), adjusted_at.map_or(1.0, inverse_temperature));
        scores.clone_into(&mut self.exponentials);
        let log_sum = isa.exponentiate(&mut self.exponentials, max, scale).ln();
        let logprob = |score: f32| ((score - max) * scale - log_sum).max(f32::MIN);
        answer.logprob = logprob(scores[token as usize]);
        if top > 0 {
            let best = self.search.best(isa, scores, top);
            best.sort_unstable_by(better_first);
            answer.top.extend(best.iter().map(|&(token, score)| (token, logprob(score))));
        }
    }
}

fn better_first(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.partial_cmp(&a.1).expect("no logit is NaN").then(a.0.cmp(&b.0))
}

/// The tokens whose logits are at least `bar`, in order of id.
fn at_least_bar(isa: Isa, logits: &[f32], bar: f32) -> impl Iterator<Item = (u32, f32)> {
    let runs = (0..)
        .step_by(STRIDE)
        .zip(logits.chunks(STRIDE))
        .filter(move |(_, run)| isa.max(run) >= bar);
    runs.flat_map(|(first, run)| (first..).zip(run.iter().copied()))
        .filter(move |&(_, logit)| logit >= bar)
}

fn total(weights: &[u32]) -> u64 {
    weights.iter().map(|&weight| u64::from(weight)).sum()
}

/// The candidate at which the cumulative weight, from the best down, reaches `needed`. It uses
/// quickselect instead of sorting, since with a flat distribution most of the vocabulary are
/// candidates.
fn reaching(mut candidates: &mut [(u32, f32)], weights: &[u32], needed: u64) -> Option<(u32, f32)> {
    let weight = |&(token, _): &(u32, f32)| u64::from(weights[token as usize]);
    let mut left = needed.max(1);
    while !candidates.is_empty() {
        let half = candidates.len() / 2;
        let (better, middle, worse) = candidates.select_nth_unstable_by(half, better_first);
        let before: u64 = better.iter().map(weight).sum();
        if before >= left {
            candidates = better;
        } else if before + weight(middle) >= left {
            return Some(*middle);
        } else {
            (left, candidates) = (left - before - weight(middle), worse);
        }
    }
    None
}

impl Search {
    /// The best `count` tokens that are not banned, in no order.
    fn best(&mut self, isa: Isa, logits: &[f32], count: usize) -> &mut [(u32, f32)] {
        let keep_best = |candidates: &mut Vec<(u32, f32)>| {
            let (_, &mut (_, least), _) =
                candidates.select_nth_unstable_by(count - 1, better_first);
            candidates.truncate(count);
            least
        };
        self.candidates.clear();
        let mut bar = f32::NEG_INFINITY;
        for (first, run) in (0..).step_by(STRIDE).zip(logits.chunks(STRIDE)) {
            if isa.max(run) > bar {
                self.candidates
                    .extend((first..).zip(run.iter().copied()).filter(|&(_, logit)| logit > bar));
            }
            if self.candidates.len() >= 2 * count {
                bar = keep_best(&mut self.candidates);
            }
        }
        if self.candidates.len() > count {
            keep_best(&mut self.candidates);
        }
        &mut self.candidates
    }

    fn draw(&mut self, isa: Isa, logits: &[f32], max: f32, draw: &Draw) -> u32 {
        let scale = inverse_temperature(draw.temperature);
        let mut bar = f32::MIN;
        if (1..logits.len()).contains(&(draw.top_k as usize)) {
            bar = self
                .best(isa, logits, draw.top_k as usize)
                .iter()
                .fold(max, |bar, &(_, logit)| bar.min(logit));
        }
        isa.weigh(logits, max, scale, bar, at_least(&mut self.weights, logits.len()));
        if draw.top_p < 1.0 {
            bar = self.top_p_bar(isa, logits, max, draw).max(bar);
        }
        let weights = &mut self.weights[..logits.len()];
        if draw.top_p < 1.0 || draw.min_p > 0.0 {
            let least = draw.least_weight();
            for (weight, &logit) in weights.iter_mut().zip(logits) {
                *weight = if (logit >= bar) & (*weight >= least) { *weight } else { 0 };
            }
        }

        let mut left = draw.target(total(weights));
        let mut pass = |weight: u64| left.checked_sub(weight).map(|rest| left = rest).is_none();
        let run = weights
            .chunks(STRIDE)
            .position(|run| pass(total(run)))
            .expect("the target is below the total");
        let within = weights[run * STRIDE..].iter().position(|&weight| pass(weight.into()));
        (run * STRIDE + within.expect("the target is in this run")) as u32
    }

    fn top_p_bar(&mut self, isa: Isa, logits: &[f32], max: f32, draw: &Draw) -> f32 {
        let all = total(&self.weights[..logits.len()]);
        let needed = draw.mass_needed(all);
        // All tokens lighter than this together weigh less than top-p excludes, so the threshold is
        // above them.
        let light = (all - needed) as f32 / logits.len() as f32 / FULL_WEIGHT;
        let likely = max + light.ln() / inverse_temperature(draw.temperature);
        // Rounding could make that estimate too high, in which case every token is considered.
        let found = [likely, f32::MIN].into_iter().find_map(|floor| {
            self.candidates.clear();
            self.candidates.extend(
                at_least_bar(isa, logits, floor)
                    .filter(|&(token, _)| self.weights[token as usize] > 0),
            );
            reaching(&mut self.candidates, &self.weights, needed)
        });
        found.expect("all tokens together weigh enough").1
    }
}
