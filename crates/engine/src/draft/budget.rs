//! Decides which draft tokens get a row in one step.

use super::MAX_DRAFT;

/// A draft token that is less likely than this to be accepted is not worth even the cost of
/// sampling its row.
const MIN_CHANCE: f32 = 0.12;

/// A step's time is modelled as `cheap_rows` (for reading the weights) plus its number of rows. A
/// draft token is worth a row if its chance of acceptance exceeds the step's expected tokens per
/// unit of that time. So drafts are long on an idle device, and nearly stop on a busy one.
pub struct DraftBudget {
    /// The most draft tokens for one sequence.
    pub longest: usize,
    /// Whether so many sequences are decoding that an ordinary draft would cost more than it gains.
    pub is_crowded: bool,
    rows_left: usize,
    expected_tokens: f32,
    time: f32,
}

impl DraftBudget {
    pub fn new(decoding: usize, is_alone: bool, spare_rows: usize, cheap_rows: usize) -> Self {
        Self {
            // A long draft would delay every token of the other sequences.
            longest: if is_alone { spare_rows } else { MAX_DRAFT.max(cheap_rows) },
            is_crowded: false,
            rows_left: spare_rows,
            expected_tokens: decoding as f32,
            time: (cheap_rows + decoding) as f32,
        }
    }

    pub fn is_worth_a_row(&self, chance: f32) -> bool {
        self.rows_left > 0 && chance > MIN_CHANCE.max(self.expected_tokens / self.time)
    }

    pub fn spend(&mut self, chance: f32) {
        self.rows_left -= 1;
        self.expected_tokens += chance;
        self.time += 1.0;
    }
}
