//! Penalties, biases and bans: what a request does to single tokens' logits.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::endings::Endings;
use crate::device::{Adjustment, Step};
use crate::generation::{Request, ValidRequest};

/// It is kept up to date token by token, so that no step rereads the context.
#[derive(Clone)]
pub struct Penalties {
    request: Arc<ValidRequest>,
    bans: Arc<Bans>,
    /// There is an entry for each token that is penalised or biased, or may be banned. It applies
    /// only the bans that hold at every position.
    adjustments: Vec<Adjustment>,
    /// What each entry of `adjustments` was worked out from.
    uses: Vec<Uses>,
    /// Each token's index in `adjustments` and `uses`.
    entries: HashMap<u32, usize>,
}

/// The bans that hold only at some positions.
#[derive(Default)]
struct Bans {
    /// Each bad word of several tokens is listed without its last token, with that token's entry.
    bad_words: Endings<usize>,
    /// The entries of the tokens that `min_tokens` bans.
    end_tokens: Vec<usize>,
}

#[derive(Clone, Copy, Default)]
struct Uses {
    bias: f32,
    in_prompt: bool,
    in_output: u32,
    /// Whether the token is a bad word by itself.
    banned: bool,
}

impl Penalties {
    pub fn new(request: Arc<ValidRequest>, vocab_size: usize) -> Self {
        let mut penalties = Self {
            request: request.clone(),
            bans: Arc::default(),
            adjustments: Vec::new(),
            uses: Vec::new(),
            entries: HashMap::new(),
        };
        let sampling = &request.sampling;
        for &(token, bias) in &sampling.logit_bias {
            penalties.update(token, |uses| uses.bias += bias);
        }
        if sampling.repetition_penalty != 1.0
            || (sampling.presence_counts_prompt && sampling.presence_penalty != 0.0)
        {
            for &token in request.prompt.iter() {
                penalties.update(token, |uses| uses.in_prompt = true);
            }
        }
        penalties.bans = Arc::new(penalties.index_bans(&request, vocab_size));
        penalties
    }

    /// It also gives an entry to each token that may be banned.
    fn index_bans(&mut self, request: &Request, vocab_size: usize) -> Bans {
        let mut bad_words = Vec::new();
        for (&last, start) in request.bad_words.iter().filter_map(|word| word.split_last()) {
            let entry = self.update(last, |uses| uses.banned |= start.is_empty());
            bad_words.extend((!start.is_empty()).then_some((start, entry)));
        }
        let may_ban = |&&token: &&u32| request.min_tokens > 0 && (token as usize) < vocab_size;
        let end_tokens = request.end_tokens.iter().filter(may_ban);
        Bans {
            bad_words: Endings::new(bad_words.into_iter()),
            end_tokens: end_tokens.map(|&token| self.update(token, |_| {})).collect(),
        }
    }

    /// Whether a ban depends on the last token.
    pub fn need_last_token(&self) -> bool {
        !self.bans.bad_words.is_empty()
    }

    /// Counts one more token of output.
    pub fn push(&mut self, token: u32) {
        if self.count_output() {
            self.update(token, |uses| uses.in_output += 1);
        }
    }

    /// Takes back a token that was pushed.
    pub fn pop(&mut self, token: u32) {
        if self.count_output() {
            self.update(token, |uses| uses.in_output -= 1);
        }
    }

    /// Adds the adjustments for the token at `position` to the step, and returns their ranges for
    /// a sample's `adjustments` and `if_input`. If all of `allowed` are banned, none of them is.
    pub fn add_to_step(
        &self,
        tokens: &[u32],
        position: usize,
        allowed: impl Iterator<Item = u32> + Clone,
        step: &mut Step,
    ) -> (Range<usize>, Range<usize>) {
        let first = step.adjustments.len();
        step.adjustments.extend_from_slice(&self.adjustments);
        let adjustments = &mut step.adjustments[first..];
        self.ban(tokens, position, adjustments);
        let banned = |token| {
            self.entries.get(&token).is_some_and(|&entry| adjustments[entry].add.is_infinite())
        };
        if allowed.clone().all(banned) {
            for token in allowed {
                let entry = self.entries[&token];
                adjustments[entry] =
                    self.adjustment(token, Uses { banned: false, ..self.uses[entry] });
            }
        }
        let listed = step.adjustments.len();
        if tokens.len() < position && self.count_output() {
            self.count_unread_token(first, step);
        }
        (first..listed, listed..step.adjustments.len())
    }

    /// How many different tokens may not follow `tokens`.
    pub fn banned_after(&self, tokens: &[u32]) -> usize {
        let mut adjustments = self.adjustments.clone();
        self.ban(tokens, tokens.len(), &mut adjustments);
        adjustments.iter().filter(|each| each.add == f32::NEG_INFINITY).count()
    }

    /// Appends what each adjustment from `first` on becomes if its token is the one not yet read.
    fn count_unread_token(&self, first: usize, step: &mut Step) {
        let once_more = |token, uses: Uses| {
            self.adjustment(token, Uses { in_output: uses.in_output + 1, ..uses })
        };
        for (entry, &uses) in self.uses.iter().enumerate() {
            let now = step.adjustments[first + entry];
            let is_banned = now.add == f32::NEG_INFINITY;
            step.adjustments.push(if is_banned { now } else { once_more(now.token, uses) });
        }
        step.adjustments.push(once_more(Adjustment::OTHER, Uses::default()));
    }

    /// Adds to a copy of `self.adjustments` the bans that hold only at `position`.
    fn ban(&self, tokens: &[u32], position: usize, adjustments: &mut [Adjustment]) {
        let too_short = position - self.request.prompt.len() < self.request.min_tokens;
        let end_tokens = if too_short { &self.bans.end_tokens[..] } else { &[] };
        for &entry in end_tokens.iter().chain(self.bans.bad_words.of(tokens)) {
            adjustments[entry].add = f32::NEG_INFINITY;
        }
    }

    /// Whether any penalty depends on the output.
    fn count_output(&self) -> bool {
        let sampling = &self.request.sampling;
        sampling.repetition_penalty != 1.0
            || sampling.presence_penalty != 0.0
            || sampling.frequency_penalty != 0.0
    }

    /// Changes a token's uses and returns its entry. The adjustment is worked out afresh, so that
    /// taking a token back restores it to the bit.
    fn update(&mut self, token: u32, change: impl FnOnce(&mut Uses)) -> usize {
        let entry = *self.entries.entry(token).or_insert_with(|| {
            self.adjustments.push(Adjustment { token, repeated: false, add: 0.0 });
            self.uses.push(Uses::default());
            self.uses.len() - 1
        });
        change(&mut self.uses[entry]);
        self.adjustments[entry] = self.adjustment(token, self.uses[entry]);
        entry
    }

    fn adjustment(&self, token: u32, uses: Uses) -> Adjustment {
        let Uses { bias, in_prompt, in_output, banned } = uses;
        let sampling = &self.request.sampling;
        let present = in_output > 0 || (in_prompt && sampling.presence_counts_prompt);
        let presence = if present { sampling.presence_penalty } else { 0.0 };
        let add = bias - presence - sampling.frequency_penalty * in_output as f32;
        Adjustment {
            token,
            repeated: in_prompt || in_output > 0,
            add: if banned { f32::NEG_INFINITY } else { add },
        }
    }
}
