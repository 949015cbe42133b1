//! Keeps an output aligned with its prediction, and realigns it after an edit, which is a place
//! where the two differ.

use std::sync::Arc;

/// An edit is assumed to remove at most this many tokens, and to insert at most as many. A match
/// that could be the end of such an edit is called near.
const EDIT_TOKENS: usize = 48;
/// A near match ranks equal with a far match that is this many tokens longer.
const NEAR_BONUS: usize = 3;
/// Near matches lose that bonus after this many alignments have turned out wrong.
const MAX_WRONG_ALIGNMENTS: usize = 6;
/// An alignment is confirmed once this many tokens match, for a near and for a far match.
const NEAR_CONFIRMATION: usize = 5;
const FAR_CONFIRMATION: usize = 16;
/// The initial estimate of the number of tokens between two edits. The output's own edits update
/// it.
const USUAL_RUN: f32 = 800.0;

pub struct PredictionTracker {
    prediction: Arc<[u32]>,
    alignment: Option<Alignment>,
    /// The position in the prediction where the output last diverged, and how many tokens ago that
    /// was.
    diverged_at: usize,
    tokens_since: usize,
    /// How many unconfirmed alignments have turned out wrong since then.
    wrong_alignments: usize,
    usual_run: f32,
    /// How many tokens of the output have matched the prediction under a confirmed alignment.
    pub followed: usize,
}

/// The output's last `length` tokens also occur in the prediction just before position `next`.
#[derive(Clone, Copy)]
struct Alignment {
    next: usize,
    length: usize,
    is_near: bool,
}

/// Tokens that may come next, because they followed a match of `length` tokens.
pub struct Proposal<'a> {
    pub tokens: &'a [u32],
    pub length: usize,
    /// The acceptance probability of each token, if there is a better estimate than `length` gives.
    pub chance: Option<f32>,
}

impl PredictionTracker {
    pub fn new(prediction: &Arc<[u32]>) -> Option<Self> {
        (!prediction.is_empty()).then(|| Self {
            prediction: prediction.clone(),
            alignment: Some(Alignment { next: 0, length: 0, is_near: true }),
            diverged_at: 0,
            tokens_since: 0,
            wrong_alignments: 0,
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
                self.followed += usize::from(alignment.is_confirmed());
                return;
            }
            Some(alignment) if alignment.is_confirmed() => {
                self.usual_run = (self.usual_run + alignment.length as f32) / 2.0;
                (self.diverged_at, self.tokens_since, self.wrong_alignments) =
                    (alignment.next, 0, 0);
            }
            Some(_) => self.wrong_alignments += 1,
            None => {}
        }
        self.alignment = self.search(tokens);
    }

    pub fn proposal(&self) -> Option<Proposal<'_>> {
        let alignment =
            self.alignment.filter(|alignment| alignment.next < self.prediction.len())?;
        let run = self.usual_run.max(alignment.length as f32);
        Some(Proposal {
            tokens: &self.prediction[alignment.next..],
            length: self.score(alignment),
            chance: alignment.is_confirmed().then(|| 1.0 - run.recip()),
        })
    }

    /// Finds the best match for the end of `tokens`. Ties go to the first match after the edit.
    fn search(&self, tokens: &[u32]) -> Option<Alignment> {
        let ends = (1..self.prediction.len())
            .filter(|&next| Some(&self.prediction[next - 1]) == tokens.last());
        let places = ends.map(|next| {
            let pairs = self.prediction[..next].iter().rev().zip(tokens.iter().rev());
            let length =
                pairs.take(FAR_CONFIRMATION).take_while(|(one, other)| one == other).count();
            let is_near = self.tokens_since <= EDIT_TOKENS
                && (self.diverged_at + 1..=self.diverged_at + EDIT_TOKENS).contains(&next);
            Alignment { next, length, is_near }
        });
        places.max_by_key(|&alignment| {
            (self.score(alignment), self.diverged_at.wrapping_sub(alignment.next))
        })
    }

    fn score(&self, alignment: Alignment) -> usize {
        alignment.length
            + if alignment.is_near && self.wrong_alignments < MAX_WRONG_ALIGNMENTS {
                NEAR_BONUS
            } else {
                0
            }
    }
}

impl Alignment {
    fn is_confirmed(self) -> bool {
        self.length >= if self.is_near { NEAR_CONFIRMATION } else { FAR_CONFIRMATION }
    }
}
