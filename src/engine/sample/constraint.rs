//! What limits the tokens of an output: a healed cursor's opening, or a grammar.

use super::opening::Opening;
use crate::generation::{Error, Request};

pub trait Constraint: Send {
    /// Whether it still limits the next token.
    fn is_active(&self) -> bool;

    /// Appends the mask of the tokens that may come next.
    fn write_mask(&mut self, masks: &mut Vec<u32>);

    /// Returns whether the token could come next. If not, the constraint is of no further use.
    fn push(&mut self, token: u32) -> bool;

    /// Some of the next tokens, if there is no choice in them.
    fn forced(&mut self) -> Vec<u32>;

    /// The tokens with which the output is expected to begin.
    fn likely_start(&self) -> &[u32] {
        &[]
    }

    /// Why no token may come next, if that is so.
    fn failure(&self) -> Option<Error> {
        None
    }

    fn snapshot(&self) -> Box<dyn Constraint>;
}

impl Clone for Box<dyn Constraint> {
    fn clone(&self) -> Self {
        self.snapshot()
    }
}

pub fn of(request: &Request) -> Option<Box<dyn Constraint>> {
    let constraint: Box<dyn Constraint> = match &request.grammar {
        Some(grammar) => Box::new(grammar.matcher()),
        None => Box::new(Opening::new(&request.opening)),
    };
    constraint.is_active().then_some(constraint)
}

/// Makes a draft of `guesses`, each of which comes with its chance. Forced tokens take their place,
/// and are certain. The guesses are given up at the first that is wrong or is not allowed.
pub fn steer(
    mut constraint: Option<Box<dyn Constraint>>,
    guesses: impl Iterator<Item = (u32, f32)>,
) -> impl Iterator<Item = (u32, f32)> {
    let (mut guesses, mut forced) = (Some(guesses), Vec::new().into_iter());
    let mut chance = 1.0;
    std::iter::from_fn(move || {
        let guess = guesses.as_mut().and_then(Iterator::next);
        let Some(constraint) = &mut constraint else { return guess };
        if forced.len() == 0 {
            forced = constraint.forced().into_iter();
        }
        let token;
        (token, chance) = forced.next().map(|token| (token, chance)).or(guess)?;
        guesses.take_if(|_| guess.is_none_or(|(guess, _)| guess != token));
        constraint.push(token).then_some((token, chance))
    })
    .fuse()
}
