//! What one HTTP request may ask for. `docs/limits.md` states these beside the engine's own.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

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
/// No plugin asks for more suggestions at once. A wider request is a batch, and ranks as one.
pub const EDITOR_SEQUENCES: usize = 16;
pub const STOP_STRINGS: usize = 128;
pub const STOP_BYTES: usize = 1024;
/// This counts chosen tokens and their alternatives, over all of a request's sequences.
pub const LOGPROBS: usize = 1 << 19;
/// This bounds the healing tables, log-probabilities, echoes and prompts of all requests in
/// progress. A few bytes of a body can ask for megabytes of each.
pub const WORKING_BYTES: usize = 512 << 20;
/// One in this many of the pending bytes, and of the working bytes, is kept for editors.
const EDITORS_SHARE: usize = 16;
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

/// Takes `bytes` of a budget that has `total`, or as many as one request can ever have. It refuses
/// a request that is within its own limits, if those in progress have taken the memory.
pub fn take(
    budget: &Arc<Semaphore>,
    total: usize,
    bytes: usize,
    for_editor: bool,
) -> Result<OwnedSemaphorePermit, Error> {
    let kept = if for_editor { 0 } else { total / EDITORS_SHARE };
    let bytes = bytes.min(total - kept);
    let leaves_enough = bytes == 0 || bytes + kept <= budget.available_permits();
    let share = leaves_enough.then(|| budget.clone().try_acquire_many_owned(bytes as u32).ok());
    let busy = || Error::Unavailable("too many large requests at once; try again shortly".into());
    share.flatten().ok_or_else(busy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn others_cannot_take_the_last_of_a_budget_from_editors() {
        let budget = Arc::new(Semaphore::new(1600));
        let take = |bytes, for_editor| take(&budget, 1600, bytes, for_editor);
        let batch = take(5000, false).unwrap();
        assert!(take(1, false).is_err());
        let keystroke = take(100, true).unwrap();
        assert!(take(1, true).is_err() && take(0, false).is_ok());
        drop((batch, keystroke));
        assert!(take(5000, true).is_ok());
    }
}
