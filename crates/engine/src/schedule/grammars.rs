//! Keeps the masks of sequences with grammars coming.

use super::Scheduler;
use super::rank::Tier;
use crate::sequence::Sequence;

impl Scheduler {
    /// Starts on the masks of each sequence whose last token is known.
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

    /// Returns whether any sequence's masks have come, or have failed.
    pub fn receive_masks(&mut self) -> bool {
        let received = self.sequences.iter_mut().map(Sequence::receive_masks);
        let has_news = received.filter(|&has_news| has_news).count() > 0;
        if has_news {
            self.sweep();
        }
        has_news
    }

    pub fn awaits_masks(&self) -> bool {
        self.sequences.iter().any(Sequence::awaits_masks)
    }

    /// Whether the next step should wait a little, since a sequence that misses it runs at half
    /// speed. It never keeps an editor waiting.
    pub fn expects_masks(&self) -> bool {
        let mut editors =
            self.sequences.iter().take_while(|s| s.scheduling.rank.tier == Tier::EDITORS);
        editors.all(Sequence::awaits_masks) && self.sequences.iter().any(Sequence::expects_masks)
    }

    /// No later step waits for the masks that are pending now.
    pub fn stop_expecting_masks(&mut self) {
        self.sequences.iter_mut().for_each(Sequence::stop_expecting_masks);
    }
}
