//! Keeps an output's place in its prediction, and finds the place again after an edit.

use std::sync::Arc;

/// An edit is taken to replace at most this many tokens, and to write at most as many. A match that
/// would end such an edit is near.
const EDIT_TOKENS: usize = 48;
/// A near match is as good as one elsewhere that is longer by this much.
const NEAR_CREDIT: usize = 3;
/// It loses that credit once this many matches have led nowhere.
const FALSE_LEADS: usize = 6;
/// The output is back on its prediction after a near match of this many tokens, or a far one of that.
const NEAR_PROOF: usize = 5;
const FAR_PROOF: usize = 16;
/// How many tokens are expected between two edits, until the output's own edits show otherwise.
const USUAL_RUN: f32 = 800.0;

pub struct Follower {
    prediction: Arc<[u32]>,
    alignment: Option<Alignment>,
    /// The position at which the output last left the prediction, and how many tokens ago that was.
    left_at: usize,
    tokens_since: usize,
    /// How many of its places have been wrong since then.
    false_leads: usize,
    usual_run: f32,
    /// How many tokens of the output have kept to the prediction.
    pub followed: usize,
}

/// The output ends with the same `length` tokens as come before position `next`.
#[derive(Clone, Copy)]
struct Alignment {
    next: usize,
    length: usize,
    is_near: bool,
}

/// Tokens that may come next, since the `length` tokens before them have just come.
pub struct Lead<'a> {
    pub tokens: &'a [u32],
    pub length: usize,
    /// The chance of each, if more is known than that length.
    pub chance: Option<f32>,
}

impl Follower {
    pub fn new(prediction: &Arc<[u32]>) -> Option<Self> {
        (!prediction.is_empty()).then(|| Self {
            prediction: prediction.clone(),
            alignment: Some(Alignment { next: 0, length: 0, is_near: true }),
            left_at: 0,
            tokens_since: 0,
            false_leads: 0,
            usual_run: USUAL_RUN,
            followed: 0,
        })
    }

    /// This must be called after each new token, which is the last of `tokens`.
    pub fn observe(&mut self, tokens: &[u32]) {
        self.tokens_since += 1;
        match &mut self.alignment {
            Some(alignment) if self.prediction.get(alignment.next) == tokens.last() => {
                (alignment.next, alignment.length) = (alignment.next + 1, alignment.length + 1);
                self.followed += usize::from(alignment.is_proven());
                return;
            }
            Some(alignment) if alignment.is_proven() => {
                self.usual_run = (self.usual_run + alignment.length as f32) / 2.0;
                (self.left_at, self.tokens_since, self.false_leads) = (alignment.next, 0, 0);
            }
            Some(_) => self.false_leads += 1,
            None => {}
        }
        self.alignment = self.search(tokens);
    }

    pub fn lead(&self) -> Option<Lead<'_>> {
        let alignment =
            self.alignment.filter(|alignment| alignment.next < self.prediction.len())?;
        let run = self.usual_run.max(alignment.length as f32);
        Some(Lead {
            tokens: &self.prediction[alignment.next..],
            length: self.credit(alignment),
            chance: alignment.is_proven().then(|| 1.0 - run.recip()),
        })
    }

    /// Finds the best match of the end of `tokens`. Among equals it takes the first after the edit.
    fn search(&self, tokens: &[u32]) -> Option<Alignment> {
        let ends = (1..self.prediction.len())
            .filter(|&next| Some(&self.prediction[next - 1]) == tokens.last());
        let places = ends.map(|next| {
            let pairs = self.prediction[..next].iter().rev().zip(tokens.iter().rev());
            let length = pairs.take(FAR_PROOF).take_while(|(one, other)| one == other).count();
            let is_near = self.tokens_since <= EDIT_TOKENS
                && (self.left_at + 1..=self.left_at + EDIT_TOKENS).contains(&next);
            Alignment { next, length, is_near }
        });
        places.max_by_key(|&alignment| {
            (self.credit(alignment), self.left_at.wrapping_sub(alignment.next))
        })
    }

    fn credit(&self, alignment: Alignment) -> usize {
        alignment.length
            + if alignment.is_near && self.false_leads < FALSE_LEADS { NEAR_CREDIT } else { 0 }
    }
}

impl Alignment {
    fn is_proven(self) -> bool {
        self.length >= if self.is_near { NEAR_PROOF } else { FAR_PROOF }
    }
}
