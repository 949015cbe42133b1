//! A request's sampling state. It turns the sampling settings and the tokens so far into
//! instructions for picking the next token, and decides when to stop.

mod endings;
mod opening;
mod penalties;
mod stops;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use llguidance::toktrie::SimpleVob;
use opening::Opening;
use penalties::{Penalties, SharedList};
use stops::Stops;
use wingbeat_core::{Error, Finish, Logprobs, MAX_BEAM_WIDTH, ValidRequest, random_bits};
use wingbeat_device::{Draw, Outcome, Override, Pick, Picked, Report, Sample, Step, masked_tokens};

/// Beam search ranks `CANDIDATES_PER_BEAM * width` next tokens for each beam.
const CANDIDATES_PER_BEAM: usize = 2;
const _: () = assert!(CANDIDATES_PER_BEAM * MAX_BEAM_WIDTH <= Report::MAX_TOP);

#[derive(Clone)]
pub struct SamplingState {
    request: Arc<ValidRequest>,
    vocab_size: usize,
    penalties: Penalties,
    /// This is `None` once the opening no longer constrains the output.
    opening: Option<Opening>,
    stops: Arc<Stops>,
    /// The request's top-p, after its decay so far.
    top_p: f32,
}

impl SamplingState {
    pub fn new(request: Arc<ValidRequest>, vocab_size: usize) -> Self {
        Self {
            vocab_size,
            penalties: Penalties::new(request.clone(), vocab_size),
            opening: Opening::new(&request.opening),
            stops: Arc::new(Stops::new(&request)),
            top_p: request.sampling.top_p,
            request,
        }
    }

    /// Whether the host must know the previous token before it can build the next sample.
    pub fn needs_last_token(&self) -> bool {
        self.opening.is_some()
            || self.request.sampling.top_p_decay.is_some()
            || self.penalties.need_last_token()
    }

    /// The tokens with which the output is expected to begin.
    pub fn likely_start(&self) -> &[u32] {
        self.opening.as_ref().map_or(&[], Opening::likely_start)
    }

    /// Applies the request's opening, if any, to `draft_tokens`. See [`opening::constrain_draft`].
    pub fn constrain_draft<G>(&self, draft_tokens: G) -> impl Iterator<Item = (u32, f32)> + use<G>
    where
        G: Iterator<Item = (u32, f32)>,
    {
        opening::constrain_draft(self.opening.clone(), draft_tokens)
    }

    /// Updates the state with one more output token.
    pub fn push(&mut self, token: u32) {
        let sampling = &self.request.sampling;
        if let Some(decay) = &sampling.top_p_decay {
            self.top_p = match decay.reset_token == Some(token) {
                true => sampling.top_p,
                false => (self.top_p * decay.factor).max(decay.floor),
            };
        }
        self.penalties.push(token);
        self.opening.take_if(|opening| opening.push(token) && !opening.is_active());
    }

    /// Adds the sample that picks the token at `position` from `row`. It also adds a sample for the
    /// row of each token in `draft`, exactly as if the draft tokens before it had been generated.
    ///
    /// `tokens` is restored before this returns. It may lack the token before `position`, unless
    /// [`Self::needs_last_token`] is true. Under a grammar, `masks` has one mask for each sample.
    pub fn add_samples(
        &mut self,
        tokens: &mut Vec<u32>,
        draft: &[u32],
        masks: &[SimpleVob],
        position: usize,
        row: usize,
        step: &mut Step,
    ) {
        let mut shared = self.penalties.share(tokens, position, step);
        self.add_sample(tokens, masks.first(), position, row, &mut shared, step);
        if draft.is_empty() {
            return;
        }
        let (known, opening, top_p) = (tokens.len(), self.opening.clone(), self.top_p);
        for (ahead, &draft_token) in (1..).zip(draft) {
            tokens.push(draft_token);
            self.push(draft_token);
            self.add_sample(
                tokens,
                masks.get(ahead),
                position + ahead,
                row + ahead,
                &mut shared,
                step,
            );
        }
        tokens.truncate(known);
        (self.opening, self.top_p) = (opening, top_p);
        draft.iter().for_each(|&draft_token| self.penalties.pop(draft_token));
    }

    /// The finish reason, if the output ends with the last of `tokens`.
    pub fn finish(&self, tokens: &[u32]) -> Option<Finish> {
        self.stops.finish(tokens)
    }

    /// The error to report when the device could not pick any token to follow `tokens`.
    pub fn explain_no_token(&self, tokens: &[u32]) -> Error {
        let position = tokens.len();
        let is_free = self.opening.is_none() && self.request.grammar.is_none();
        if is_free && self.penalties.banned_after(tokens) == self.vocab_size {
            return Error::invalid("bad_words", format!("every token is banned at {position}"));
        }
        not_finite(position)
    }

    fn add_sample(
        &mut self,
        tokens: &[u32],
        mask: Option<&SimpleVob>,
        position: usize,
        row: usize,
        shared: &mut SharedList,
        step: &mut Step,
    ) {
        let first_allowed = step.allowed.len();
        step.allowed.extend_from_slice(mask.map_or(&[], SimpleVob::as_slice));
        if let Some(opening) = &self.opening {
            opening.write_mask(&mut step.allowed);
        }
        self.penalties.renew(shared, tokens, position, step);
        let allowed = masked_tokens(&step.allowed[first_allowed..]);
        let overrides = self.penalties.overrides(shared, tokens, allowed, step);
        let overrides =
            overrides.iter().map(|&adjustment| Override { row: row as u32, adjustment });
        step.overrides.extend(overrides);
        let first_if_input = step.adjustments.len();
        if tokens.len() < position {
            self.penalties.count_unread_token(shared, step);
        }
        let (pick, report) = self.pick(position);
        step.samples.push(Sample {
            row,
            pick,
            repetition_penalty: self.request.sampling.repetition_penalty,
            adjustments: shared.range.clone(),
            if_input: first_if_input..step.adjustments.len(),
            allowed: first_allowed..step.allowed.len(),
            report,
        });
    }

    fn pick(&self, position: usize) -> (Pick, Option<Report>) {
        let sampling = &self.request.sampling;
        if let Some(search) = &self.request.beam_search {
            let temperature = if sampling.temperature > 0.0 { sampling.temperature } else { 1.0 };
            let top = CANDIDATES_PER_BEAM * search.width;
            return (Pick::Best, Some(Report { top, adjusted_at: Some(temperature) }));
        }
        let report = self.request.logprobs.map(|top| Report { top, adjusted_at: None });
        if sampling.temperature == 0.0 || sampling.top_k == 1 || self.top_p == 0.0 {
            return (Pick::Best, report);
        }
        let draw = Draw {
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: self.top_p,
            min_p: sampling.min_p,
            random_bits: random_bits(sampling.seed, position),
        };
        (Pick::Draw(draw), report)
    }
}

pub fn logprobs(pick: &Picked, outcome: &Outcome) -> Logprobs {
    Logprobs { chosen: pick.logprob, top: outcome.top[pick.top.clone()].to_vec() }
}

pub fn not_finite(position: usize) -> Error {
    Error::Internal(format!(
        "the model's logits for position {position} are not finite; \
         if it runs in f16, its values may overflow: try dtype bf16 or f32"
    ))
}
