//! Limits the first tokens of an output to those that a request's `opening` allows.

use std::sync::Arc;

use crate::engine::draft::MAX_DRAFT;
use crate::generation::Transition;

/// A state machine over tokens. A clone shares the transitions, so it is a cheap snapshot.
#[derive(Clone)]
pub struct PrefixConstraint {
    machine: Arc<Machine>,
    /// This is `None` once the output is free.
    state: Option<u32>,
}

struct Machine {
    /// These are sorted by state, and then by token.
    transitions: Vec<Transition>,
    likely_tokens: Vec<u32>,
}

impl PrefixConstraint {
    pub fn new(opening: &[Transition]) -> Self {
        let mut transitions = opening.to_vec();
        transitions.sort_by_key(|edge| (edge.from, edge.token));
        transitions.dedup_by_key(|edge| (edge.from, edge.token));
        let first_from = |state| opening.iter().find(|edge| edge.from == state);
        let likely = std::iter::successors(first_from(0), |edge| first_from(edge.to));
        let likely_tokens = likely.map(|edge| edge.token).take(MAX_DRAFT).collect();
        let machine = Arc::new(Machine { transitions, likely_tokens });
        let mut constraint = Self { machine, state: None };
        constraint.enter(0);
        constraint
    }

    /// Whether it still limits the next token.
    pub fn is_active(&self) -> bool {
        self.state.is_some()
    }

    /// The tokens with which the request expects its output to begin.
    pub fn likely_tokens(&self) -> &[u32] {
        &self.machine.likely_tokens
    }

    /// The tokens that may come next, in ascending order. It yields none once the output is free.
    pub fn allowed(&self) -> impl Iterator<Item = u32> + Clone {
        self.edges().iter().map(|edge| edge.token)
    }

    pub fn push(&mut self, token: u32) {
        if let Some(edge) = self.edges().iter().find(|edge| edge.token == token) {
            self.enter(edge.to);
        }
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
}
