//! A sequence's pages: looking it up in the prefix cache, and acquiring and releasing its page
//! table.

use wingbeat_device::Step;

use super::{Client, Prefill, Sequence};
use crate::cache::{Match, PagePool, Prefix, common_length};

/// A sequence waits a step for another to compute a shared prefix only if that saves at least this
/// many tokens, or all that it has left.
const WORTH_WAITING_FOR: usize = 8;

impl Sequence {
    /// Looks its tokens up in the prefix cache, and copies any cached prompt log-probabilities that
    /// it needs. The last token is always computed, for its logits. So is any token whose
    /// successor's log-probability is requested but not cached.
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

    /// Gives the drafter the cached continuation of the prompt, which is often the answer to the
    /// previous keystroke.
    pub fn recall_continuation(&mut self, pool: &PagePool) {
        if let Some(drafter) = &mut self.drafter {
            drafter.continuation =
                pool.continuation(Prefix { salt: &self.salt, tokens: &self.tokens });
        }
    }

    /// Whether `leader` has rows in flight for the tokens that this sequence needs from `position`
    /// on.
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

    /// Releases any pages that it has, and acquires pages for all its tokens. The first `reused`
    /// tokens come from the prefix cache.
    pub fn take_pages(
        &mut self,
        pool: &mut PagePool,
        reused: usize,
        spare: usize,
        step: &mut Step,
    ) -> bool {
        self.release_pages(pool, true);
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

    pub fn release_pages(&mut self, pool: &mut PagePool, keep_cached: bool) {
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
