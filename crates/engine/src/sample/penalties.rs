//! Penalties, logit biases and bans: a request's adjustments to the logits of individual tokens.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use wingbeat_core::{Request, ValidRequest};
use wingbeat_device::{Adjustment, Step};

use super::endings::Endings;

/// This is updated incrementally with each token, so that no step has to reread the context.
#[derive(Clone)]
pub struct Penalties {
    request: Arc<ValidRequest>,
    bans: Arc<Bans>,
    /// One entry for each token that is penalised or biased, or may be banned. Only the bans that
    /// hold at every position are applied here.
    adjustments: Vec<Adjustment>,
    /// The counts and settings from which each entry of `adjustments` is computed.
    uses: Vec<Uses>,
    /// Each token's index in `adjustments` and `uses`.
    entries: HashMap<u32, usize>,
    /// A buffer for one row's overrides. It is reused so that a step allocates nothing.
    overrides: Vec<Adjustment>,
}

/// The copy of a sequence's adjustments in a step. All of the sequence's samples in that step share
/// it, and differ from it only by their overrides.
pub struct SharedList {
    /// The copy's range in `Step::adjustments`. It has the same order as `Penalties::adjustments`.
    pub range: Range<usize>,
    /// The sequence's length when the copy was made.
    counted: usize,
    bans_end_tokens: bool,
}

/// The bans that hold only at some positions.
#[derive(Default)]
struct Bans {
    /// Maps each multi-token bad word, without its last token, to that last token's entry.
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
            overrides: Vec::new(),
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

    /// Builds the index of bans, and creates an entry for each token that may be banned.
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

    /// Undoes a `push` of this token.
    pub fn pop(&mut self, token: u32) {
        if self.count_output() {
            self.update(token, |uses| uses.in_output -= 1);
        }
    }

    /// Copies the adjustments for the token at `position` into the step. Bans from multi-token bad
    /// words are left to [`Self::overrides`].
    pub fn share(&self, tokens: &[u32], position: usize, step: &mut Step) -> SharedList {
        let (first, bans_end_tokens) = (step.adjustments.len(), self.is_too_short(position));
        step.adjustments.extend_from_slice(&self.adjustments);
        for &entry in self.banned_end_tokens(position) {
            step.adjustments[first + entry].add = f32::NEG_INFINITY;
        }
        SharedList { range: first..step.adjustments.len(), counted: tokens.len(), bans_end_tokens }
    }

    /// Starts a new shared list once `min_tokens` is reached. Lifting the bans with overrides
    /// instead could take thousands of them for each row, one for each end token.
    pub fn renew(&self, shared: &mut SharedList, tokens: &[u32], position: usize, step: &mut Step) {
        if shared.bans_end_tokens && !self.is_too_short(position) {
            *shared = self.share(tokens, position, step);
        }
    }

    /// The adjustments after `tokens` that differ from the shared list, sorted by token. If every
    /// token in `allowed` is banned, those bans are lifted.
    pub fn overrides(
        &mut self,
        shared: &SharedList,
        tokens: &[u32],
        allowed: impl Iterator<Item = u32> + Clone,
        step: &Step,
    ) -> &[Adjustment] {
        let mut overrides = std::mem::take(&mut self.overrides);
        overrides.clear();
        let ban = |entry: usize| Adjustment { add: f32::NEG_INFINITY, ..self.adjustments[entry] };
        overrides.extend(self.bans.bad_words.of(tokens).map(|&entry| ban(entry)));
        // This overrides the ban on a drafted end token. That is harmless, because such a draft
        // token is rejected and the rows after it are discarded.
        let draft_tokens = tokens[shared.counted..].iter().filter(|_| self.count_output());
        overrides.extend(draft_tokens.map(|token| self.adjustments[self.entries[token]]));
        // Bans sort first, so deduplication keeps a token's ban over its other entries.
        overrides.sort_unstable_by(|a, b| a.token.cmp(&b.token).then(a.add.total_cmp(&b.add)));
        overrides.dedup_by_key(|each| each.token);

        let is_banned = |token| {
            let own = overrides.binary_search_by_key(&token, |each| each.token).ok();
            let listed = || step.adjustments[shared.range.clone()].get(*self.entries.get(&token)?);
            own.map(|at| &overrides[at]).or_else(listed).is_some_and(|each| each.add.is_infinite())
        };
        if allowed.clone().next().is_some() && allowed.clone().all(is_banned) {
            // Only the allowed tokens can be picked, so the other overrides are not needed.
            overrides.clear();
            overrides.extend(allowed.map(|token| {
                self.adjustment(token, Uses { banned: false, ..self.uses[self.entries[&token]] })
            }));
        }
        self.overrides = overrides;
        &self.overrides
    }

    /// Appends a sample's `if_input` list, for use when the row's input token is still on the
    /// device. It gives the adjustment that each token would have if it were that input. The last
    /// entry is the default. Tokens whose adjustment would equal it, such as those that occur only
    /// in the prompt, are omitted.
    pub fn count_unread_token(&self, shared: &SharedList, step: &mut Step) {
        if !self.count_output() {
            return;
        }
        let once_more = |token, uses: Uses| {
            self.adjustment(token, Uses { in_output: uses.in_output + 1, ..uses })
        };
        let other = once_more(Adjustment::OTHER, Uses::default());
        for (at, &uses) in shared.range.clone().zip(&self.uses) {
            let now = step.adjustments[at];
            let then = if now.add == f32::NEG_INFINITY { now } else { once_more(now.token, uses) };
            if then.add.to_bits() != other.add.to_bits() {
                step.adjustments.push(then);
            }
        }
        step.adjustments.push(other);
    }

    /// How many different tokens may not follow `tokens`.
    pub fn banned_after(&self, tokens: &[u32]) -> usize {
        let mut adjustments = self.adjustments.clone();
        let end_tokens = self.banned_end_tokens(tokens.len());
        for &entry in end_tokens.iter().chain(self.bans.bad_words.of(tokens)) {
            adjustments[entry].add = f32::NEG_INFINITY;
        }
        adjustments.iter().filter(|each| each.add == f32::NEG_INFINITY).count()
    }

    fn is_too_short(&self, position: usize) -> bool {
        position - self.request.prompt.len() < self.request.min_tokens
    }

    fn banned_end_tokens(&self, position: usize) -> &[usize] {
        if self.is_too_short(position) { &self.bans.end_tokens } else { &[] }
    }

    /// Whether any penalty depends on the output.
    fn count_output(&self) -> bool {
        let sampling = &self.request.sampling;
        sampling.repetition_penalty != 1.0
            || sampling.presence_penalty != 0.0
            || sampling.frequency_penalty != 0.0
    }

    /// Changes a token's counts and returns its entry. The adjustment is recomputed from scratch,
    /// so that `pop` restores it bit for bit.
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
