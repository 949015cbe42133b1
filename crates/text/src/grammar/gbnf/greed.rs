//! Checks whether greedy (longest-match) lexing of terminals could reject a text that the grammar
//! allows.
//!
//! That happens if one terminal is complete, and the character that follows it in the grammar can
//! also continue it, or continue another terminal that has matched the same text. The check runs on
//! an automaton that accepts more than the grammar does, so it can report false conflicts but never
//! misses one.

use std::collections::HashSet;

use super::{Class, Node, Rules};

/// If either limit is exceeded, the check gives up and assumes a conflict.
const MAX_STEPS: usize = 1 << 21;
const MAX_DEPTH: usize = 200;

/// A bit for each ASCII character. All others share the bit of NUL.
type Characters = u128;

#[derive(Default)]
struct State {
    /// The epsilon transitions.
    next: Vec<usize>,
    edge: Option<(Characters, usize)>,
    ends_terminal: bool,
}

struct Automaton<'a> {
    rules: &'a Rules<'a>,
    /// Rule `n` begins at state `2 * n`, and ends at the one after it.
    states: Vec<State>,
    terminal_starts: Vec<usize>,
    steps: usize,
}

pub fn is_conflict_free(rules: &Rules, root: usize) -> bool {
    let states = (0..2 * rules.parsed.len()).map(|_| State::default()).collect();
    let mut automaton = Automaton { rules, states, terminal_starts: Vec::new(), steps: 0 };
    automaton.add_rules(root).and_then(|()| automaton.run_all_terminals()).is_some()
}

impl Automaton<'_> {
    fn spend(&mut self, steps: usize) -> Option<()> {
        self.steps += steps;
        (self.steps <= MAX_STEPS).then_some(())
    }

    fn new_state(&mut self) -> Option<usize> {
        self.spend(16)?;
        self.states.push(State::default());
        Some(self.states.len() - 1)
    }

    fn state_after(&mut self, from: usize) -> Option<usize> {
        let state = self.new_state()?;
        self.states[from].next.push(state);
        Some(state)
    }

    fn add_rules(&mut self, root: usize) -> Option<()> {
        let (rules, mut seen, mut due) = (self.rules, HashSet::new(), vec![root]);
        while let Some(index) = due.pop() {
            if !rules.is_regular[index] && seen.insert(index) {
                let end = self.add(&rules.parsed[index].1, 2 * index, None)?;
                self.states[end].next.push(2 * index + 1);
                due.extend(&rules.used[index]);
            }
        }
        Some(())
    }

    /// Adds `node` after the state `from`, and returns its end state. `depth` is the nesting depth
    /// within a terminal, or `None` outside one.
    fn add(&mut self, node: &Node, from: usize, depth: Option<usize>) -> Option<usize> {
        let rules = self.rules;
        if depth.is_none() && rules.leads_to_no_recursion(node) {
            let start = self.state_after(from)?;
            self.terminal_starts.push(start);
            let last = self.add(node, start, Some(0))?;
            let end = self.state_after(last)?;
            self.states[end].ends_terminal = true;
            return Some(end);
        }
        let depth = depth.map(|depth| depth + 1);
        if depth > Some(MAX_DEPTH) {
            return None;
        }
        match node {
            Node::Text(text) => text.chars().try_fold(from, |from, c| self.add_edge(from, bit(c))),
            Node::Class(class) => self.add_edge(from, characters(class)),
            Node::Sequence(nodes) => {
                nodes.iter().try_fold(from, |from, node| self.add(node, from, depth))
            }
            Node::Choice(nodes) => {
                let end = self.new_state()?;
                for node in nodes {
                    let last = self.add(node, from, depth)?;
                    self.states[last].next.push(end);
                }
                Some(end)
            }
            // A small fixed count is unrolled, as for the four digits of an escape.
            Node::Repeated { node, least: count @ 1..=8, most } if *most == Some(*count) => {
                (0..*count).try_fold(from, |from, _| self.add(node, from, depth))
            }
            Node::Repeated { node, least, most } => {
                let start = self.state_after(from)?;
                let last = self.add(node, start, depth)?;
                self.states[last].next.extend((*most != Some(1)).then_some(start));
                let end = self.state_after(last)?;
                self.states[from].next.extend((*least == 0).then_some(end));
                Some(end)
            }
            Node::Rule(name) => match rules.indices[name.as_str()] {
                index if depth.is_some() => self.add(&rules.parsed[index].1, from, depth),
                index => {
                    self.states[from].next.push(2 * index);
                    self.state_after(2 * index + 1)
                }
            },
        }
    }

    fn add_edge(&mut self, from: usize, characters: Characters) -> Option<usize> {
        let (start, end) = (self.state_after(from)?, self.new_state()?);
        self.states[start].edge = Some((characters, end));
        Some(end)
    }

    /// The epsilon closure of `from`, sorted.
    fn closure(&mut self, mut from: Vec<usize>, stays_in_terminal: bool) -> Option<Vec<usize>> {
        let mut seen = HashSet::new();
        while let Some(index) = from.pop() {
            self.spend(1)?;
            let state = &self.states[index];
            if seen.insert(index) && !(stays_in_terminal && state.ends_terminal) {
                from.extend(&state.next);
            }
        }
        let mut states = Vec::from_iter(seen);
        states.sort_unstable();
        Some(states)
    }

    fn edges(&self, states: &[usize]) -> Vec<(Characters, usize)> {
        states.iter().filter_map(|&index| self.states[index].edge).collect()
    }

    /// Simulates all terminals in parallel on every input, as the lexer might. Returns `None` on a
    /// conflict.
    fn run_all_terminals(&mut self) -> Option<()> {
        let union = |edges: &[(Characters, usize)]| edges.iter().fold(0, |all, edge| all | edge.0);
        let first = self.closure(self.terminal_starts.clone(), true)?;
        let (mut seen, mut due) = (HashSet::new(), vec![self.edges(&first)]);
        while let Some(edges) = due.pop() {
            self.spend(edges.len() * 16)?;
            for character in 0..Characters::BITS {
                let taken = edges.iter().filter(|edge| edge.0 >> character & 1 == 1);
                let targets: Vec<usize> = taken.map(|edge| edge.1).collect();
                if targets.is_empty() || !seen.insert(targets.clone()) {
                    continue;
                }
                let states = self.closure(targets, true)?;
                let edges = self.edges(&states);
                let ends = states.into_iter().filter(|&index| self.states[index].ends_terminal);
                let following = self.closure(ends.collect(), false)?;
                if union(&edges) & union(&self.edges(&following)) != 0 {
                    return None;
                }
                due.push(edges);
            }
        }
        Some(())
    }
}

fn bit(character: char) -> Characters {
    1 << if character.is_ascii() { u32::from(character) } else { 0 }
}

fn characters(class: &Class) -> Characters {
    let bits = |&(low, high): &(char, char)| {
        (low..=high.min('\x7f')).map(bit).fold(bit(high), |a, b| a | b)
    };
    let listed = class.ranges.iter().map(bits).fold(0, |all, range| all | range);
    if class.is_negated { !listed | 1 } else { listed }
}
