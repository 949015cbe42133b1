//! The log-probabilities of a prompt's own tokens, which come from the cache or from prefill rows.

use std::ops::Range;

use wingbeat_core::{Error, Logprobs};
use wingbeat_device::{Outcome, Pick, Report, Sample, Step};

use crate::cache::{PagePool, Prefix};
use crate::sample::{logprobs, not_finite};

pub struct PromptScores {
    /// How many alternatives are wanted at each position.
    top: usize,
    /// The scores so far, which start at the prompt's second token.
    known: Vec<Logprobs>,
}

impl PromptScores {
    pub fn new(top: usize) -> Self {
        Self { top, known: Vec::new() }
    }

    pub fn known(&self) -> &[Logprobs] {
        &self.known
    }

    pub fn into_known(self) -> Vec<Logprobs> {
        self.known
    }

    /// Appends the cached scores of `prompt`, up to the first that has too few top alternatives.
    pub fn copy_from_cache(&mut self, pool: &PagePool, prompt: Prefix) {
        let top = self.top;
        let new = pool.scores(prompt).skip(1 + self.known.len()).map_while(|score| {
            Some(Logprobs { chosen: score.chosen, top: score.top.get(..top)?.to_vec() })
        });
        self.known.extend(new);
    }

    /// Adds a sample for each of `positions` whose next token has no score yet. The first of the
    /// positions is computed in `first_row`.
    pub fn add_samples(
        &self,
        prompt: &[u32],
        positions: Range<usize>,
        first_row: usize,
        step: &mut Step,
    ) {
        let report = Some(Report { top: self.top, adjusted_at: None });
        let unscored = positions.start.max(self.known.len())..positions.end.min(prompt.len() - 1);
        step.samples.extend(unscored.map(|position| {
            let row = first_row + position - positions.start;
            Sample::plain(row, Pick::Given(prompt[position + 1]), report)
        }));
    }

    /// Reads the results of the samples that [`Self::add_samples`] added.
    pub fn read(&mut self, samples: Range<usize>, outcome: &Outcome) -> Result<(), Error> {
        for pick in &outcome.picks[samples] {
            if pick.token.is_none() {
                return Err(not_finite(self.known.len() + 1));
            }
            self.known.push(logprobs(pick, outcome));
        }
        Ok(())
    }
}
