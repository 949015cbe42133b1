//! Speculative decoding. `ngram` proposes a sequence's next tokens, `prediction` follows the output
//! that its client has predicted, and `budget` decides which draft tokens are worth a row.

mod budget;
mod ngram;
mod prediction;

pub use budget::DraftBudget;
pub use ngram::Drafter;

/// The most draft tokens for one sequence in one step, unless its output is matching its
/// prediction.
pub const MAX_DRAFT: usize = 15;
/// The most draft tokens while the output is matching its prediction.
const MAX_PREDICTED_DRAFT: usize = 255;
