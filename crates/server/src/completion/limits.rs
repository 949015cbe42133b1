//! What one HTTP request may ask for. `docs/limits.md` states these beside the engine's own.

use wingbeat_core::Error;

pub const BODY_BYTES: usize = 8 << 20;
/// This bounds all the large bodies that are being received or read at one time.
pub const PENDING_BODY_BYTES: usize = 256 << 20;
pub const HEAD_BYTES: usize = 64 << 10;
pub const NESTING: usize = 64;
/// A parsed value takes some 40 times the two bytes that can spell it.
pub const JSON_VALUES: usize = 1 << 19;
/// A request's sequences are its prompts times `n` or `best_of`.
pub const SEQUENCES: usize = 256;
/// No plugin asks for more suggestions at once. A wider request is a batch, and ranks as one.
pub const EDITOR_SEQUENCES: usize = 16;
/// One user may have this many in progress, and as many again for editors.
pub const USER_SEQUENCES: usize = 2 * SEQUENCES;
pub const STOP_STRINGS: usize = 128;
pub const STOP_BYTES: usize = 1024;
/// This counts chosen tokens and their alternatives, over all of a request's sequences.
pub const LOGPROBS: usize = 1 << 19;
/// This bounds a request's chat messages, and its pieces of other files.
pub const PARTS: usize = 4096;
pub const TOOLS: usize = 512;
/// This bounds a chat's earlier calls and their results together, since one message may hold many.
pub const CALLS_AND_RESULTS: usize = 4 * PARTS;
/// A response repeats at most this much of its request, which it must hold until it ends.
pub const REPEATED_BYTES: usize = 128 << 10;
/// This bounds the text of `/tokenize`, whose reply can have a number for each byte.
pub const TOKENIZED_BYTES: usize = 1 << 20;
/// Only this much of a prediction is read.
pub const PREDICTION_BYTES: usize = 128 << 10;

/// A longer prompt is refused without being tokenised. Code takes about 4 bytes a token.
pub fn check_prompt(bytes: usize, context_length: usize) -> Result<(), Error> {
    let limit = (context_length * 16).max(256 << 10);
    let why = || format!("the prompt's {bytes} bytes of text exceed the limit of {limit}");
    if bytes <= limit { Ok(()) } else { Err(Error::context_full("prompt", context_length, &why())) }
}

pub fn check(field: &'static str, size: usize, limit: usize, unit: &str) -> Result<(), Error> {
    match size <= limit {
        true => Ok(()),
        false => Err(Error::invalid(field, format!("{size} {unit} exceed the limit of {limit}"))),
    }
}
