//! Places to cut a text that stay where they are while someone types.
//!
//! A cut at some distance from the cursor, or from the start of a plugin's window, would move with
//! every keystroke, and the prefix cache would miss. These cuts follow from the text beside them.

use std::ops::RangeInclusive;

use wingbeat_core::random_bits;

/// A steady start gives up at most this much of the text that would fit. The more it may give up,
/// the longer it stays.
const START_SLACK_PERCENT: usize = 40;
/// The same for a steady end, which has less reason to move.
const END_SLACK_PERCENT: usize = 30;
/// A place is known by this much text beside it, so that equal lines need not tie.
const FINGERPRINT_BYTES: usize = 64;
/// A stride over long lines ends early, after this many bytes for each of its lines.
const STRIDE_BYTES_PER_LINE: usize = 64;
const LEAST_STRIDE_BYTES: usize = 256;
/// A middle that begins inside a line has at least this much text, which healing may take off.
const HEALING_MARGIN_BYTES: usize = 64;

/// Where to start `text`, at `earliest` or somewhat later.
pub fn steady_start(text: &str, earliest: usize) -> usize {
    let latest = earliest + (text.len() - earliest) * START_SLACK_PERCENT / 100;
    let following = |at: usize| &text.as_bytes()[at..text.len().min(at + FINGERPRINT_BYTES)];
    least_hash(text, earliest..=latest, following).unwrap_or(earliest)
}

/// Where to end `text`, at `latest` or somewhat earlier.
pub fn steady_end(text: &str, latest: usize) -> usize {
    let earliest = latest - latest * END_SLACK_PERCENT / 100;
    let preceding = |at: usize| &text.as_bytes()[at.saturating_sub(FINGERPRINT_BYTES)..at];
    least_hash(text, earliest..=latest, preceding).unwrap_or(latest)
}

/// The place whose fingerprint has the least hash. It goes on winning as the range slides, until it
/// leaves or a lesser one enters. Starts of lines come first, then ends of words, then any place.
fn least_hash<'a>(
    text: &str,
    range: RangeInclusive<usize>,
    fingerprint: impl Fn(usize) -> &'a [u8],
) -> Option<usize> {
    let kinds: [fn(&[u8]) -> bool; 3] = [
        |around| around[0] == b'\n',
        |around| around[0].is_ascii_alphanumeric() && !around[1].is_ascii_alphanumeric(),
        |_| true,
    ];
    kinds.into_iter().find_map(|is_of_kind| {
        let inside = range.clone().filter(|&at| 0 < at && at < text.len());
        inside
            .filter(|&at| text.is_char_boundary(at) && is_of_kind(&text.as_bytes()[at - 1..=at]))
            .min_by_key(|&at| hash(fingerprint(at)))
    })
}

/// The same on every machine, so that replicas lay out the same prompt.
pub fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |state, &byte| random_bits(state, byte.into()))
}

/// Where the middle begins in `text`, which ends at the cursor: after its first line, and then a
/// whole number of strides of `lines` lines. So it moves once in a stride, and only forwards.
pub fn middle_start(text: &str, lines: usize) -> usize {
    let mut start = 0;
    while let Some(length) = stride(&text[start..], if start == 0 { 1 } else { lines }) {
        start += length;
    }
    start
}

/// The length of the stride that `text` starts with, unless that is still being typed.
fn stride(text: &str, lines: usize) -> Option<usize> {
    let most = LEAST_STRIDE_BYTES.max(lines * STRIDE_BYTES_PER_LINE);
    let within = &text[..boundary(text, most)];
    let line_ends = || within.match_indices('\n').map(|(at, _)| at + 1);
    line_ends().nth(lines - 1).or_else(|| {
        let is_passed = text.len() >= most + HEALING_MARGIN_BYTES;
        is_passed.then(|| line_ends().next_back().unwrap_or(within.len()))
    })
}

/// The end of `text`, from the character that holds the first of its last `count` bytes.
pub fn last_bytes(text: &str, count: usize) -> &str {
    &text[boundary(text, text.len().saturating_sub(count))..]
}

/// The last character boundary at or before `at`.
pub fn boundary(text: &str, at: usize) -> usize {
    (0..=at.min(text.len())).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0)
}
