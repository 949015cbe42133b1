//! Finds the closing brackets and quotes that stand directly after a cursor.
//!
//! Most editors add a closer as soon as its opener is typed. If the suffix began with it, each
//! bracket would make the server compute the suffix again. So the prompt leaves them out, the model
//! writes them itself, and the suggestion is cut where it does.

use super::cuts::{boundary, last_bytes};
use super::suggestion::nesting::{Effect, Nesting, QUOTES};
use super::suggestion::{CLOSERS, LINE_BYTES};

/// The text `after` a cursor, without those closers. `line` is the cursor's line up to the cursor.
pub fn without_closers<'a>(line: &str, after: &'a str) -> &'a str {
    let rest = after.split('\n').next().unwrap_or_default();
    let seen = &rest[..boundary(rest, LINE_BYTES)];
    let mut nesting = Nesting::at_cursor(last_bytes(line, LINE_BYTES), seen);
    let closing = nesting.read(seen).take_while(|&(character, effect)| {
        let may_close = CLOSERS.contains(&character) || QUOTES.contains(&character);
        // A quote that opens a string must stay, or the model would take the string for code.
        (may_close || character == ' ') && !matches!(effect, Effect::Opens(_))
    });
    match closing.count() {
        length if length == rest.len() => without_closing_lines(&after[length..]),
        length => &after[rest[..length].find(' ').unwrap_or(length)..],
    }
}

/// `text` from the end of the last of its first lines that only close brackets, as `});` does.
pub fn without_closing_lines(text: &str) -> &str {
    let (mut start, mut end) = (0, 0);
    for line in text.split('\n') {
        let content = line.trim();
        if content.starts_with(CLOSERS) && content.chars().all(|c| ")]};, ".contains(c)) {
            end = start + line.len();
        } else if !content.is_empty() {
            break;
        }
        start += line.len() + 1;
    }
    &text[end..]
}
