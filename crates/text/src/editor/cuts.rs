//! Chooses places to cut a text that stay where they are while someone types.
//!
//! A cut at a fixed distance from the cursor, or from the start of a plugin's window, would move
//! with every keystroke, and the prefix cache would miss. These cuts are defined by the text beside
//! them, as in content-defined chunking.

use std::ops::RangeInclusive;

use wingbeat_core::random_bits;

/// A steady start gives up at most this much of the text that would fit. The more it may give up,
/// the longer it stays.
const START_SLACK_PERCENT: usize = 40;
/// A place is hashed with this much text after it, so that equal lines need not tie.
const FINGERPRINT_BYTES: usize = 64;
/// The middle's start moves in strides of several lines. Over long lines a stride ends early, after
/// this many bytes for each of its lines.
const STRIDE_BYTES_PER_LINE: usize = 64;
const LEAST_STRIDE_BYTES: usize = 256;
/// A middle that begins inside a line has at least this much text, which healing may take off.
const HEALING_MARGIN_BYTES: usize = 64;

/// Where to start `text`, at `earliest` or somewhat later.
pub fn steady_start(text: &str, earliest: usize) -> usize {
    let latest = earliest + (text.len() - earliest) * START_SLACK_PERCENT / 100;
    least_hash(text, earliest..=latest).unwrap_or(earliest)
}

/// The place in `range` whose fingerprint has the least hash. It stays the same as the range slides,
/// until it leaves the range or a lesser one enters. It is the start of a line if the range has one,
/// or else the end of a word, or else any place.
fn least_hash(text: &str, range: RangeInclusive<usize>) -> Option<usize> {
    let fingerprint = |at: usize| &text.as_bytes()[at..text.len().min(at + FINGERPRINT_BYTES)];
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
///
/// A stride of several lines counts only once the line after it is finished too. While that line is
/// being typed, the next prefix is already known, and can be computed ahead.
pub fn middle_start(text: &str, lines: usize) -> usize {
    let Some(mut start) = stride(text, 1) else { return 0 };
    let is_behind = |end: usize| lines == 1 || stride(&text[end..], 1).is_some();
    while let Some(length) = stride(&text[start..], lines).filter(|&it| is_behind(start + it)) {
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
