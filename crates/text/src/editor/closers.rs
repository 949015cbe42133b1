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
    let is_closer = |character| CLOSERS.contains(&character) || QUOTES.contains(&character);
    let is_only_closers = rest.chars().all(|character| is_closer(character) || character == ' ');
    if is_only_closers {
        return without_closing_lines(&after[rest.len()..]);
    }
    // Before other text, a quote may as well open a string as close one.
    let rest = &rest[..boundary(rest, LINE_BYTES)];
    let mut nesting = Nesting::at_cursor(last_bytes(line, LINE_BYTES), rest);
    let closing = nesting.read(rest).take_while(|&(character, effect)| {
        is_closer(character) && !matches!(effect, Effect::Opens(_))
    });
    &after[closing.count()..]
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
