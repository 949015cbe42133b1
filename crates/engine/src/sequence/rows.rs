//! Puts a sequence into a step: its rows, the draft tokens that follow them, and their samples.

use wingbeat_device::{Segment, Step, Token};

use super::{InFlight, Prefill, Sequence};
use crate::cache::{PagePool, Rows};
use crate::draft::{DraftBudget, MAX_DRAFT};
use crate::sample::SamplingState;
use crate::worker::masks::GrammarMasks;

impl Sequence {
    /// Whether the result of the step in flight must be read before this sequence is scheduled
    /// again.
    pub fn needs_outcome(&self, budget: &DraftBudget) -> bool {
        // The first proposal is for the token already in flight, so a draft would start at the
        // second.
        let second_draft_token = || self.drafter.as_ref()?.draft_tokens().nth(1);
        self.unread().is_some()
            && !self.has_grammar()
            && (self.is_beam()
                || !self.draft.is_empty()
                || self.sampling.needs_last_token()
                || self.may_draft(budget)
                    && second_draft_token()
                        .is_some_and(|(_, chance)| budget.is_worth_a_row(chance)))
    }

    /// A sequence with a grammar never keeps the host from running ahead, and a prediction gains far
    /// more than that costs, so these two are drafted however many sequences are decoding.
    fn may_draft(&self, budget: &DraftBudget) -> bool {
        !budget.is_crowded || self.has_grammar() || !self.request.prediction.is_empty()
    }

    /// Chooses the draft tokens that follow its next row, and takes pages for them.
    pub fn draft(&mut self, pool: &mut PagePool, budget: &mut DraftBudget) {
        let Some(drafter) = &self.drafter else { return };
        if self.is_in_flight() || !self.may_draft(budget) {
            return;
        }
        let known = self.tokens.len();
        let most = budget
            .longest
            .min(pool.longest_draft())
            .min(self.max_length().saturating_sub(known + 1));
        let draft_tokens =
            constrain_draft(&self.sampling, self.masks.as_ref(), drafter.draft_tokens());
        for (draft_token, chance) in draft_tokens.take(most) {
            if !budget.is_worth_a_row(chance)
                || !pool.grow(&mut self.table, known + self.draft.len() + 1)
            {
                break;
            }
            budget.spend(chance);
            self.draft.push(draft_token);
        }
    }

    /// Adds up to `most` draft tokens after the last rows of the prompt. After token healing, the
    /// output often starts by regenerating what was typed, which would otherwise take a step for
    /// each token. The start of a prediction or a grammar is drafted in the same way.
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
        let constrained = constrain_draft(
            &self.sampling,
            self.masks.as_ref(),
            likely.iter().map(|&token| (token, 1.0)),
        );
        self.draft.extend(constrained.take(most).map(|(token, _)| token));
        if !pool.grow(&mut self.table, self.tokens.len() + self.draft.len()) {
            self.draft.clear();
        }
    }

    /// Adds its next `rows` rows and its draft tokens to the step. Their pages must be allocated.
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

/// Applies the sequence's constraint to `draft_tokens`. Under a grammar they are ignored, because
/// the draft was already built together with the masks.
fn constrain_draft<'a, G: Iterator<Item = (u32, f32)>>(
    sampling: &SamplingState,
    masks: Option<&'a GrammarMasks>,
    draft_tokens: G,
) -> impl Iterator<Item = (u32, f32)> + use<'a, G> {
    let without_grammar = masks.is_none().then(|| sampling.constrain_draft(draft_tokens));
    masks
        .into_iter()
        .flat_map(GrammarMasks::draft)
        .copied()
        .chain(without_grammar.into_iter().flatten())
}
