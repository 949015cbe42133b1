//! Scores random sequences to check a device against the reference, and for batch invariance.

use std::fmt;

use anyhow::{Context, Result, ensure};
use wingbeat_model::Model;

use super::lone_step;
use crate::{
    ActivationRounding, Capacity, Outcome, PageCopy, Pick, Recurrence, Report, Runner, Sample,
    Save, Segment, States, Step, Token, reference,
};

/// A position's log-probability of the token that follows, and its likeliest tokens.
pub type Score = (f32, Vec<(u32, f32)>);

pub fn random_tokens(model: &Model, count: usize, seed: u64) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..model.spec.vocab_size as u32)).collect()
}

/// The mean and maximum difference between two lists of log-probabilities. The maximum is needed
/// because a few wrong rows hardly move the mean.
#[derive(Clone, Copy, Debug)]
pub struct Distance {
    pub mean: f32,
    pub max: f32,
}

impl Distance {
    /// Adapts this limit to `model`. In a mixture of experts, rounding may route a row to a
    /// different expert, which changes its score as much as a bug would, so the maximum is left
    /// unbounded. [`choosing_every_expert`] makes a model for which it can be bounded.
    pub fn allowing_for_experts(self, model: &Model) -> Self {
        let mut routed = model.layers.iter().flat_map(|layer| &layer.feed_forward.routed);
        let chooses = routed.any(|moe| moe.routing.chosen < moe.routing.experts);
        if chooses { Self { max: f32::INFINITY, ..self } } else { self }
    }

    pub fn is_within(self, limit: Self) -> bool {
        self.mean < limit.mean && self.max < limit.max
    }
}

/// Makes every row use every expert, so that rounding cannot change the routing.
pub fn choosing_every_expert(mut model: Model) -> Model {
    for moe in model.layers.iter_mut().flat_map(|layer| &mut layer.feed_forward.routed) {
        (moe.routing.chosen, moe.routing.groups_kept) = (moe.routing.experts, moe.routing.groups);
    }
    model
}

impl fmt::Display for Distance {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.1e} on average and {:.1e} at most", self.mean, self.max)
    }
}

pub fn distance(got: &[Score], expected: &[Score]) -> Distance {
    let errors = got.iter().zip(expected).map(|(got, expected)| (got.0 - expected.0).abs());
    Distance {
        mean: errors.clone().sum::<f32>() / got.len() as f32,
        max: errors.fold(0.0, f32::max),
    }
}

pub fn distance_from_reference(
    model: &Model,
    runner: &mut dyn Runner,
    tokens: &[u32],
) -> Result<Distance> {
    let expected = reference_scores(model, tokens, runner.activation_rounding())?;
    Ok(distance(&score_alone(runner, tokens)?, &expected))
}

pub fn reference_scores(
    model: &Model,
    tokens: &[u32],
    rounding: ActivationRounding,
) -> Result<Vec<Score>> {
    let capacity = Capacity {
        page_tokens: 16,
        pages: tokens.len(),
        windows: None,
        states: model.spec.delta_net.map(|_| States { count: 3, journal: 0, spacing: 1 }),
        max_rows: 64,
        cheap_rows: 1,
        asynchronous: false,
        draft_sequences: usize::MAX,
    };
    score_alone(reference::open_rounding(model, capacity, rounding)?.as_mut(), tokens)
}

/// Checks batch invariance. It scores `tokens` alone, and then in random chunks batched with
/// another sequence while moving to new pages and states. The results must be bit-identical.
pub fn one_answer(runner: &mut dyn Runner, tokens: &[u32], seed: u64) -> Result<()> {
    let alone = score_alone(runner, tokens)?;
    let capacity = runner.capacity();
    let mut random = fastrand::Rng::with_seed(seed);
    let reversed: Vec<u32> = tokens.iter().rev().copied().collect();
    let mut pages = Pages::new(capacity, 3, tokens.len())?;
    random.shuffle(&mut pages.0);
    let mut sequences = [(&reversed[..], 0), (tokens, 1)]
        .map(|(tokens, state)| Scoring { state, ..Scoring::new(tokens, capacity, &mut pages) });
    while sequences[1].rows_left() > 0 {
        let mut step = Step::default();
        sequences[1].move_last_page(&mut step, &mut pages);
        let most = [2, 8, capacity.max_rows][random.usize(..3)].min(capacity.max_rows);
        let beside = random.usize(..most).min(sequences[0].rows_left());
        let rows = random.usize(1..=most - beside).min(sequences[1].rows_left());
        sequences[0].schedule(&mut step, beside);
        sequences[1].schedule(&mut step, rows);
        sequences[1].save_elsewhere(&mut step, &mut random);
        let mut scores = run(runner, &step)?;
        sequences[1].scores.extend(scores.drain(beside..));
        sequences[0].scores.extend(scores);
    }
    let differs =
        alone.iter().zip(&sequences[1].scores).position(|(alone, crowded)| alone != crowded);
    ensure!(differs.is_none(), "position {differs:?} scores differently in another batch");
    Ok(())
}

pub fn score_alone(runner: &mut dyn Runner, tokens: &[u32]) -> Result<Vec<Score>> {
    let capacity = runner.capacity();
    let mut scoring = Scoring::new(tokens, capacity, &mut Pages::new(capacity, 1, tokens.len())?);
    while scoring.rows_left() > 0 {
        let mut step = Step::default();
        scoring.schedule(&mut step, scoring.rows_left().min(capacity.max_rows));
        scoring.scores.extend(run(runner, &step)?);
    }
    Ok(scoring.scores)
}

/// Runs `tokens` in these `pages` and in steps of these `sizes`, and scores the steps from position
/// `first_scored` on. Each step is launched before the previous one is read, and a one-row step
/// takes its input from the previous step's pick.
pub fn score_in_steps(
    runner: &mut dyn Runner,
    tokens: &[u32],
    pages: &[u32],
    sizes: &[usize],
    first_scored: usize,
) -> Result<Vec<Score>> {
    let (mut scores, mut position, mut uncollected) = (Vec::new(), 0, None);
    for &rows in sizes {
        let known = tokens[position..][..rows].iter().map(|&id| Token::Known(id));
        let mut step = lone_step(runner.capacity(), position, known.collect());
        step.page_table = pages[..step.page_table.len()].to_vec();
        if let (1, Some(samples @ 1..)) = (rows, uncollected) {
            step.tokens[0] = Token::Sampled(samples as u32 - 1);
        }
        if position >= first_scored {
            step.samples.extend((0..rows).map(|row| scored(row, tokens[position + row + 1])));
        }
        runner.launch(&step)?;
        if let Some(samples) = uncollected.replace(step.samples.len()) {
            scores.extend(collect(runner, samples)?);
        }
        position += rows;
    }
    if let Some(samples) = uncollected {
        scores.extend(collect(runner, samples)?);
    }
    Ok(scores)
}

fn scored(row: usize, next: u32) -> Sample {
    Sample::plain(row, Pick::Given(next), Some(Report { top: 2, adjusted_at: None }))
}

fn run(runner: &mut dyn Runner, step: &Step) -> Result<Vec<Score>> {
    runner.launch(step)?;
    collect(runner, step.samples.len())
}

fn collect(runner: &mut dyn Runner, samples: usize) -> Result<Vec<Score>> {
    let mut outcome = Outcome::default();
    runner.collect(&mut outcome)?;
    ensure!(outcome.picks.len() == samples, "the device answered a wrong number of samples");
    let scores = outcome.picks.iter().map(|pick| {
        pick.token.context("a logit was not finite")?;
        Ok((pick.logprob, outcome.top[pick.top.clone()].to_vec()))
    });
    scores.collect()
}

struct Pages(Vec<u32>);

impl Pages {
    fn new(capacity: Capacity, sequences: usize, tokens: usize) -> Result<Self> {
        let needed = sequences * tokens.div_ceil(capacity.page_tokens);
        ensure!(needed <= capacity.common_pages(), "the check needs a cache of {needed} pages");
        ensure!(capacity.states.is_none_or(|states| states.count >= 3), "the check needs 3 states");
        Ok(Self((0..needed as u32).collect()))
    }
}

struct Scoring<'a> {
    tokens: &'a [u32],
    page_tokens: usize,
    pages: Vec<u32>,
    scores: Vec<Score>,
    states: Option<States>,
    state: u32,
    settled: usize,
}

impl<'a> Scoring<'a> {
    fn new(
        tokens: &'a [u32],
        Capacity { page_tokens, states, .. }: Capacity,
        free: &mut Pages,
    ) -> Self {
        let pages = free.0.drain(..tokens.len().div_ceil(page_tokens)).collect();
        Self { tokens, page_tokens, pages, scores: Vec::new(), states, state: 0, settled: 0 }
    }

    fn rows_left(&self) -> usize {
        self.tokens.len() - 1 - self.scores.len()
    }

    fn move_last_page(&mut self, step: &mut Step, free: &mut Pages) {
        let (page, tokens) =
            (self.scores.len() / self.page_tokens, self.scores.len() % self.page_tokens);
        if tokens > 0 {
            step.copies.push(PageCopy { from: self.pages[page], to: free.0[0], tokens });
            step.window_copies.clone_from(&step.copies);
            std::mem::swap(&mut self.pages[page], &mut free.0[0]);
        }
    }

    /// Leaves a random number of the newest rows unsettled, in the journal. At random it also moves
    /// to the other of states 1 and 2, while keeping the in-place save, so that the step has both
    /// kinds.
    fn save_elsewhere(&mut self, step: &mut Step, random: &mut fastrand::Rng) {
        let Some((states, recurrence)) = self.states.zip(step.recurrences.last_mut()) else {
            return;
        };
        let end = self.settled;
        self.settled =
            random.usize(recurrence.settled.max(end.saturating_sub(states.journal))..=end);
        if random.bool() {
            self.state = 3 - self.state;
            recurrence.saves.end += 1;
        } else {
            step.saves.pop();
        }
        step.saves
            .insert(recurrence.saves.start, Save { state: self.state, tokens: self.settled..end });
    }

    fn schedule(&mut self, step: &mut Step, rows: usize) {
        if rows == 0 {
            return;
        }
        let (position, first_row, first_page) =
            (self.scores.len(), step.rows(), step.page_table.len());
        step.page_table.extend(&self.pages[..(position + rows).div_ceil(self.page_tokens)]);
        step.segments.push(Segment {
            rows: first_row..first_row + rows,
            position,
            pages: first_page..step.page_table.len(),
        });
        if self.states.is_some() {
            let (state, saves) = (self.state, step.saves.len()..step.saves.len() + 1);
            step.recurrences.push(Recurrence { state, settled: self.settled, saves });
            self.settled = position + rows;
            step.saves.push(Save { state, tokens: self.settled..self.settled });
        }
        for pair in self.tokens[position..=position + rows].windows(2) {
            step.samples.push(scored(step.rows(), pair[1]));
            step.tokens.push(Token::Known(pair[0]));
        }
    }
}

#[cfg(test)]
mod tests {
    use wingbeat_model::synthetic;
    use wingbeat_model::synthetic::{Shape, Style};

    use super::*;

    const CAPACITY: Capacity = Capacity {
        page_tokens: 5,
        pages: 99,
        windows: None,
        states: Some(States { count: 3, journal: 6, spacing: 1 }),
        max_rows: 33,
        cheap_rows: 1,
        asynchronous: false,
        draft_sequences: usize::MAX,
    };

    #[test]
    fn the_reference_has_one_answer() {
        for style in Style::ALL {
            let model = synthetic::model(style, Shape::TINY, 1);
            let mut runner = reference::open(&model, CAPACITY).unwrap();
            one_answer(runner.as_mut(), &random_tokens(&model, 90, 2), 3).unwrap();
        }
    }

    #[test]
    fn a_slightly_wrong_model_is_far_from_the_reference() {
        let model = synthetic::model(Style::Llama, Shape::TINY, 1);
        let mut wrong = model.clone();
        wrong.layers[1].attention_mut().unwrap().window = Some(30);
        let mut runner = reference::open(&wrong, CAPACITY).unwrap();
        let distance =
            distance_from_reference(&model, runner.as_mut(), &random_tokens(&model, 90, 2))
                .unwrap();
        assert!(distance.mean > 0.1, "{distance:?}");
    }
}
