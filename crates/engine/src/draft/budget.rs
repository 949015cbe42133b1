//! Decides which draft tokens get a row in one step.

use super::MAX_DRAFT;

/// Below this chance a row is not worth even its sampling.
const MIN_CHANCE: f32 = 0.12;

/// A step takes about as long as `cheap_rows` rows, for reading the weights, plus its own rows. A
/// draft token pays if its chance is above the tokens that the step already expects per row of that time.
/// So drafts are long when the device is idle and all but stop when it is busy.
pub struct DraftBudget {
    /// The most draft tokens for one sequence.
    pub longest: usize,
    rows_left: usize,
    expected_tokens: f32,
    time: f32,
}

impl DraftBudget {
    pub fn new(decoding: usize, is_alone: bool, spare_rows: usize, cheap_rows: usize) -> Self {
        Self {
            // A long draft would hold up each token of the other sequences.
            longest: if is_alone { spare_rows } else { MAX_DRAFT.max(cheap_rows) },
            rows_left: spare_rows,
            expected_tokens: decoding as f32,
            time: (cheap_rows + decoding) as f32,
        }
    }

    pub fn would_pay(&self, chance: f32) -> bool {
        self.rows_left > 0 && chance > MIN_CHANCE.max(self.expected_tokens / self.time)
    }

    pub fn spend(&mut self, chance: f32) {
        self.rows_left -= 1;
        self.expected_tokens += chance;
        self.time += 1.0;
    }
}
