//! N-gram (prompt-lookup) drafting. It proposes the tokens that followed the sequence's last tokens
//! before, either earlier in the sequence or in the answer to the previous keystroke.
//!
//! Every new token is compared with the proposal for it, whether or not that proposal was given a
//! row. Measuring the acceptance rate therefore costs no rows, and rows are spent only on draft
//! tokens that are likely to be accepted.

use std::sync::Arc;

use super::prediction::{PredictionTracker, Proposal};
use super::{MAX_DRAFT, MAX_PREDICTED_DRAFT};
use crate::cache::CachedContinuation;

/// How many earlier occurrences of the last two tokens are considered.
const MAX_CANDIDATES: usize = 16;
/// How many preceding tokens are compared at each occurrence.
const MAX_COMPARED: usize = 40;
/// This separates the passages of the searched text, so that no match runs from one into the next.
/// No model has a token with this id.
const GAP: u32 = u32::MAX;

/// Matches are classed by length. Each entry is a class's minimum length, and the prior probability
/// that such a match continues for one more token. The priors were measured on Python code, and
/// each sequence updates them from its own results.
const CLASSES: [(usize, f32); 7] =
    [(1, 0.22), (2, 0.45), (3, 0.6), (4, 0.7), (6, 0.8), (10, 0.9), (20, 0.95)];
/// The prior counts as this many observations.
const PRIOR_WEIGHT: f32 = 3.0;
/// Each new observation multiplies the weight of the earlier ones in its class by this.
const DECAY: f32 = 0.97;

#[derive(Default)]
pub struct Drafter {
    /// The tokens that followed this prompt's cached prefix when it was last computed.
    pub continuation: CachedContinuation,
    tracker: Option<PredictionTracker>,
    /// The text that is searched: the prompt and then the output. If there is a continuation, it is
    /// placed between them, followed by a second copy of the prompt's end.
    text: Vec<u32>,
    /// These map the hash of one token, or of two, to the latest position after them, or to 0.
    after_token: Vec<u32>,
    after_pair: Vec<u32>,
    /// This maps a position to the previous one whose pair has the same hash, or to 0.
    earlier: Vec<u32>,
    repeat: Option<Repeat>,
    /// For each class, the decayed counts of correct proposals and of all proposals.
    records: [(f32, f32); CLASSES.len()],
}

/// A match: the text's last `length` tokens also occur just before position `next`.
#[derive(Clone, Copy)]
struct Repeat {
    next: usize,
    length: usize,
}

impl Drafter {
    pub fn new(prediction: &Arc<[u32]>) -> Self {
        Self { tracker: PredictionTracker::new(prediction), ..Self::default() }
    }

    /// This must be called after each new token. The first call indexes the prompt, and makes room
    /// for `new_tokens` more.
    pub fn observe(&mut self, tokens: &[u32], new_tokens: usize) {
        let Some((&token, before)) = tokens.split_last() else { return };
        if self.text.is_empty() {
            self.start(before, new_tokens);
        }
        if let Some(tracker) = &mut self.tracker {
            tracker.observe(tokens);
        }
        self.text.push(token);
        for position in self.earlier.len()..self.text.len() {
            let (single, pair) = self.slots(position);
            self.after_token[single] = position as u32;
            self.earlier.push(std::mem::replace(&mut self.after_pair[pair], position as u32));
        }
        let continued = self.repeat.and_then(|Repeat { next, length }| {
            let right = token == self.text[next];
            let (hits, tries) = &mut self.records[class(length)];
            *hits = *hits * DECAY + f32::from(right);
            *tries = *tries * DECAY + 1.0;
            let goes_on = right && self.text[next + 1] != GAP;
            goes_on.then_some(Repeat { next: next + 1, length: length + 1 })
        });
        self.repeat = continued.or_else(|| self.search());
    }

    /// How many tokens of the output have matched its prediction.
    pub fn followed(&self) -> usize {
        self.tracker.as_ref().map_or(0, |tracker| tracker.followed)
    }

    /// Yields draft tokens, each with the probability that it and all those before it are accepted.
    pub fn draft_tokens(&self) -> impl Iterator<Item = (u32, f32)> {
        let repeated = self.repeat.map(|Repeat { next, length }| Proposal {
            tokens: &self.text[next..],
            length,
            chance: None,
        });
        let predicted =
            self.tracker.as_ref().and_then(PredictionTracker::proposal).filter(|proposal| {
                proposal.chance.is_some()
                    || repeated.as_ref().is_none_or(|it| it.length <= proposal.length)
            });
        // A match that runs into the end of the text means that the output is looping, so its
        // tokens are cycled. A prediction must not be cycled, so `GAP` is appended to it.
        let end = predicted.as_ref().map(|_| &GAP);
        predicted.or(repeated).into_iter().flat_map(
            move |Proposal { tokens, length, chance: known }| {
                let tokens = tokens.iter().chain(end).cycle().take_while(|&&token| token != GAP);
                let most = if known.is_some() { MAX_PREDICTED_DRAFT } else { MAX_DRAFT };
                tokens.zip(length..).take(most).scan(1.0, move |chance, (&token, length)| {
                    let (hits, tries) = self.records[class(length)];
                    *chance *= known.unwrap_or(hits / tries);
                    Some((token, *chance))
                })
            },
        )
    }

    fn start(&mut self, prompt: &[u32], new_tokens: usize) {
        let lead_in = |end: usize| &prompt[end.saturating_sub(MAX_COMPARED)..end];
        let CachedContinuation { after, tokens } = &self.continuation;
        self.text = match tokens.is_empty() {
            true => prompt.to_vec(),
            false => {
                [prompt, &[GAP], lead_in(*after), tokens, &[GAP], lead_in(prompt.len())].concat()
            }
        };
        self.text.reserve_exact(new_tokens);
        self.earlier.reserve_exact(self.text.len() + new_tokens);
        self.earlier.push(0);
        let slots = self.earlier.capacity().next_power_of_two().min(1 << 16);
        (self.after_token, self.after_pair) = (vec![0; slots], vec![0; slots]);
        self.records = CLASSES.map(|(_, chance)| (chance * PRIOR_WEIGHT, PRIOR_WEIGHT));
    }

    /// Finds the longest match, and the latest among equally long ones.
    fn search(&self) -> Option<Repeat> {
        let (single, pair) = self.slots(self.text.len());
        let earlier = |&next: &u32| Some(self.earlier[next as usize]);
        std::iter::successors(Some(self.after_pair[pair]), earlier)
            .take_while(|&next| next != 0)
            .take(MAX_CANDIDATES)
            .chain([self.after_token[single]])
            .map(|next| {
                let next = next as usize;
                let pairs = self.text[..next].iter().rev().zip(self.text.iter().rev());
                let length = pairs.take(MAX_COMPARED).take_while(|(a, b)| a == b).count();
                Repeat { next, length }
            })
            .filter(|repeat| repeat.length > 0 && self.text[repeat.next] != GAP)
            .max_by_key(|repeat| (repeat.length, repeat.next))
    }

    /// The hash slots of the one token before `position`, and of the two tokens before it.
    fn slots(&self, position: usize) -> (usize, usize) {
        let slot = |key: u64| {
            let mixed = (key ^ key >> 15).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            (mixed >> 48) as usize & (self.after_pair.len() - 1)
        };
        let last = u64::from(self.text[position - 1]);
        let before = position.checked_sub(2).map_or(GAP, |at| self.text[at]);
        (slot(last), slot(u64::from(before) << 32 | last))
    }
}

fn class(length: usize) -> usize {
    CLASSES.partition_point(|&(shortest, _)| shortest <= length) - 1
}
