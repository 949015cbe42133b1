//! A model that costs next to nothing, and whose logits change if any token that it reads from its
//! pages is wrong or out of place.

use std::collections::VecDeque;

use anyhow::{Context, Result};

use super::{Conditions, Rig, shared};
use crate::device::{Capacity, Outcome, Runner, Step, sampling};
use crate::generation::random_bits;

pub const VOCAB: usize = 32;
/// Any logits that follow this token are NaN.
pub const POISON: u32 = VOCAB as u32 - 1;

pub const ROOMY: Conditions = Conditions {
    capacity: Capacity {
        page_tokens: 16,
        pages: 512,
        max_rows: 64,
        cheap_rows: 16,
        asynchronous: false,
    },
    prefix_cache: true,
    speculation: false,
};

#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// Added to the logit of the token that followed the last two tokens the last time.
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
            last_picks: Vec::new(),
            outcomes: VecDeque::new(),
        })
    }
}

pub const NOISE: Model = Model { echo: 0.0 };

struct Toy {
    model: Model,
    capacity: Capacity,
    /// A token and its position.
    slots: Vec<Option<(u32, usize)>>,
    last_picks: Vec<u32>,
    outcomes: VecDeque<Outcome>,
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
            targets.push(slot(step.pages(segment), position));
            self.slots[slot(step.pages(segment), position)] = Some((token, position));
        }
        targets.sort_unstable();
        assert!(targets.windows(2).all(|pair| pair[0] < pair[1]), "two rows wrote one slot");
        assert!(step.samples.windows(2).all(|pair| pair[0].row < pair[1].row));

        let mut outcome = Outcome::default();
        for sample in &step.samples {
            let (segment, last) = rows[sample.row];
            let read = |position| {
                let found = self.slots[slot(step.pages(segment), position)];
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
