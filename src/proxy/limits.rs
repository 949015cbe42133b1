//! What one HTTP request may ask for. `docs/limits.md` states these beside the engine's own.

use crate::generation::Error;

pub const BODY_BYTES: usize = 8 << 20;
/// This bounds all the large bodies that are being received or read at one time.
pub const PENDING_BODY_BYTES: usize = 256 << 20;
pub const HEAD_BYTES: usize = 64 << 10;
pub const NESTING: usize = 64;
/// A parsed value takes some 40 times the two bytes that can spell it.
pub const JSON_VALUES: usize = 1 << 19;
/// A request's sequences are its prompts times `n` or `best_of`.
pub const SEQUENCES: usize = 256;
pub const STOP_STRINGS: usize = 128;
pub const STOP_BYTES: usize = 1024;
/// This counts chosen tokens and their alternatives, over all of a request's sequences.
pub const LOGPROBS: usize = 1 << 19;
/// This bounds the healing tables, log-probabilities and echoes of all requests in progress. A few
/// bytes of a body can ask for megabytes of each.
pub const WORKING_BYTES: usize = 512 << 20;
/// This bounds a request's chat messages, and its pieces of other files.
pub const PARTS: usize = 4096;

/// A longer prompt is refused without being tokenised. Code takes about 4 bytes a token.
pub fn prompt_bytes(context_length: usize) -> usize {
    (context_length * 16).max(256 << 10)
}

pub fn check(field: &'static str, size: usize, limit: usize, unit: &str) -> Result<(), Error> {
    match size <= limit {
        true => Ok(()),
        false => Err(Error::invalid(field, format!("{size} {unit} exceed the limit of {limit}"))),
    }
}

/// Refuses a request that is within its own limits, because those in progress have taken the
/// memory.
pub fn busy() -> Error {
    Error::Unavailable("too many large requests at once; try again shortly".into())
}
