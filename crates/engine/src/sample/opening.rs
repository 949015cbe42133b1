//! Constrains the first tokens of an output to those that the request's `opening` allows. Token
//! healing uses this to make the model regenerate the text that was removed from the prompt's end.

use std::sync::Arc;

use wingbeat_core::Transition;
use wingbeat_device::write_mask;

use crate::draft::MAX_DRAFT;

/// A state machine over tokens. Cloning is cheap, since clones share the transitions.
#[derive(Clone)]
pub struct Opening {
    machine: Arc<Machine>,
    /// This is `None` once the output is unconstrained.
    state: Option<u32>,
}

struct Machine {
    /// These are sorted by state, and then by token.
    transitions: Vec<Transition>,
    likely_tokens: Vec<u32>,
}

impl Opening {
    /// Returns `None` if the output is unconstrained from the start.
    pub fn new(opening: &[Transition]) -> Option<Self> {
        let mut transitions = opening.to_vec();
        transitions.sort_by_key(|edge| (edge.from, edge.token));
        transitions.dedup_by_key(|edge| (edge.from, edge.token));
        let first_from = |state| opening.iter().find(|edge| edge.from == state);
        let likely = std::iter::successors(first_from(0), |edge| first_from(edge.to));
        let likely_tokens = likely.map(|edge| edge.token).take(MAX_DRAFT).collect();
        let machine = Arc::new(Machine { transitions, likely_tokens });
        let mut opening = Self { machine, state: None };
        opening.enter(0);
        opening.is_active().then_some(opening)
    }

    fn enter(&mut self, state: u32) {
        self.state = Some(state);
        if self.edges().is_empty() {
            self.state = None;
        }
    }

    /// The transitions that leave the present state.
    fn edges(&self) -> &[Transition] {
        let Some(state) = self.state else { return &[] };
        let all = &self.machine.transitions;
        let rest = &all[all.partition_point(|edge| edge.from < state)..];
        &rest[..rest.partition_point(|edge| edge.from == state)]
    }

    /// Whether it still limits the next token.
    pub fn is_active(&self) -> bool {
        self.state.is_some()
    }

    /// Appends the mask of the tokens that may come next.
    pub fn write_mask(&self, masks: &mut Vec<u32>) {
        write_mask(self.edges().iter().map(|edge| edge.token), masks);
    }

    /// Advances by one token, and returns whether that token was allowed.
    pub fn push(&mut self, token: u32) -> bool {
        let next = self.edges().iter().find(|edge| edge.token == token).map(|edge| edge.to);
        next.map(|state| self.enter(state)).is_some() || !self.is_active()
    }

    /// The tokens with which the output is expected to begin.
    pub fn likely_start(&self) -> &[u32] {
        &self.machine.likely_tokens
    }
}

/// Applies an opening to `draft_tokens`, each of which comes with its chance of acceptance. Where
/// the opening allows only one token, that token is drafted instead and counts as certain. The
/// remaining draft tokens are dropped after one that differs from a forced token or is not allowed.
pub fn constrain_draft(
    mut opening: Option<Opening>,
    draft_tokens: impl Iterator<Item = (u32, f32)>,
) -> impl Iterator<Item = (u32, f32)> {
    let (mut draft_tokens, mut chance) = (Some(draft_tokens), 1.0);
    std::iter::from_fn(move || {
        let draft_token = draft_tokens.as_mut().and_then(Iterator::next);
        let Some(opening) = &mut opening else { return draft_token };
        let token;
        (token, chance) =
            if let [only] = opening.edges() { (only.token, chance) } else { draft_token? };
        draft_tokens.take_if(|_| draft_token.is_none_or(|(draft_token, _)| draft_token != token));
        opening.push(token).then_some((token, chance))
    })
    .fuse()
}
