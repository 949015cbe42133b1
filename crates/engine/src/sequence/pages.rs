//! A sequence's pages: what the prefix cache has of it, and taking and giving up its page table.

use wingbeat_device::Step;

use super::{Client, Prefill, Sequence};
use crate::cache::{Match, PagePool, Prefix, common_length};

/// A sequence waits a step for another to compute at least this many of its tokens, or all of them.
const WORTH_WAITING_FOR: usize = 8;

impl Sequence {
    /// Returns what the cache has of its tokens, and copies any of their scores that it
    /// wants. The last token is always computed, for its logits, and so is each one whose
    /// successor's score is wanted and not in the cache.
    pub fn look_up_prefix(&mut self, pool: &PagePool) -> Match {
        let mut most = self.tokens.len() - 1;
        if let Some(Prefill { scores: Some(scores), .. }) = &mut self.prefill {
            scores.copy_from_cache(pool, Prefix { salt: &self.salt, tokens: &self.tokens });
            most = scores.known().len();
        }
        let found = pool.matched(self.prefix(most));
        self.reusable = found.reusable;
        found
    }

    /// Gives its drafter what the cache has after its prompt: often the last keystroke's answer.
    pub fn recall_continuation(&mut self, pool: &PagePool) {
        if let Some(drafter) = &mut self.drafter {
            drafter.continuation =
                pool.continuation(Prefix { salt: &self.salt, tokens: &self.tokens });
        }
    }

    /// Whether `leader`'s rows in flight are the ones that this would compute from `position` on.
    pub fn follows(&self, leader: &Self, position: usize) -> bool {
        let last = self.tokens.len() - 1;
        let enough = last.min(position + WORTH_WAITING_FOR);
        position < enough
            && (leader.written..=leader.scheduled).contains(&(position + 1))
            && self.scores_wanted() <= leader.scores_wanted()
            && self.salt == leader.salt
            && leader.tokens.get(position..enough) == Some(&self.tokens[position..enough])
            && common_length(&self.tokens[..position], &leader.tokens) == position
    }

    /// Swaps any pages that it has for a full set that starts with `reused` cached tokens.
    pub fn take_pages(
        &mut self,
        pool: &mut PagePool,
        reused: usize,
        spare: usize,
        step: &mut Step,
    ) -> bool {
        self.give_up_pages(pool, true);
        let prefix = Prefix { salt: &self.salt, tokens: &self.tokens[..reused] };
        if !pool.acquire(&mut self.table, prefix, self.tokens.len(), spare, step) {
            return false;
        }
        if !self.has_started() {
            let output = self.reserved_output();
            self.tokens.to_mut().reserve_exact(output);
        }
        (self.written, self.scheduled) = (reused, reused);
        if let Some(prefill) = &mut self.prefill {
            prefill.cached += reused.saturating_sub(prefill.reached);
            prefill.reached = prefill.reached.max(reused);
        }
        self.with_reply(|reply| reply.set_running(true));
        true
    }

    pub fn give_up_pages(&mut self, pool: &mut PagePool, keep_cached: bool) {
        let written = self
            .in_flight
            .is_empty()
            .then(|| Prefix { salt: &self.salt, tokens: &self.tokens[..self.written] });
        pool.release(&mut self.table, keep_cached, written);
        self.reusable = self.reusable.max(self.written).min(self.tokens.len() - 1);
        (self.written, self.scheduled) = (0, 0);
        if let Client::Direct(reply) = &mut self.client {
            reply.set_running(false);
        }
    }

    fn scores_wanted(&self) -> Option<usize> {
        self.prefill.as_ref().and(self.request.prompt_logprobs)
    }

    fn prefix(&self, length: usize) -> Prefix<'_> {
        Prefix { salt: &self.salt, tokens: &self.tokens[..length] }
    }
}
