//! The states of recurrent layers, as the engine describes them to a device.
//!
//! A state has two parts. The first is each layer's matrices after some number of tokens, which are
//! called settled. The second is a journal of the layers' inputs for a few more tokens. A device
//! can resume from any position in the journal by replaying only the recurrence. So undoing a
//! rejected draft is free, and a keystroke that changes a prompt's last tokens computes only those.

use std::ops::Range;

use crate::Step;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct States {
    pub count: usize,
    /// The most tokens that a state's journal holds.
    pub journal: usize,
    /// The prefix cache should save a checkpoint at each multiple of this many tokens.
    pub spacing: usize,
}

/// The state that one segment's recurrent layers start from, and the states that they save.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recurrence {
    /// The state's journal must reach the segment's position. At position 0 the state is not read.
    pub state: u32,
    pub settled: usize,
    /// A range of [`Step::saves`], sorted by `tokens.start`. Only the last may overwrite `state`,
    /// and no other segment of the step may use a state that they write.
    pub saves: Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Save {
    pub state: u32,
    /// The tokens to put in the journal. All earlier tokens are settled.
    pub tokens: Range<usize>,
}

impl Step {
    /// Makes segment `i` resume from state `i`, and save back to it with all its rows settled.
    pub fn settle_in_place(&mut self) {
        for (index, segment) in self.segments.iter().enumerate() {
            let (state, end) = (index as u32, segment.position + segment.rows.len());
            self.recurrences.push(Recurrence {
                state,
                settled: segment.position,
                saves: index..index + 1,
            });
            self.saves.push(Save { state, tokens: end..end });
        }
    }
}

/// Checks that steps follow the rules above, on which the devices' memory safety depends.
pub struct StateCheck {
    states: States,
    /// For each state, the segment that writes it.
    writers: Vec<Option<usize>>,
}

impl StateCheck {
    pub fn new(states: States) -> Self {
        Self { states, writers: vec![None; states.count] }
    }

    /// Panics on a violation, since that is a bug in the code that built the step.
    pub fn check(&mut self, step: &Step) {
        let journal = self.states.journal;
        assert_eq!(step.recurrences.len(), step.segments.len(), "a segment has no state");
        self.writers.fill(None);
        for (index, (segment, recurrence)) in
            step.segments.iter().zip(&step.recurrences).enumerate()
        {
            let (saves, settled) = (&step.saves[recurrence.saves.clone()], recurrence.settled);
            assert!(
                (settled..=settled + journal).contains(&segment.position),
                "a state is out of reach"
            );
            assert!(saves.is_sorted_by_key(|save| save.tokens.start), "saves are out of order");
            assert!(saves.iter().rev().skip(1).all(|save| save.state != recurrence.state));
            for Save { state, tokens } in saves {
                let end = (segment.position + segment.rows.len()).min(tokens.start + journal);
                assert!(
                    settled <= tokens.start && (tokens.start..=end).contains(&tokens.end),
                    "a save is out of reach"
                );
                assert!(
                    self.writers[*state as usize].replace(index).is_none(),
                    "a state is written twice"
                );
            }
        }
        for (index, recurrence) in step.recurrences.iter().enumerate() {
            let writer = self.writers[recurrence.state as usize];
            assert!(
                writer.is_none_or(|writer| writer == index),
                "a state is read while it is written"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;
    use crate::Segment;

    #[test]
    fn a_step_that_breaks_one_rule_is_refused() {
        let check =
            |step: &Step| StateCheck::new(States { count: 4, journal: 3, spacing: 8 }).check(step);
        let fitting = Step {
            segments: [0..4, 4..5].map(|rows| Segment { rows, position: 10, pages: 0..0 }).into(),
            recurrences: [(0, 0..2), (2, 2..3)]
                .map(|(state, saves)| Recurrence { state, settled: 7, saves })
                .into(),
            saves: [(1, 7..10), (0, 11..14), (3, 11..11)]
                .map(|(state, tokens)| Save { state, tokens })
                .into(),
            ..Step::default()
        };
        check(&fitting);
        let faults: &[fn(&mut Step)] = &[
            |step| step.recurrences.truncate(1),
            |step| step.recurrences[1].state = 4,
            |step| step.recurrences[1].state = 1,
            |step| step.recurrences[1].settled = 6,
            |step| step.recurrences[0].state = 1,
            |step| step.saves[0].tokens = 6..8,
            |step| step.saves[0].tokens = 7..11,
            |step| step.saves[0].tokens = 12..12,
            |step| step.saves[2].tokens = 11..12,
            |step| step.saves[2].state = 1,
            |step| step.saves[2].state = 4,
        ];
        for fault in faults {
            let mut step = fitting.clone();
            fault(&mut step);
            assert!(catch_unwind(|| check(&step)).is_err(), "{step:?}");
        }
    }
}
