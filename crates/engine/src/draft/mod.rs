//! Speculative decoding: `ngram` draft tokens a sequence's next tokens, `prediction` follows what its
//! client expects, and `budget` decides which of the draft tokens are worth a row.

mod budget;
mod ngram;
mod prediction;

pub use budget::DraftBudget;
pub use ngram::Drafter;

/// The most tokens drafted for one sequence in one step, unless it is keeping to its prediction.
pub const MAX_DRAFT: usize = 15;
/// The most if it is.
const MAX_PREDICTED_DRAFT: usize = 255;
