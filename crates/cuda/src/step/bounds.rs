//! Checks every number in a step that a kernel uses as an index, since the kernels check none.

use std::ops::Range;

use wingbeat_device::pools::Pools;
use wingbeat_device::{Adjustment, Pick, Pool, Sample, Step, Token};
use wingbeat_model::Model;

use crate::attention::tiles::PAGE_TOKENS;

pub struct StepBounds {
    max_rows: usize,
    vocab_size: usize,
    /// Positions are limited only in a model that has a table of learned ones.
    positions: usize,
    pub pools: Pools,
    /// How many samples the step before had.
    pub last_samples: usize,
}

impl StepBounds {
    pub fn new(model: &Model, max_rows: usize) -> Self {
        let positions = model.positions.as_ref().map_or(usize::MAX, |table| table.outputs());
        Self {
            max_rows,
            vocab_size: model.spec.vocab_size,
            positions,
            pools: Pools::default(),
            last_samples: 0,
        }
    }

    /// An invalid step is a bug in the engine, so this panics, as a bad index would on the CPU.
    pub fn check(&self, step: &Step) {
        assert!((1..=self.max_rows).contains(&step.rows()), "the step has too many rows, or none");
        let is_known = |token: &Token| match *token {
            Token::Known(id) => self.is_token(id),
            Token::Sampled(index) => (index as usize) < self.last_samples,
        };
        assert!(step.tokens.iter().all(is_known), "a row's token is unknown");
        self.check_pages(step);
        self.check_samples(step);
    }

    fn is_token(&self, id: u32) -> bool {
        (id as usize) < self.vocab_size
    }

    fn check_pages(&self, step: &Step) {
        assert!(
            [0, step.page_table.len()].contains(&step.window_table.len()),
            "the page tables differ in length"
        );
        for pool in [Pool::Pages].into_iter().chain(self.pools.windows.map(|_| Pool::Windows)) {
            let copied = step.copies_in(pool).iter().flat_map(|copy| [copy.from, copy.to]);
            let last = step.table(pool).iter().copied().chain(copied).max();
            assert!(
                last.is_none_or(|page| (page as usize) < self.pools.size(pool)),
                "a page is not in the cache"
            );
            assert!(
                step.copies_in(pool).iter().all(|copy| copy.tokens <= PAGE_TOKENS),
                "a copy is too long"
            );
        }
        assert!(step.segments_cover_rows(), "the segments do not cover the rows");
        for segment in &step.segments {
            let room = self.positions.min(step.pages(Pool::Pages, segment).len() * PAGE_TOKENS);
            let end = segment.position.saturating_add(segment.rows.len());
            assert!(end <= room, "a row is past its sequence's end");
        }
    }

    fn check_samples(&self, step: &Step) {
        let is_placed = |sample: &Sample| {
            sample.row < step.rows()
                && step.allowed.get(sample.allowed.clone()).is_some()
                && step.adjustments.get(sample.if_input.clone()).is_some()
        };
        assert!(
            step.samples.len() <= step.rows() && step.samples.iter().all(is_placed),
            "a sample is not within the step"
        );
        let are_tokens = |list: &[Adjustment]| list.iter().all(|each| self.is_token(each.token));
        let mut checked: Range<usize> = 0..0;
        for sample in &step.samples {
            let given = matches!(sample.pick, Pick::Given(id) if !self.is_token(id));
            // A sequence's samples share one list, which need not be read again.
            let listed = sample.adjustments == checked
                || are_tokens(&step.adjustments[sample.adjustments.clone()]);
            assert!(listed && !given, "a sample names an unknown token");
            checked = sample.adjustments.clone();
        }
        let mut overridden = step.overrides.iter().map(|each| each.adjustment.token);
        assert!(overridden.all(|id| self.is_token(id)), "a list names an unknown token");
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use wingbeat_device::{Override, PageCopy, Segment, Windows};

    use super::*;

    #[test]
    fn an_index_just_past_its_end_is_refused() {
        let pools = Pools { pages: 4, windows: Some(Windows { pages: 2, reach: 9 }), states: None };
        let bounds =
            StepBounds { max_rows: 2, vocab_size: 9, positions: 40, pools, last_samples: 1 };
        let sample = Sample::plain(1, Pick::Given(8), None);
        let adjustment = Adjustment { token: 8, repeated: false, add: 1.0 };
        let fitting = Step {
            copies: vec![PageCopy { from: 0, to: 3, tokens: PAGE_TOKENS }],
            tokens: vec![Token::Sampled(0), Token::Known(8)],
            segments: vec![Segment { rows: 0..2, position: 38, pages: 0..2 }],
            page_table: vec![1, 3],
            samples: vec![Sample { adjustments: 0..1, allowed: 0..1, ..sample }],
            adjustments: vec![adjustment],
            overrides: vec![Override { row: 1, adjustment }],
            allowed: vec![8],
            window_copies: vec![PageCopy { from: 0, to: 1, tokens: 1 }],
            window_table: vec![0, 1],
            ..Step::default()
        };
        bounds.check(&fitting);
        let faults: &[fn(&mut Step)] = &[
            |step| step.copies[0].to = 4,
            |step| step.copies[0].tokens += 1,
            |step| step.tokens[0] = Token::Sampled(1),
            |step| step.tokens[1] = Token::Known(9),
            |step| step.segments[0].rows = 0..1,
            |step| step.segments[0].position = 39,
            |step| step.segments[0].pages = 0..1,
            |step| step.page_table[0] = 4,
            |step| step.window_table[0] = 2,
            |step| step.window_table.truncate(1),
            |step| step.window_copies[0].from = 2,
            |step| step.samples[0].row = 2,
            |step| step.samples[0].pick = Pick::Given(9),
            |step| step.samples[0].if_input = 1..2,
            |step| step.samples[0].allowed = 0..2,
            |step| step.adjustments[0].token = 9,
            |step| step.overrides[0].adjustment.token = 9,
        ];
        for fault in faults {
            let mut step = fitting.clone();
            fault(&mut step);
            assert!(catch_unwind(|| bounds.check(&step)).is_err(), "{step:?}");
        }
    }
}
