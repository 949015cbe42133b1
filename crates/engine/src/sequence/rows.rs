//! Puts a sequence into a step: its rows, the draft tokens that follow them, and their samples.

use wingbeat_device::{Segment, Step, Token};

use super::{InFlight, Prefill, Sequence};
use crate::cache::{PagePool, Rows};
use crate::draft::{DraftBudget, MAX_DRAFT};
use crate::sample::SamplingState;
use crate::worker::masks::GrammarMasks;

impl Sequence {
    /// Whether its next rows should not be chosen until the step in flight has been read.
    pub fn needs_outcome(&self, budget: &DraftBudget) -> bool {
        // The first draft token is for the token in flight, so only the second could be drafted.
        let second_draft_token = || self.drafter.as_ref()?.draft_tokens().nth(1);
        self.unread().is_some()
            && !self.has_grammar()
            && (self.is_beam()
                || !self.draft.is_empty()
                || self.sampling.needs_last_token()
                || second_draft_token().is_some_and(|(_, chance)| budget.would_pay(chance)))
    }

    /// Chooses the draft tokens that follow its next row, and takes pages for them.
    pub fn draft(&mut self, pool: &mut PagePool, budget: &mut DraftBudget) {
        let Some(drafter) = &self.drafter else { return };
        if self.is_in_flight() {
            return;
        }
        let known = self.tokens.len();
        let most = budget
            .longest
            .min(pool.longest_draft())
            .min(self.max_length().saturating_sub(known + 1));
        let draft_tokens = steer(&self.sampling, self.masks.as_ref(), drafter.draft_tokens());
        for (draft_token, chance) in draft_tokens.take(most) {
            if !budget.would_pay(chance)
                || !pool.grow(&mut self.table, known + self.draft.len() + 1)
            {
                break;
            }
            budget.spend(chance);
            self.draft.push(draft_token);
        }
    }

    /// Lets up to `most` draft tokens follow the last rows of its prompt. A healed cursor's output often
    /// begins by spelling again what was typed, which would take a step for each token. The start
    /// of a prediction or a grammar is tried there too.
    pub fn draft_opening(&mut self, pool: &mut PagePool, most: usize) {
        if most == 0 || self.drafter.is_none() || self.prefill.is_none() || self.is_in_flight() {
            return;
        }
        let likely = match &*self.request.prediction {
            [] => self.sampling.likely_start(),
            predicted => predicted,
        };
        let most = most
            .min(MAX_DRAFT)
            .min(pool.longest_draft())
            .min(self.request.max_tokens.saturating_sub(1));
        let steered =
            steer(&self.sampling, self.masks.as_ref(), likely.iter().map(|&token| (token, 1.0)));
        self.draft.extend(steered.take(most).map(|(token, _)| token));
        if !pool.grow(&mut self.table, self.tokens.len() + self.draft.len()) {
            self.draft.clear();
        }
    }

    /// Adds its next `rows` rows and its draft tokens to the step. It has the pages for them.
    pub fn schedule(&mut self, rows: usize, pool: &mut PagePool, number: u64, step: &mut Step) {
        let (first_row, start, end) = (step.rows(), self.scheduled, self.scheduled + rows);
        match self.unread() {
            Some(sample) => step.tokens.push(Token::Sampled(sample as u32)),
            None => step.tokens.extend(self.tokens[start..end].iter().copied().map(Token::Known)),
        }
        step.tokens.extend(self.draft.iter().copied().map(Token::Known));
        let prompt = self.prefill.as_ref().map(|_| self.tokens.len());
        let pages = pool.schedule(
            &mut self.table,
            Rows { end, draft_tokens: self.draft.len(), prompt },
            step,
        );
        step.segments.push(Segment { rows: first_row..step.rows(), position: start, pages });

        let first_sample = step.samples.len();
        if let Some(Prefill { scores: Some(scores), .. }) = &self.prefill {
            scores.add_samples(&self.request.prompt, start..end, first_row, step);
        }
        let scored = first_sample..step.samples.len();
        if end >= self.tokens.len() && self.request.max_tokens > 0 {
            let last_row = first_row + rows - 1;
            let masks = self.masks.as_mut().map(GrammarMasks::take).unwrap_or_default();
            self.sampling.add_samples(
                self.tokens.to_mut(),
                &self.draft,
                &masks,
                end,
                last_row,
                step,
            );
        }
        let picked = scored.end..step.samples.len();
        self.in_flight.push_back(InFlight { step: number, end, scored, picked });
        self.scheduled = end;
    }
}

/// The draft that a sequence's constraint makes of `draft tokens`. A grammar made its own with its masks.
fn steer<'a, G: Iterator<Item = (u32, f32)>>(
    sampling: &SamplingState,
    masks: Option<&'a GrammarMasks>,
    draft_tokens: G,
) -> impl Iterator<Item = (u32, f32)> + use<'a, G> {
    let without_grammar = masks.is_none().then(|| sampling.steer(draft_tokens));
    masks
        .into_iter()
        .flat_map(GrammarMasks::draft)
        .copied()
        .chain(without_grammar.into_iter().flatten())
}
