//! Cuts holes into files of many languages, and has a stand-in model write the true text back.
//!
//! The suggestion must be that text: not cut short, and without any of what the file already has.
//! `WINGBEAT_FITTING_FILES=FOLDER` runs these tests on the files of another folder.

use std::path::PathBuf;

use fastrand::Rng;
use tokenizers::utils::SysRegex;

use super::editor::cursor;
use crate::{Block, BlockRule, Suggestion};

/// The most holes of one kind in one file.
const HOLES: usize = 300;

/// The text that is missing, and what the model writes after it.
struct Hole<'a> {
    before: &'a str,
    missing: &'a str,
    after: String,
    overrun: String,
}

/// Runs each hole that `cut` finds in each file, and fails with those whose suggestion is wrong.
fn check(ends_with_block: bool, cut: for<'a> fn(&'a str, &mut Rng) -> Vec<Hole<'a>>) {
    let own = || concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/languages").into();
    let folder: PathBuf = std::env::var_os("WINGBEAT_FITTING_FILES").map_or_else(own, Into::into);
    let (mut count, mut wrong) = (0, Vec::new());
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let (text, mut random) = (std::fs::read_to_string(&path).unwrap(), Rng::with_seed(1));
        let holes = cut(&text, &mut random);
        for Hole { before, missing, after, overrun } in random.choose_multiple(holes, HOLES) {
            let cursor = cursor(before, &after);
            let rule = BlockRule::AtCursor { next_indent: cursor.next_indent() };
            let block = ends_with_block.then(|| Block::new(rule, cursor.line(), &after));
            let mut suggestion = Suggestion::within(block).fitted_to(&cursor);
            let (shown, _) = suggestion.push(&[missing, &overrun].concat(), true);
            count += 1;
            if shown.trim_end() != missing.trim_end() {
                let (name, line) = (path.display(), cursor.line());
                let rest: String = after.chars().take(30).collect();
                wrong.push(format!("{name}: {line:?} {missing:?} {rest:?} got {shown:?}"));
            }
        }
    }
    assert!(count >= 20, "only {count} holes");
    assert!(wrong.is_empty(), "{} of {count} are wrong:\n{}", wrong.len(), wrong.join("\n"));
}

fn random_place(text: &str, start: usize, end: usize, random: &mut Rng) -> usize {
    (start..=random.usize(start..=end)).rfind(|&at| text.is_char_boundary(at)).unwrap()
}

fn line_end(text: &str, at: usize) -> usize {
    text[at..].find('\n').map_or(text.len(), |length| at + length)
}

fn indent(line: &str) -> usize {
    line.len() - line.trim_start().len()
}

/// The lines with text, each with the place at which it starts.
fn lines(text: &str) -> Vec<(usize, &str)> {
    let lines = text.lines().map(|line| (line.as_ptr().addr() - text.as_ptr().addr(), line));
    lines.filter(|(_, line)| !line.trim().is_empty()).collect()
}

/// Pairs of brackets or quotes on one line, as the places of the opener and the closer. A regular
/// expression finds the strings, so that this shares nothing with the code under test.
fn pairs(text: &str) -> Vec<(usize, usize)> {
    let pattern =
        r#"\\.|"(\\.|""|[^"\\\n$])*"|\B'(\\.|''|[^'\\\n])*'(?=$|[ ,;:)\]}])|[\[\](){}\n]"#;
    let (mut pairs, mut open) = (Vec::new(), Vec::new());
    for (start, end) in SysRegex::new(pattern).unwrap().find_iter(text) {
        match text.as_bytes()[start] {
            b'\n' => open.clear(),
            b'(' | b'[' | b'{' => open.push(start),
            b')' | b']' | b'}' => pairs.extend(open.pop().map(|opener| (opener, start))),
            b'"' | b'\'' => pairs.push((start, end - 1)),
            _ => {}
        }
    }
    pairs
}

#[test]
fn the_inside_of_brackets_or_quotes_is_filled_up_to_its_closer() {
    check(false, |text, _| {
        let hole = |(start, end): (usize, usize)| Hole {
            before: &text[..=start],
            missing: &text[start + 1..end],
            after: text[end..].into(),
            overrun: text[end..line_end(text, end)].to_owned() + "\n",
        };
        pairs(text).into_iter().map(hole).collect()
    });
}

#[test]
fn a_bracket_that_was_moved_to_the_next_line_is_not_closed_again() {
    check(false, |text, _| {
        let is_last_bracket = |&(start, end): &(usize, usize)| {
            text[start..].starts_with(['(', '[', '{']) && {
                text[end + 1..line_end(text, end)].trim_matches([';', ',']).is_empty()
            }
        };
        let hole = |(start, end): (usize, usize)| {
            let line = text[..start].rsplit('\n').next().unwrap();
            Hole {
                before: &text[..=start],
                missing: &text[start + 1..end],
                after: format!("\n{}{}", &line[..indent(line)], &text[end..]),
                overrun: text[end..line_end(text, end)].to_owned() + "\n",
            }
        };
        pairs(text).into_iter().filter(is_last_bracket).map(hole).collect()
    });
}

#[test]
fn the_rest_of_a_line_is_whole_and_the_lines_below_are_not_repeated() {
    check(false, |text, random| {
        let hole = |(start, line): (usize, &str)| {
            let end = start + line.len();
            let at = random_place(text, start + indent(line), end, random);
            let overrun = text[end..].split_inclusive('\n').take(20).collect();
            Hole {
                before: &text[..at],
                missing: &text[at..end],
                after: text[end..].into(),
                overrun,
            }
        };
        lines(text).into_iter().map(hole).collect()
    });
}

#[test]
fn a_block_keeps_the_line_that_ends_it_and_gets_nothing_after() {
    const ENDS: [&str; 9] = ["}", ")", "]", "fi", "done", "esac", "END", "</", "/>"];
    check(true, |text, random| {
        let lines = lines(text);
        let hole = |(index, &(start, header)): (usize, &(usize, &str))| {
            // The block runs to the first line at the header's level that ends one and opens none.
            let (later, level) = (&lines[index + 1..], indent(header));
            let is_end = |line: &str| {
                ENDS.iter().any(|end| line.trim_start().starts_with(end)) && !line.contains("done:")
            };
            let is_branch = |line: &str| {
                let word = line.split_whitespace().next().unwrap().to_lowercase();
                ["do", "begin", "else", "elif", "case", "default:"].contains(&&*word)
            };
            let opens = |at: usize| later.get(at + 1).is_some_and(|next| indent(next.1) > level);
            let is_inside = |at: usize| {
                let line = later[at].1;
                indent(line) > level
                    || (indent(line) == level && (is_branch(line) || is_end(line)) && opens(at))
            };
            let last = (0..later.len()).find(|&at| !is_inside(at)).filter(|&last| last > 0)?;
            let (last_start, last_line) = later[last];
            let starts_block = !is_end(header) && !is_branch(header) && !header.ends_with(';');
            let is_whole = indent(later[0].1) > level || header.ends_with('{') || opens(0);
            if !(starts_block && is_whole && is_end(last_line) && indent(last_line) == level) {
                return None;
            }
            let at = random_place(text, start + level + 1, start + header.len(), random);
            let end = last_start + last_line.len();
            let overrun = format!("\n{}another(statement)\n", &header[..level]);
            Some(Hole {
                before: &text[..at],
                missing: &text[at..end],
                after: text[end..].into(),
                overrun,
            })
        };
        lines.iter().enumerate().filter_map(hole).collect()
    });
}
