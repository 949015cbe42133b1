//! Requests and receives the token masks of the sequences that have grammars.

use super::Scheduler;
use crate::rank::Tier;
use crate::sequence::Sequence;

impl Scheduler {
    /// Starts computing the masks of each sequence whose last token is known.
    pub fn request_masks(&mut self) {
        let mut next = 0;
        while let Some(tier) = self.tier_from(next) {
            next = tier.end;
            if self.sequences[tier.clone()].iter().any(Sequence::wants_masks) {
                let budget = self.draft_budget(tier.clone(), self.capacity.max_rows);
                for sequence in &mut self.sequences[tier] {
                    sequence.request_masks(&mut self.mask_threads, &self.pool, &budget);
                }
            }
        }
        if self.sequences.iter().any(|sequence| sequence.done) {
            self.sweep();
        }
    }

    /// Returns whether any sequence's masks have arrived or failed.
    pub fn receive_masks(&mut self) -> bool {
        let received = self.sequences.iter_mut().map(Sequence::receive_masks);
        let has_result = received.filter(|&has_result| has_result).count() > 0;
        if has_result {
            self.sweep();
        }
        has_result
    }

    pub fn awaits_masks(&self) -> bool {
        self.sequences.iter().any(Sequence::awaits_masks)
    }

    /// Whether the next step should wait briefly for masks, since a sequence that misses every
    /// other step runs at half speed. This is false whenever an editor request could run.
    pub fn expects_masks(&self) -> bool {
        let mut editors =
            self.sequences.iter().take_while(|s| s.scheduling.rank.tier == Tier::EDITORS);
        editors.all(Sequence::awaits_masks) && self.sequences.iter().any(Sequence::expects_masks)
    }

    /// Stops later steps from waiting for the masks that are pending now.
    pub fn stop_expecting_masks(&mut self) {
        self.sequences.iter_mut().for_each(Sequence::stop_expecting_masks);
    }
}
