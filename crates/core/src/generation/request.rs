use std::ops::Deref;
use std::sync::Arc;

use super::sampling::within;
use super::{Error, Grammar, MAX_GRAMMAR_BYTES, Sampling};

/// The most alternatives that a request may ask for at each position.
pub const MAX_TOP_LOGPROBS: usize = 20;
pub const MAX_BEAM_WIDTH: usize = 64;
/// The most tokens in one request's stop words, and again in its bad words.
pub const MAX_WORD_LIST_TOKENS: usize = 16_384;
/// This leaves room for a client's longest list, plus the model's own end tokens and markers.
const MAX_END_TOKENS: usize = 2 * MAX_WORD_LIST_TOKENS;
pub const MAX_BIAS_ENTRIES: usize = 4_096;
pub const MAX_TRANSITIONS: usize = 1 << 20;
pub const MAX_SALT_BYTES: usize = 1_024;
pub const MAX_PREDICTION_TOKENS: usize = 16_384;

/// Editor suggestions are shorter than this. A longer output loses its editor priority, since
/// nobody waits for it while typing.
pub const SUGGESTION_TOKENS: usize = 256;

/// One sequence to generate, as the HTTP server or the Triton backend has built it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// The sequences of one client request (for example with `n` > 1) share this allocation.
    pub prompt: Arc<[u32]>,
    /// The most new tokens. With 0 only the prompt is computed, to score it or to warm the cache.
    pub max_tokens: usize,
    /// End tokens are banned until this many tokens have been generated. Stop words still apply.
    pub min_tokens: usize,
    pub sampling: Sampling,
    /// This list is complete. The engine adds none of the model's own end tokens.
    pub end_tokens: Vec<u32>,
    /// After each new token, these are matched against the tail of the prompt and output.
    pub stop_words: Vec<Vec<u32>>,
    /// A word's last token is banned whenever the prompt and output end with its other tokens.
    pub bad_words: Vec<Vec<u32>>,
    /// This asks for each new token's log-probability, with this many alternatives.
    pub logprobs: Option<usize>,
    /// This asks the same for the prompt's tokens.
    pub prompt_logprobs: Option<usize>,
    /// A state machine that constrains how the output begins, used for token healing. The output
    /// starts in state 0, and each token must follow a transition from the current state. Reaching
    /// a state with no transitions ends the constraint. If every allowed token is banned, the bans
    /// are lifted. The first transition listed from each state is used as a draft token.
    pub opening: Vec<Transition>,
    /// Like `opening`, this takes precedence over bans. Once the grammar is complete, only the
    /// model's end tokens may follow.
    pub grammar: Option<Grammar>,
    /// The client's approximate prediction of the output. It is a source of draft tokens, and never
    /// changes an answer.
    pub prediction: Arc<[u32]>,
    pub beam_search: Option<BeamSearch>,
    /// Requests share cached prefixes only if their salts are equal.
    pub cache_salt: Vec<u8>,
    pub priority: Priority,
}

/// A hint to the scheduler. It never changes an answer, and never makes a request fail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Priority {
    /// Whether a person is waiting for it in an editor. The server decides this; the engine only
    /// lowers the priority of an output that grows longer than a suggestion.
    pub is_editor: bool,
    /// Lower levels are served first.
    pub level: u32,
    /// The sequences of one client request share a nonzero value here.
    pub group: u64,
    /// All requests from one user share a nonzero value here. Without a user, the requests from one
    /// address do.
    pub sender: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transition {
    pub from: u32,
    pub token: u32,
    pub to: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BeamSearch {
    pub width: usize,
    /// A beam's score is `logprob / length.powf(length_penalty)`. The length includes the prompt.
    pub length_penalty: f32,
    /// A candidate's rank among its parent's candidates is multiplied by this and added to
    /// its score.
    pub diversity_rate: f32,
}

/// The model's limits, which requests are validated against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub vocab_size: usize,
    /// The most prompt and new tokens together.
    pub context_length: usize,
}

/// A request that the engine can trust.
#[derive(Clone, Debug, PartialEq)]
pub struct ValidRequest(Request);

impl Deref for ValidRequest {
    type Target = Request;

    fn deref(&self) -> &Request {
        &self.0
    }
}

impl ValidRequest {
    /// Replaces the request's grammar, if it has one, with the result of `compile`.
    pub fn compile_grammar(
        &mut self,
        compile: impl FnOnce(Grammar) -> Result<Grammar, Error>,
    ) -> Result<(), Error> {
        self.0.grammar = self.0.grammar.clone().map(compile).transpose()?;
        Ok(())
    }
}

impl Request {
    pub fn validate(mut self, bounds: Bounds) -> Result<ValidRequest, Error> {
        self.stop_words.retain(|word| !word.is_empty());
        self.bad_words.retain(|word| !word.is_empty());
        self.check_length(bounds.context_length)?;
        self.check_sizes()?;
        self.check_tokens(bounds.vocab_size)?;
        self.sampling.validate()?;
        if self.grammar.is_some() && (self.beam_search.is_some() || !self.opening.is_empty()) {
            return Err(Error::invalid("grammar", "cannot be used with beams or an opening"));
        }
        if let Some(search) = &self.beam_search {
            if !(1..=MAX_BEAM_WIDTH).contains(&search.width) {
                let problem = format!("must be from 1 to {MAX_BEAM_WIDTH}, not {}", search.width);
                return Err(Error::invalid("beam_width", problem));
            }
            within("length_penalty", search.length_penalty, -10.0, 10.0)?;
            within("diversity_rate", search.diversity_rate, -1e4, 1e4)?;
        }
        Ok(ValidRequest(self))
    }

    fn check_length(&self, context_length: usize) -> Result<(), Error> {
        let (prompt, new) = (self.prompt.len(), self.max_tokens);
        if prompt == 0 {
            return Err(Error::invalid("prompt", "must hold at least one token"));
        }
        if prompt.saturating_add(new) > context_length {
            let (field, why) = match prompt >= context_length {
                true => ("prompt", format!("the prompt has {prompt}")),
                false => ("max_tokens", format!("the prompt has {prompt} and asks for {new} more")),
            };
            return Err(Error::context_full(field, context_length, &why));
        }
        Ok(())
    }

    fn check_sizes(&self) -> Result<(), Error> {
        let total = |words: &[Vec<u32>]| words.iter().map(Vec::len).sum();
        let grammar_bytes = self.grammar.as_ref().map_or(0, |grammar| grammar.source.len());
        let sizes = [
            ("logprobs", self.logprobs.unwrap_or(0), MAX_TOP_LOGPROBS, "alternatives"),
            (
                "prompt_logprobs",
                self.prompt_logprobs.unwrap_or(0),
                MAX_TOP_LOGPROBS,
                "alternatives",
            ),
            ("end_tokens", self.end_tokens.len(), MAX_END_TOKENS, "tokens"),
            ("stop_words", total(&self.stop_words), MAX_WORD_LIST_TOKENS, "tokens"),
            ("bad_words", total(&self.bad_words), MAX_WORD_LIST_TOKENS, "tokens"),
            ("logit_bias", self.sampling.logit_bias.len(), MAX_BIAS_ENTRIES, "entries"),
            ("opening", self.opening.len(), MAX_TRANSITIONS, "transitions"),
            ("grammar", grammar_bytes, MAX_GRAMMAR_BYTES, "bytes"),
            ("prediction", self.prediction.len(), MAX_PREDICTION_TOKENS, "tokens"),
            ("cache_salt", self.cache_salt.len(), MAX_SALT_BYTES, "bytes"),
        ];
        match sizes.into_iter().find(|&(_, size, limit, _)| size > limit) {
            Some((field, size, limit, unit)) => {
                Err(Error::invalid(field, format!("{size} {unit} exceed the limit of {limit}")))
            }
            None => Ok(()),
        }
    }

    /// End tokens and stop words are not checked: they are only compared, so any id is safe.
    fn check_tokens(&self, vocab_size: usize) -> Result<(), Error> {
        let check = |field, highest: Option<u32>| match highest {
            Some(id) if id as usize >= vocab_size => Err(Error::invalid(
                field,
                format!("token id {id} is outside the vocabulary of {vocab_size}"),
            )),
            _ => Ok(()),
        };
        check("prompt", self.prompt.iter().copied().max())?;
        check("prediction", self.prediction.iter().copied().max())?;
        check("bad_words", self.bad_words.iter().flatten().copied().max())?;
        check("logit_bias", self.sampling.logit_bias.iter().map(|&(id, _)| id).max())?;
        check("opening", self.opening.iter().map(|edge| edge.token).max())
    }
}
