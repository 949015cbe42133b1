//! Applies a step's outcome to a sequence: accepts tokens, publishes pages to the prefix cache, and
//! sends an event to the client.

use std::sync::{Arc, Mutex};

use wingbeat_core::{Event, Finish};
use wingbeat_device::{Outcome, Picked};
use wingbeat_system::sync::lock;

use super::beams::Search;
use super::{Client, InFlight, Sequence};
use crate::cache::{PagePool, Prefix};
use crate::output::prompt_scores::PromptScores;
use crate::sample::logprobs;

/// The totals from committing one step.
#[derive(Default)]
pub struct CommitResult {
    pub drafted: usize,
    pub accepted: usize,
    /// The beams to schedule for the next round.
    pub beams: Vec<Sequence>,
}

impl Sequence {
    /// Applies the outcome of the sequence's rows in step `number`, if it has any.
    pub fn commit(
        &mut self,
        number: u64,
        outcome: &Outcome,
        pool: &mut PagePool,
        out: &mut CommitResult,
    ) {
        if self.in_flight.front().is_none_or(|rows| rows.step != number) {
            return;
        }
        let Some(InFlight { end, scored, picked, .. }) = self.in_flight.pop_front() else { return };
        self.written = end;
        let mut event = Event::default();
        if let Some(prefill) = &mut self.prefill {
            prefill.reached = prefill.reached.max(end);
            if let Some(scores) = &mut prefill.scores
                && let Err(error) = scores.read(scored, outcome)
            {
                return self.end(Err(error));
            }
        }
        let picks = &outcome.picks[picked];
        let has_result = end >= self.tokens.len();
        if has_result && !self.is_beam() {
            self.accept(picks, outcome, &mut event, out);
        }
        let scores = self.prefill.as_ref().and_then(|prefill| prefill.scores.as_ref());
        let written = Prefix { salt: &self.salt, tokens: &self.tokens[..self.written] };
        pool.publish(&mut self.table, written, scores.map_or(&[], PromptScores::known));
        if !has_result {
            return;
        }
        if let Some(prefill) = self.prefill.take() {
            self.with_reply(|reply| reply.prompt_done(end, prefill.cached));
            event.prompt_logprobs =
                prefill.scores.map(PromptScores::into_known).unwrap_or_default();
        }
        match &mut self.client {
            Client::Direct(reply) => {
                self.done = event.end.is_some();
                reply.send(event);
            }
            Client::Beam(search, index) => {
                let (search, index) = (search.clone(), *index);
                lock(&search).prompt_logprobs.append(&mut event.prompt_logprobs);
                self.report_beam(&search, index, picks.first(), outcome, out);
            }
        }
    }

    /// Verifies the draft. It accepts picked tokens up to and including the first that differs from
    /// its draft token.
    fn accept(
        &mut self,
        picks: &[Picked],
        outcome: &Outcome,
        event: &mut Event,
        out: &mut CommitResult,
    ) {
        let reserved = self.reserved_output();
        event.end = picks.is_empty().then_some(Ok(Finish::Length));
        for (index, pick) in picks.iter().enumerate() {
            let Some(token) = pick.token else {
                event.end = Some(Err(self.sampling.explain_no_token(&self.tokens)));
                break;
            };
            self.tokens.to_mut().push(token);
            self.sampling.push(token);
            event.tokens.push(token);
            event.logprobs.extend(self.request.logprobs.map(|_| logprobs(pick, outcome)));
            event.end = self.sampling.finish(&self.tokens).map(Ok);
            let is_accepted = self.draft.get(index) == Some(&token);
            if is_accepted {
                self.written += 1;
                self.scheduled += 1;
                out.accepted += 1;
            }
            if let (Some(drafter), None) = (&mut self.drafter, &event.end) {
                drafter.observe(&self.tokens, reserved);
            }
            if !is_accepted || event.end.is_some() {
                break;
            }
        }
        out.drafted += self.draft.len();
        self.draft.clear();
    }

    fn report_beam(
        &mut self,
        search: &Arc<Mutex<Search>>,
        index: usize,
        pick: Option<&Picked>,
        outcome: &Outcome,
        out: &mut CommitResult,
    ) {
        self.done = true;
        match pick {
            None => lock(search).answer_empty(),
            Some(Picked { token: None, .. }) => {
                self.end(Err(self.sampling.explain_no_token(&self.tokens)));
            }
            Some(pick) => {
                let next = lock(search).report(index, &outcome.top[pick.top.clone()]);
                out.beams.extend(next.into_iter().map(|(i, beam)| self.next_beam(search, i, beam)));
            }
        }
    }
}
