//! Requests a sequence's grammar masks, and receives them when they are ready.

use wingbeat_core::fair_pool::Owner;

use super::Sequence;
use crate::cache::PagePool;
use crate::draft::{DraftBudget, MAX_DRAFT};
use crate::worker::masks::{GrammarMasks, MaskThreads};

impl Sequence {
    pub fn wants_masks(&self) -> bool {
        self.has_grammar()
            && self.request.max_tokens > 0
            && !self.is_in_flight()
            && self.masks.as_ref().is_none_or(GrammarMasks::is_used)
    }

    /// Requests the next token's mask, and masks for the draft tokens that `budget` would accept.
    pub fn request_masks(
        &mut self,
        threads: &mut MaskThreads,
        pool: &PagePool,
        budget: &DraftBudget,
    ) {
        let Some(grammar) = self.request.grammar.as_ref().filter(|_| self.wants_masks()) else {
            return;
        };
        let left = self.max_length().saturating_sub(self.tokens.len() + 1);
        let most = if self.drafter.is_some() { left.min(pool.longest_draft()) } else { 0 };
        let Some(masks) = &mut self.masks else {
            let predicted = self.request.prediction.iter().map(|&token| (token, 1.0));
            return match threads.follow(grammar, Owner::of(self.request.priority)) {
                Ok(masks) => self.masks.insert(masks).request(&[], predicted, most.min(MAX_DRAFT)),
                Err(error) => self.end(Err(error)),
            };
        };
        let draft_tokens = self.drafter.iter().flat_map(|drafter| drafter.draft_tokens());
        let draft_tokens = draft_tokens.take_while(|&(_, chance)| budget.is_worth_a_row(chance));
        masks.request(
            &self.tokens[self.request.prompt.len()..],
            draft_tokens,
            most.min(budget.longest),
        );
    }

    /// Returns true if the masks have arrived, or if a grammar error has ended the sequence.
    pub fn receive_masks(&mut self) -> bool {
        self.masks.as_mut().map_or(Ok(false), GrammarMasks::poll).unwrap_or_else(|error| {
            self.end(Err(error));
            true
        })
    }

    /// Whether the sequence cannot be scheduled because its masks are still being computed.
    pub fn awaits_masks(&self) -> bool {
        self.masks.as_ref().is_some_and(GrammarMasks::is_pending)
    }

    pub fn expects_masks(&self) -> bool {
        self.masks.as_ref().is_some_and(GrammarMasks::is_expected)
    }

    pub fn stop_expecting_masks(&mut self) {
        self.masks.iter_mut().for_each(GrammarMasks::stop_expecting);
    }
}
