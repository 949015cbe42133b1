//! Checks that sequences which decode together, with draws, get the bits that each gets alone.

use anyhow::{Context, Result, ensure};
use wingbeat_device::conformance::scoring;
use wingbeat_device::{
    Draw, Outcome, Pick, Recurrence, Report, Runner, Sample, Save, Segment, Step, Token,
};
use wingbeat_model::Model;

use crate::attention::tiles::PAGE_TOKENS;

/// Enough for a decode step's graph to be captured and replayed.
const NEW_TOKENS: usize = 5;

/// A sequence's new tokens, each with its log-probability.
type Answer = Vec<(u32, f32)>;

pub struct Crowd {
    prompts: Vec<Vec<u32>>,
    /// Each sequence has this many pages, and the recurrent state of its own number.
    pages_each: usize,
    alone: Vec<Answer>,
}

impl Crowd {
    /// Runs this many sequences one at a time, with prompts of up to `longest` tokens.
    pub fn new(
        runner: &mut dyn Runner,
        model: &Model,
        count: usize,
        longest: usize,
    ) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(4);
        let prompt = |seed| scoring::random_tokens(model, random.usize(1..=longest), seed);
        let prompts = (0..count as u64).map(prompt).collect();
        let pages_each = (longest + NEW_TOKENS).div_ceil(PAGE_TOKENS);
        let mut crowd = Self { prompts, pages_each, alone: Vec::new() };
        for sequence in 0..count {
            let answers = crowd.generate(runner, &[sequence])?;
            crowd.alone.extend(answers);
        }
        Ok(crowd)
    }

    /// Runs `count` of the sequences together.
    pub fn check(&self, runner: &mut dyn Runner, count: usize) -> Result<()> {
        let chosen = Vec::from_iter((0..self.prompts.len()).rev().take(count));
        for (answer, sequence) in self.generate(runner, &chosen)?.iter().zip(chosen) {
            ensure!(*answer == self.alone[sequence], "sequence {sequence} differs among {count}");
        }
        Ok(())
    }

    fn generate(&self, runner: &mut dyn Runner, sequences: &[usize]) -> Result<Vec<Answer>> {
        let (capacity, count) = (runner.capacity(), self.prompts.len());
        ensure!(
            count * self.pages_each <= capacity.common_pages()
                && capacity.states.is_none_or(|states| count <= states.count),
            "the GPU has too little free memory for {count} sequences"
        );
        // All but the last token of each prompt, packed into as few steps as they fit.
        let mut steps = vec![Step::default()];
        for &sequence in sequences {
            let prompt = &self.prompts[sequence];
            let tokens = prompt[..prompt.len() - 1].iter().map(|&id| Token::Known(id));
            if steps.last().is_some_and(|step| step.rows() + tokens.len() > capacity.max_rows) {
                steps.push(Step::default());
            }
            let step = steps.last_mut().expect("there is a step");
            self.add_rows(step, sequence, 0, tokens.collect(), capacity.states.is_some());
        }
        steps.retain(|step| step.rows() > 0);
        for new in 0..NEW_TOKENS {
            let mut step = Step::default();
            for (row, &sequence) in sequences.iter().enumerate() {
                let prompt = &self.prompts[sequence];
                let last = prompt.len() - 1;
                let token =
                    if new == 0 { Token::Known(prompt[last]) } else { Token::Sampled(row as u32) };
                self.add_rows(
                    &mut step,
                    sequence,
                    last + new,
                    vec![token],
                    capacity.states.is_some(),
                );
                let report = Some(Report { top: 0, adjusted_at: None });
                step.samples.push(Sample::plain(row, Pick::Draw(draw(sequence, new)), report));
            }
            steps.push(step);
        }

        // Each step is launched before the last is read, as in a server.
        let mut answers = vec![Answer::new(); sequences.len()];
        runner.launch(&steps[0])?;
        for index in 1..=steps.len() {
            steps.get(index).map(|next| runner.launch(next)).transpose()?;
            let mut outcome = Outcome::default();
            runner.collect(&mut outcome)?;
            for (answer, pick) in answers.iter_mut().zip(&outcome.picks) {
                answer.push((pick.token.context("a logit was not finite")?, pick.logprob));
            }
        }
        ensure!(answers.iter().all(|answer| answer.len() == NEW_TOKENS), "a sample is missing");
        Ok(answers)
    }

    fn add_rows(
        &self,
        step: &mut Step,
        sequence: usize,
        position: usize,
        tokens: Vec<Token>,
        recurs: bool,
    ) {
        if tokens.is_empty() {
            return;
        }
        let (end, first_page) = (position + tokens.len(), step.page_table.len());
        let pages = (sequence * self.pages_each..).take(end.div_ceil(PAGE_TOKENS));
        step.page_table.extend(pages.map(|page| page as u32));
        let rows = step.rows()..step.rows() + tokens.len();
        step.segments.push(Segment { rows, position, pages: first_page..step.page_table.len() });
        step.tokens.extend(tokens);
        if recurs {
            let (state, saves) = (sequence as u32, step.saves.len()..step.saves.len() + 1);
            step.recurrences.push(Recurrence { state, settled: position, saves });
            step.saves.push(Save { state, tokens: end..end });
        }
    }
}

/// Sequences take turns at each way of drawing.
fn draw(sequence: usize, new_tokens: usize) -> Draw {
    let (top_k, top_p) = [(0, 0.95), (40, 0.9), (0, 1.0)][sequence % 3];
    let random_bits = fastrand::Rng::with_seed((sequence * NEW_TOKENS + new_tokens) as u64).u64(..);
    Draw { temperature: 0.8, top_k, top_p, min_p: 0.0, random_bits }
}
