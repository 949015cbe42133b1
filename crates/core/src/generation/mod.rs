//! Requests, which go into the engine, and the events that come out.

mod budget;
mod error;
mod event;
mod grammar;
mod matcher;
mod request;
mod sampling;

pub use budget::{Budget, Reservation, WORKING_MEMORY};
pub use error::{CONTEXT_FULL, Error, QUOTING};
pub use event::{Beam, Event, Finish, Logprobs, Sink};
pub use grammar::{Grammar, GrammarBytes, MAX_GRAMMAR_BYTES};
pub use matcher::{CompiledGrammar, Interrupt, Matcher, parser_limits, too_many_ways};
pub use request::{
    BeamSearch, Bounds, MAX_BEAM_WIDTH, MAX_BIAS_ENTRIES, MAX_PREDICTION_TOKENS, MAX_SALT_BYTES,
    MAX_WORD_LIST_TOKENS, Priority, Request, SUGGESTION_TOKENS, Transition, ValidRequest,
};
pub use sampling::{Sampling, TopPDecay, random_bits};

/// The values that `--editor-context` may have, in tokens.
pub const EDITOR_CONTEXT_RANGE: std::ops::RangeInclusive<usize> = 16..=1 << 24;
