//! Reads what a plugin has sent of a file: the lines that it put first, and whether the rest is the
//! whole file or a window that slides as one types. No plugin says which.

use super::closers::{without_closers, without_closing_lines};
use super::file_top::begins_like_a_file;
use crate::Cursor;

/// Less text than this before the cursor is quick to compute again, and is never cut.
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
/// minuet sends this many characters before the cursor, unless it is set otherwise.
const MINUET_CHARACTERS: usize = 12_000;

/// The text has LF line ends and no byte order mark.
pub struct Excerpt {
    /// The whole lines that a plugin puts before its window, and that do not slide with it.
    pub heading: String,
    pub before: String,
    pub after: String,
    /// Whether the text seems to be a window, whose ends move as the user types.
    pub is_window: bool,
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

        // llama.vim's suffix also ends the cursor's line, and may end with an empty one.
        let from_llama_vim =
            line_count(before) == LLAMA_VIM_LINES.0 && line_count(after) <= LLAMA_VIM_LINES.1 + 2;
        let is_known =
            from_fauxpilot || from_llama_vim || before.chars().count() == MINUET_CHARACTERS;
        // A script's top is its shebang, whatever comes next.
        let has_top = heading.starts_with("#!/") || begins_like_a_file(before);
        let is_window = before.len() >= LEAST_WINDOW_BYTES && (is_known || !has_top);
        let before = with_lf(before).trim_end_matches('\r').into();
        Self { heading: with_lf(heading), before, after: with_lf(after), is_window }
    }

    /// Takes out of `after` the closing brackets and quotes that stand directly after the cursor.
    pub fn omit_closers(&mut self, cursor: &Cursor) {
        let kept = match cursor.next_line_indent {
            // Copilot's suffix begins at the next line's text, and does so afterwards too.
            Some(_) => without_closing_lines(&self.after).trim_start(),
            None => without_closers(cursor.line(), &self.after),
        };
        self.after.drain(..self.after.len() - kept.len());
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

/// What the plugin will keep of `before` when the cursor is one line further down. It matters only
/// for llama.vim, whose window is recognised by its number of lines.
pub fn slide_down(before: &str) -> &str {
    let is_full = line_count(before) == LLAMA_VIM_LINES.0;
    before.split_once('\n').filter(|_| is_full).map_or(before, |(_, later)| later)
}

fn line_count(text: &str) -> usize {
    text.bytes().filter(|&byte| byte == b'\n').count()
}

/// Each line with its line end, and not the one that the cursor is in.
fn whole_lines(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split_inclusive('\n').filter(|line| line.ends_with('\n'))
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
