//! Limits the first tokens of an output to those that a request's `opening` allows.

use std::sync::Arc;

use super::constraint::Constraint;
use crate::device::write_mask;
use crate::engine::draft::MAX_DRAFT;
use crate::generation::Transition;

/// A state machine over tokens. A clone shares the transitions, so it is a cheap snapshot.
#[derive(Clone)]
pub struct Opening {
    machine: Arc<Machine>,
    /// This is `None` once the output is free.
    state: Option<u32>,
}

struct Machine {
    /// These are sorted by state, and then by token.
    transitions: Vec<Transition>,
    likely_tokens: Vec<u32>,
}

impl Opening {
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

impl Constraint for Opening {
    fn is_active(&self) -> bool {
        self.state.is_some()
    }

    fn write_mask(&mut self, masks: &mut Vec<u32>) {
        write_mask(self.edges().iter().map(|edge| edge.token), masks);
    }

    fn push(&mut self, token: u32) -> bool {
        let next = self.edges().iter().find(|edge| edge.token == token).map(|edge| edge.to);
        next.map(|state| self.enter(state)).is_some() || !self.is_active()
    }

    fn forced(&mut self) -> Vec<u32> {
        if let [only] = self.edges() { vec![only.token] } else { Vec::new() }
    }

    fn likely_start(&self) -> &[u32] {
        &self.machine.likely_tokens
    }

    fn snapshot(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}
