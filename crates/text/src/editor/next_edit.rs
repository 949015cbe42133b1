//! Recognises the prompts of next-edit models, which rewrite a window of the file.
//!
//! The client lays out the whole prompt, and most of the answer is a copy of the window.

pub const SWEEP_CURSOR: &str = "<|cursor|>";
/// The ways in which a window marks the cursor.
pub const CURSORS: [&str; 3] = [SWEEP_CURSOR, "<|user_cursor|>", "<|user_cursor_is_here|>"];

const REGION_START: &str = "<|editable_region_start|>";
const REGION_END: &str = "<|editable_region_end|>";
const SEED_MIDDLE: &str = "<[fim-middle]>";

/// The answer that would leave the window as it is, if `prompt` asks for a next edit. The readers
/// are strict about how a prompt ends, since a file may only mention their markers.
pub fn unchanged_answer(prompt: &str) -> Option<String> {
    let readers = [sweep, merge_markers, numbered_markers, editable_region];
    let (answer, begun) = readers.iter().find_map(|read| read(prompt))?;
    let (answer, begun) = (without_cursor(&answer), without_cursor(begun));
    Some(answer.strip_prefix(&begun)?.into())
}

/// The same for the last message of a chat, which is how Continue asks Instinct.
pub fn unchanged_reply(message: &str) -> Option<String> {
    region(message).map(without_cursor)
}

/// The whole answer, and as much of it as the client has written itself.
type Reading<'a> = Option<(String, &'a str)>;

/// Sweep's: a block for the current window, and then an open one for the updated window.
fn sweep(prompt: &str) -> Reading<'_> {
    const BLOCK: &str = "<|file_sep|>";
    let mut blocks = prompt.rsplit(BLOCK);
    let updated = blocks.next()?.strip_prefix("updated/")?;
    let current = blocks.next()?.strip_prefix("current/")?;
    // Each body begins with the line end after its path, which some clients leave to the model.
    let body = |block: &str| block.find('\n').unwrap_or(block.len());
    Some((current[body(current)..].into(), &updated[body(updated)..]))
}

/// Zeta 2's: the first half of a merge conflict, before or after the middle marker.
fn merge_markers(prompt: &str) -> Reading<'_> {
    let (_, rest) = prompt.rsplit_once("<<<<<<< CURRENT\n")?;
    let (window, begun) = rest.rsplit_once("=======\n")?;
    let begun = begun.strip_prefix(SEED_MIDDLE).unwrap_or(begun);
    has_cursor(window).then(|| (format!("{window}>>>>>>> UPDATED\n"), begun))
}

/// Zeta 2.1's: spans between numbered markers, which the answer repeats.
fn numbered_markers(prompt: &str) -> Reading<'_> {
    let (prefix, begun) = prompt.rsplit_once(SEED_MIDDLE)?;
    let window = &prefix[prefix.rfind("<|marker_1|>")?..];
    let window = window.trim_end();
    (has_cursor(window) && window.ends_with("|>")).then(|| (window.into(), begun))
}

/// Zeta 1's answer repeats the markers around the region, and Instinct's does not.
fn editable_region(prompt: &str) -> Reading<'_> {
    let ends_with = |heading| prompt.trim_end().ends_with(heading);
    let window = region(prompt)
        .filter(|_| ends_with("### Response:") || ends_with("<|im_start|>assistant"))?;
    match prompt.starts_with("### Instruction:") {
        true => Some((format!("{REGION_START}\n{window}{REGION_END}"), "")),
        false => Some((window.into(), "")),
    }
}

fn region(text: &str) -> Option<&str> {
    let (window, _) = text.rsplit_once(REGION_START)?.1.split_once(REGION_END)?;
    window.strip_prefix('\n').filter(|window| has_cursor(window))
}

/// Without one, this is only a file that has such lines in it.
fn has_cursor(window: &str) -> bool {
    CURSORS.iter().any(|cursor| window.contains(cursor))
}

fn without_cursor(text: &str) -> String {
    CURSORS.iter().fold(text.into(), |text: String, cursor| text.replace(cursor, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_models_window_is_found() {
        let sweep = "<|file_sep|>original/a.py\nx\n<|file_sep|>current/a.py\na\nb<|cursor|>\n\
                     <|file_sep|>updated/a.py";
        let zeta = "<[fim-suffix]>z\n<[fim-prefix]><filename>a.py\ny\n";
        let region = "<|editable_region_start|>\na<|user_cursor_is_here|>\n<|editable_region_end|>";
        for (prompt, answer) in [
            (sweep.into(), "\na\nb\n"),
            (format!("{sweep}\n"), "a\nb\n"),
            (format!("{sweep}:1:2\na\n"), "b\n"),
            (
                format!("{zeta}<<<<<<< CURRENT\na<|user_cursor|>\n=======\n<[fim-middle]>"),
                "a\n>>>>>>> UPDATED\n",
            ),
            (
                format!("{zeta}<|marker_1|>a<|user_cursor|>\n<|marker_2|>\n<[fim-middle]>"),
                "<|marker_1|>a\n<|marker_2|>",
            ),
            (
                format!("### Instruction:\nEdit.\n```a.py\n{region}\n```\n### Response:\n"),
                "<|editable_region_start|>\na\n<|editable_region_end|>",
            ),
            (
                format!(
                    "<|im_start|>system\n{region}<|im_start|>user\n{region}<|im_start|>assistant\n"
                ),
                "a\n",
            ),
        ] {
            assert_eq!(unchanged_answer(&prompt).as_deref(), Some(answer), "{prompt}");
        }
    }

    #[test]
    fn other_prompts_are_not_next_edits() {
        for prompt in [
            "updated/a.py\n",
            "<|file_sep|>current/a.py\na\n<|file_sep|>updated/a.py\nb\n<|file_sep|>c.py\n",
            "<<<<<<< CURRENT\na\n=======\n",
            "START, END = '<|editable_region_start|>', '<|editable_region_end|>'\n",
            "<|file_sep|>current/a.py\na\n<|file_sep|>updated/a.py\n'\nprint(1)",
            "A = '<<<<<<< CURRENT\na<|user_cursor|>\n=======\n'\nB = ",
            "A = '<|editable_region_start|>\n<|user_cursor|>\n<|editable_region_end|>'\n",
            "<[fim-suffix]><[fim-prefix]>A = '<|marker_1|><|user_cursor|>'\n<[fim-middle]>",
            include_str!("next_edit.rs"),
            "<[fim-suffix]>a<[fim-prefix]>b<[fim-middle]>",
        ] {
            assert_eq!(unchanged_answer(prompt), None, "{prompt}");
        }
    }
}
