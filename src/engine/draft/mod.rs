//! Speculative decoding: `ngram` guesses a sequence's next tokens, and `budget` decides which of
//! the guesses are worth a row.

mod budget;
mod ngram;

pub use budget::DraftBudget;
pub use ngram::Drafter;

/// The most tokens drafted for one sequence in one step.
pub const MAX_DRAFT: usize = 15;
