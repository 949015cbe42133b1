//! The words and tags with which a line carries on a statement at that statement's own indentation.

use super::nesting::is_word;

/// These begin another branch, whatever follows them.
const BRANCHES: [&str; 8] =
    ["else", "elif", "elsif", "elseif", "except", "finally", "catch", "rescue"];
/// These end a block or begin a branch, unless the line uses them as names.
const MAY_BE_NAMES: [&str; 12] = [
    "end",
    "fi",
    "done",
    "esac",
    "endif",
    "endfor",
    "endwhile",
    "endfunction",
    "endmodule",
    "until",
    "ensure",
    "when",
];
/// These begin a statement's body if they stand alone on their line.
const ALONE: [&str; 5] = ["then", "do", "begin", "exception", ">"];
/// The end of an HTML element or of its opening tag, and the end of a function's body in SQL.
const SYMBOLS: [&str; 3] = ["</", "/>", "$$"];
const LONGEST_WORD: usize = "endfunction".len();

/// Whether a line that begins with `start`, after its indentation, carries on the statement above.
/// Returns `None` if that depends on text that has not come yet.
pub fn carries_on(start: &str) -> Option<bool> {
    if let Some(symbol) = SYMBOLS.iter().find(|it| it.starts_with(start) || start.starts_with(*it))
    {
        return start.starts_with(symbol).then_some(true);
    }
    let Some(length) = start.find(|character| !is_word(character)) else {
        return (start.len() > LONGEST_WORD).then_some(false);
    };
    let (word, rest) = start.split_at(length.max(start.starts_with('>').into()));
    let is_in = |words: &[&str]| words.iter().any(|each| each.eq_ignore_ascii_case(word));
    let next = rest.trim_start_matches([' ', '\t']).chars().next();
    if is_in(&MAY_BE_NAMES) {
        // Ruby calls a method on a whole block with `end.`.
        let is_used = rest.starts_with(['(', '[', ':']) || (rest.starts_with('.') && word != "end");
        next.map(|next| !(is_used || "=+".contains(next)))
    } else if is_in(&ALONE) {
        next.map(|next| next == '\n')
    } else {
        Some(is_in(&BRANCHES))
    }
}
