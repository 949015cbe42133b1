//! A very cheap fake model. Its logits change if any token that it reads from its pages is wrong or
//! misplaced, and it panics if a state or a window page was computed from different tokens.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use wingbeat_core::random_bits;
use wingbeat_device::{Capacity, Outcome, Pool, Runner, StateCheck, Step, sampling};

use super::{Conditions, Rig, shared};

pub const VOCAB: usize = 32;
/// Any logits that follow this token are NaN.
pub const POISON: u32 = VOCAB as u32 - 1;

pub const ROOMY: Conditions = Conditions {
    capacity: Capacity {
        page_tokens: 16,
        pages: 512,
        windows: None,
        states: None,
        max_rows: 64,
        cheap_rows: 16,
        asynchronous: false,
        draft_sequences: usize::MAX,
    },
    prefix_cache: true,
    speculation: false,
};

#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// This is added to the logit of the token that followed the previous occurrence of the last
    /// two tokens. A high value makes the model repeat itself.
    pub echo: f32,
}

impl Model {
    pub fn logits(self, context: &[u32]) -> Vec<f32> {
        if context.contains(&POISON) {
            return vec![f32::NAN; VOCAB];
        }
        let hash = context.iter().fold(0, |hash, &token| random_bits(hash, token as usize));
        let mut logits: Vec<f32> = (0..VOCAB)
            .map(|token| (random_bits(hash, token) % 4096) as f32 / 512.0 - 4.0)
            .collect();
        let tail = &context[context.len().saturating_sub(2)..];
        if let Some(window) = context.windows(3).rfind(|window| window[..2] == *tail) {
            logits[window[2] as usize] += self.echo;
        }
        logits[POISON as usize] = -1e3;
        logits
    }

    pub fn rig(self, conditions: Conditions) -> Rig {
        Rig::new(&shared(self.open(conditions.capacity)), VOCAB, conditions)
    }

    pub fn open(self, capacity: Capacity) -> Box<dyn Runner> {
        Box::new(Toy {
            model: self,
            capacity: Capacity { asynchronous: false, ..capacity },
            slots: vec![None; capacity.pages * capacity.page_tokens],
            window_slots: vec![
                Vec::new();
                capacity.windows.map_or(0, |it| it.pages) * capacity.page_tokens
            ],
            states: vec![(0, Vec::new()); capacity.states.map_or(0, |it| it.count)],
            last_picks: Vec::new(),
            outcomes: VecDeque::new(),
        })
    }
}

pub const NOISE: Model = Model { echo: 0.0 };

struct Toy {
    model: Model,
    capacity: Capacity,
    /// Each KV slot holds a token and its position.
    slots: Vec<Option<(u32, usize)>>,
    /// Each window slot holds the whole context up to and including its own token.
    window_slots: Vec<Vec<u32>>,
    /// Each state holds its number of settled tokens, and all its tokens to the end of the journal.
    states: Vec<(usize, Vec<u32>)>,
    last_picks: Vec<u32>,
    outcomes: VecDeque<Outcome>,
}

impl Toy {
    /// `contexts` has all the tokens of each segment's sequence.
    fn recur(&mut self, step: &Step, contexts: &[Vec<u32>]) {
        let Some(states) = self.capacity.states else { return };
        StateCheck::new(states).check(step);
        for ((segment, recurrence), context) in
            step.segments.iter().zip(&step.recurrences).zip(contexts)
        {
            let (settled, known) = &self.states[recurrence.state as usize];
            assert!(known.starts_with(&context[..segment.position]), "a state has other tokens");
            assert!(segment.position == 0 || *settled == recurrence.settled);
            for save in &step.saves[recurrence.saves.clone()] {
                self.states[save.state as usize] =
                    (save.tokens.start, context[..save.tokens.end].into());
            }
        }
    }

    fn slide(&mut self, step: &Step, contexts: &[Vec<u32>]) {
        let Some(windows) = self.capacity.windows else { return };
        let size = self.capacity.page_tokens;
        for (copy, slot) in step
            .window_copies
            .iter()
            .flat_map(|copy| (0..copy.tokens).map(move |slot| (copy, slot)))
        {
            self.window_slots[copy.to as usize * size + slot] =
                self.window_slots[copy.from as usize * size + slot].clone();
        }
        let slot = |segment, at: usize| {
            step.pages(Pool::Windows, segment)[at / size] as usize * size + at % size
        };
        for (segment, context) in step.segments.iter().zip(contexts) {
            (segment.position..context.len())
                .for_each(|at| self.window_slots[slot(segment, at)] = context[..=at].into());
        }
        for (segment, context) in step.segments.iter().zip(contexts) {
            for at in segment.position.saturating_sub(windows.reach)..context.len() {
                assert_eq!(
                    self.window_slots[slot(segment, at)],
                    context[..=at],
                    "a window has other tokens"
                );
            }
        }
    }
}

impl Runner for Toy {
    fn describe(&self) -> String {
        "a toy".into()
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        let size = self.capacity.page_tokens;
        for copy in &step.copies {
            let (from, to) = (copy.from as usize * size, copy.to as usize * size);
            self.slots[to..to + size].fill(None);
            self.slots.copy_within(from..from + copy.tokens, to);
        }
        let slot =
            |pages: &[u32], position| pages[position / size] as usize * size + position % size;
        let rows: Vec<_> = step.placed_rows().collect();
        assert_eq!(rows.len(), step.rows());
        let mut targets = Vec::new();
        for (&token, &(segment, position)) in step.tokens.iter().zip(&rows) {
            let token = token.id(&self.last_picks);
            targets.push(slot(step.pages(Pool::Pages, segment), position));
            self.slots[slot(step.pages(Pool::Pages, segment), position)] = Some((token, position));
        }
        targets.sort_unstable();
        assert!(targets.windows(2).all(|pair| pair[0] < pair[1]), "two rows wrote one slot");
        assert!(step.samples.windows(2).all(|pair| pair[0].row < pair[1].row));

        if self.capacity.states.is_some() || self.capacity.windows.is_some() {
            let contexts = Vec::from_iter(step.segments.iter().map(|segment| {
                let token = |at| self.slots[slot(step.pages(Pool::Pages, segment), at)].unwrap().0;
                (0..segment.position + segment.rows.len()).map(token).collect()
            }));
            self.recur(step, &contexts);
            self.slide(step, &contexts);
        }

        let mut outcome = Outcome::default();
        for sample in &step.samples {
            let (segment, last) = rows[sample.row];
            let read = |position| {
                let found = self.slots[slot(step.pages(Pool::Pages, segment), position)];
                found.filter(|&(_, at)| at == position).expect("the slot holds this position").0
            };
            let logits = self.model.logits(&(0..=last).map(read).collect::<Vec<_>>());
            sampling::sample(step, sample, read(last), &logits, f32::exp, &mut outcome);
        }
        self.last_picks = outcome.picks.iter().map(|pick| pick.token.unwrap_or(0)).collect();
        self.outcomes.push_back(outcome);
        Ok(())
    }

    fn collect(&mut self, outcome: &mut Outcome) -> Result<()> {
        *outcome = self.outcomes.pop_front().context("no step was launched")?;
        Ok(())
    }
}
