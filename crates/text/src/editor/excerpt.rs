//! Reads what a plugin has sent of a file: the lines that it put first, and whether the rest is the
//! whole file or a window that slides as one types. No plugin says which.

use crate::Cursor;

/// A shorter side of a window is quick to compute again, and has no context to spare.
const LEAST_WINDOW_BYTES: usize = 256;
/// What Copilot, Continue and minuet write in a comment above the file's text.
const LABELS: [&str; 3] = ["path:", "language:", "indentation:"];
const MOST_LABEL_LINES: usize = 3;
/// How Copilot begins what it quotes from elsewhere, in comments below its label.
const COPILOT_QUOTES: [&str; 3] = ["Compare th", "Consider th", "These are recently edited"];
/// llama.vim and llama.vscode send this many lines before the cursor's, and at most so many after.
const LLAMA_VIM_LINES: (usize, usize) = (256, 64);
/// vscode-fauxpilot sends this many lines from the file's top, and then so many before the cursor's.
const FAUXPILOT_LINES: (usize, usize) = (32, 119);
/// minuet sends 16,000 characters by default, and this many of them before the cursor.
const MINUET_CHARACTERS_BEFORE: usize = 12_000;
/// Other sizes that people set are multiples of this, or powers of two above it.
const ROUND_SIZE: usize = 4000;

/// The text has LF line ends and no byte order mark.
pub struct Excerpt {
    /// The whole lines that a plugin puts before its window, and that do not slide with it.
    pub heading: String,
    pub before: String,
    pub after: String,
    pub start_slides: bool,
    pub end_slides: bool,
}

impl Excerpt {
    pub fn read(cursor: &Cursor) -> Self {
        let sent = cursor.before.trim_start_matches('\u{feff}');
        let after = cursor.after.as_deref().unwrap_or_default();
        let (top_lines, window_lines) = FAUXPILOT_LINES;
        let from_fauxpilot = cursor.after.is_none() && line_count(sent) == top_lines + window_lines;
        let (heading, before) = sent.split_at(match from_fauxpilot {
            true => whole_lines(sent).take(top_lines).map(str::len).sum(),
            false => heading_length(sent),
        });

        let (characters_before, characters_after) = (before.chars().count(), after.chars().count());
        let total = characters_before + characters_after;
        let has_round_size =
            total >= ROUND_SIZE && (total.is_multiple_of(ROUND_SIZE) || total.is_power_of_two());
        // Near the top of a file, minuet gives the suffix all that the prefix leaves.
        let from_minuet = characters_before == MINUET_CHARACTERS_BEFORE
            || has_round_size && characters_before >= 3 * characters_after;
        // The suffix also ends the cursor's line, and may end with an empty one.
        let from_llama_vim =
            line_count(before) == LLAMA_VIM_LINES.0 && line_count(after) <= LLAMA_VIM_LINES.1 + 2;
        let start_slides = before.len() >= LEAST_WINDOW_BYTES
            && (from_fauxpilot || from_minuet || from_llama_vim || starts_inside_a_block(before));
        Self {
            heading: with_lf(heading),
            before: with_lf(before).trim_end_matches('\r').into(),
            after: with_lf(after),
            start_slides,
            end_slides: after.len() >= LEAST_WINDOW_BYTES && (start_slides || has_round_size),
        }
    }

    /// The path that the heading gives for the current file. Continue's ends with it, bare, after
    /// other files that it labels as Copilot labels this one.
    pub fn labelled_path(&self) -> Option<&str> {
        let mut texts = self.heading.lines().filter_map(comment).map(|(_, text)| text);
        let bare = texts.clone().next_back().filter(|text| is_path(text));
        bare.or_else(|| texts.find_map(|text| text.strip_prefix("Path: ")))
    }
}

pub fn with_lf(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}

fn line_count(text: &str) -> usize {
    text.bytes().filter(|&byte| byte == b'\n').count()
}

/// Each line with its line end, and not the one that the cursor is in.
fn whole_lines(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split_inclusive('\n').filter(|line| line.ends_with('\n'))
}

/// A file does not begin with an indented line or a closing bracket, and most windows do.
fn starts_inside_a_block(text: &str) -> bool {
    let first = text.lines().find(|line| !line.trim().is_empty());
    first.is_some_and(|line| line.starts_with("  ") || line.starts_with(['\t', ')', ']', '}']))
}

fn heading_length(text: &str) -> usize {
    // Continue begins with an empty line when it has nothing to quote.
    let blank = usize::from(text.starts_with('\n'));
    let lines = whole_lines(&text[blank..]);
    let labels = lines.clone().take(MOST_LABEL_LINES).take_while(|line| is_label(line)).count();
    let Some(first) = lines.clone().next().filter(|_| labels > 0) else { return 0 };

    let mark = comment(first).map_or("#", |(mark, _)| mark);
    let comments = lines.clone().take_while(|line| line.starts_with(mark));
    let texts = comments.map(|line| comment(line).map_or("", |(_, text)| text));
    let is_quote = |text: &str| COPILOT_QUOTES.iter().any(|quote| text.starts_with(quote));
    let count = if texts.clone().nth(labels).is_some_and(is_quote) {
        texts.count()
    } else if first.contains("Path: ") {
        // Continue quotes each file below its path, and ends with the current file's bare path.
        texts.clone().position(is_path).map_or(labels, |index| labels.max(index + 1))
    } else {
        labels
    };
    blank + lines.take(count).map(str::len).sum::<usize>()
}

fn is_label(line: &str) -> bool {
    let says = |text: &str| {
        let starts_with =
            |label: &str| text.get(..label.len()).is_some_and(|it| it.eq_ignore_ascii_case(label));
        LABELS.into_iter().any(starts_with) || text.starts_with("#!") || is_path(text)
    };
    line.starts_with("#!") || comment(line).is_some_and(|(_, text)| says(text))
}

fn is_path(text: &str) -> bool {
    let is_plain = |c: char| c.is_alphanumeric() || "./\\_-".contains(c);
    let is_extension = |text: &str| !text.is_empty() && text.chars().all(char::is_alphabetic);
    text.chars().all(is_plain) && text.rsplit_once('.').is_some_and(|(_, end)| is_extension(end))
}

/// A comment's mark, in whatever language, and its text.
fn comment(line: &str) -> Option<(&str, &str)> {
    let (mark, text) = line.split_once(' ')?;
    let is_mark = (1..=4).contains(&mark.len()) && mark.chars().all(|c| c.is_ascii_punctuation());
    is_mark.then(|| (mark, text.trim_end()))
}
