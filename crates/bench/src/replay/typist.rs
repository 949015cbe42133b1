//! Someone makes a commit's changes by hand, in an editor that indents lines and closes brackets.
//!
//! The mix of actions is an assumption. It was not recorded from people.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::history::{ChangedFile, Hunk};
use super::{Action, Edit};

/// Of a larger commit, this many files are edited, and this many changes in a row in each.
const FILES: usize = 3;
const HUNKS: usize = 4;
/// The rest of a longer change is pasted, and the rest of a longer deletion is done at once.
const TYPED_LINES: usize = 12;
const DELETED_LINES: usize = 3;
/// The user lands this many lines above a change, and moves down to the line just above it.
const LANDING_LINES: RangeInclusive<usize> = 1..=4;
/// A plugin asks when the user hesitates, which is after this many characters.
const CHARACTERS_PER_REQUEST: RangeInclusive<usize> = 2..=8;
/// At each request, the chances that the user accepts the rest of the line, or makes a mistake.
const ACCEPT_CHANCE: f64 = 0.12;
const MISTAKE_CHANCE: f64 = 0.05;
/// The chance that the user looks at an earlier file before making a change.
const SWITCH_CHANCE: f64 = 0.3;

pub struct Typist {
    random: Rng,
    edits: Vec<Edit>,
    /// The file that is being edited, and its text above and below the part that is being changed.
    path: String,
    above: String,
    below: String,
}

impl Typist {
    pub fn new(seed: u64) -> Self {
        let (path, above, below) = Default::default();
        Self { random: Rng::with_seed(seed), edits: Vec::new(), path, above, below }
    }

    pub fn into_edits(self) -> Vec<Edit> {
        self.edits
    }

    pub fn choose_files(&mut self, paths: Vec<String>) -> Vec<String> {
        self.random.choose_multiple(paths, FILES)
    }

    pub fn edit_file(&mut self, file: &ChangedFile) {
        self.path.clone_from(&file.path);
        let first = self.random.usize(..=file.hunks.len().saturating_sub(HUNKS));
        for (index, hunk) in file.hunks[first..].iter().take(HUNKS).enumerate() {
            self.go_to(file, hunk, if index == 0 { Action::OpenFile } else { Action::Jump });
            self.maybe_switch_file();
            self.above = file.new[..hunk.new.start].concat();
            self.below = file.old[hunk.old.end..].concat();
            let (old, new) = (&file.old[hunk.old.clone()], &file.new[hunk.new.clone()]);
            if old.len() == new.len() && new.len() <= TYPED_LINES {
                self.change_lines(old, new);
            } else {
                self.delete_lines(old);
                self.insert_lines(new);
            }
        }
    }

    /// Records a request, with `left` and `right` between the fixed text above and below.
    fn ask(&mut self, action: Action, left: &str, right: &str) {
        let (before, after) = ([&self.above, left].concat(), [right, &self.below].concat());
        self.edits.push(Edit { action, path: self.path.clone(), before, after });
    }

    fn go_to(&mut self, file: &ChangedFile, hunk: &Hunk, mut action: Action) {
        let (done, to_do) = (&file.new[..hunk.new.start], file.old[hunk.old.start..].concat());
        if done.is_empty() {
            (self.above, self.below) = (String::new(), to_do);
            return self.ask(action, "", "");
        }
        for line in done.len().saturating_sub(self.random.usize(LANDING_LINES))..done.len() {
            self.above = done[..line].concat();
            self.below = done[line + 1..].concat() + &to_do;
            self.ask(action, done[line].trim_end_matches('\n'), "\n");
            action = Action::Move;
        }
    }

    fn maybe_switch_file(&mut self) {
        let elsewhere = self.edits.iter().rfind(|edit| edit.path != self.path);
        if let (Some(there), Some(here)) = (elsewhere.cloned(), self.edits.last().cloned())
            && self.random.f64() < SWITCH_CHANCE
        {
            self.edits
                .extend([there, here].map(|edit| Edit { action: Action::SwitchFile, ..edit }));
        }
    }

    /// Retypes only the part of each line that differs.
    fn change_lines(&mut self, old: &[String], new: &[String]) {
        let below = std::mem::take(&mut self.below);
        for (index, (was, is)) in old.iter().zip(new).enumerate() {
            let (start, rest) = is.split_at(common_bytes(was.chars(), is.chars()));
            let kept = common_bytes(was[start.len()..].chars().rev(), rest.chars().rev());
            let (changed, end) = rest.split_at(rest.len() - kept);
            self.above += start;
            self.below = [end, &old[index + 1..].concat(), &below].concat();
            self.ask(Action::EditLine, "", "");
            self.type_text(changed, 0);
            self.above += rest;
        }
    }

    fn delete_lines(&mut self, old: &[String]) {
        let old = &old[old.len().saturating_sub(DELETED_LINES)..];
        for deleted in 1..=old.len() {
            self.ask(Action::DeleteLine, "", &old[deleted..].concat());
        }
    }

    fn insert_lines(&mut self, new: &[String]) {
        let typed = new[..new.len().min(TYPED_LINES)].concat();
        let Some(typed) = typed.strip_suffix('\n') else { return };
        self.below.insert(0, '\n');
        self.ask(Action::NewLine, indentation(typed), "");
        self.type_text(typed, indentation(typed).len());
        if new.len() > TYPED_LINES {
            let all = new.concat();
            self.ask(Action::Paste, &all[..all.len() - 1], "");
        }
    }

    /// Types `text` from the byte `at` on.
    fn type_text(&mut self, text: &str, mut at: usize) {
        let (pairs, mut closers) = (bracket_pairs(text), String::new());
        while at < text.len() {
            let line = text[at..].split('\n').next().unwrap_or_default();
            let chance = self.random.f64();
            let (mut action, typed) = if line.is_empty() {
                (Action::NewLine, 1 + indentation(&text[at + 1..]).len())
            } else if chance < ACCEPT_CHANCE {
                (Action::Accept, line.len())
            } else if chance < ACCEPT_CHANCE + MISTAKE_CHANCE {
                self.ask(Action::Type, &format!("{}qz", &text[..at]), &closers);
                (Action::Backspace, 0)
            } else {
                let keys = line.chars().take(self.random.usize(CHARACTERS_PER_REQUEST));
                (Action::Type, keys.map(char::len_utf8).sum())
            };
            at += typed;
            let earlier = std::mem::replace(&mut closers, added_closers(text, &pairs, at));
            if action == Action::Type && earlier != closers {
                action = Action::Bracket;
            }
            self.ask(action, &text[..at], &closers);
        }
    }
}

fn indentation(line: &str) -> &str {
    &line[..line.len() - line.trim_start_matches([' ', '\t']).len()]
}

fn common_bytes(some: impl Iterator<Item = char>, others: impl Iterator<Item = char>) -> usize {
    some.zip(others).take_while(|(one, other)| one == other).map(|(one, _)| one.len_utf8()).sum()
}

/// Where each bracket or string of `text` opens and closes, with inner pairs before outer ones.
fn bracket_pairs(text: &str) -> Vec<(usize, usize)> {
    let (mut pairs, mut open) = (Vec::new(), Vec::<(usize, char)>::new());
    for (at, character) in text.char_indices() {
        let awaited = open.last().map(|&(_, closer)| closer);
        let closer = match character {
            _ if awaited == Some(character) => {
                pairs.extend(open.pop().map(|(start, _)| (start, at)));
                continue;
            }
            _ if matches!(awaited, Some('"' | '\'')) => {
                open.pop_if(|_| character == '\n');
                continue;
            }
            '(' => ')',
            '[' => ']',
            '{' => '}',
            // An editor does not close the apostrophe of `don't` or of `&'a`.
            '\'' if text[..at].ends_with(|c: char| c.is_alphanumeric() || "&<".contains(c)) => {
                continue;
            }
            '"' | '\'' => character,
            _ => continue,
        };
        open.push((at, closer));
    }
    pairs
}

/// What the editor has put after the cursor once `text[..at]` is typed. When Enter is pressed
/// directly after an opening bracket, the closing one moves to a line of its own.
fn added_closers(text: &str, pairs: &[(usize, usize)], at: usize) -> String {
    let mut closers = String::new();
    for &(start, end) in pairs.iter().filter(|&&(start, end)| start < at && at <= end) {
        let line_start = text[..end].rfind('\n').map_or(0, |line_end| line_end + 1);
        let is_on_later_line = text[start + 1..at].starts_with('\n') && at < line_start;
        if is_on_later_line {
            closers = closers + "\n" + indentation(&text[line_start..]);
        }
        closers += &text[end..=end];
    }
    closers
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edits(old: &str, new: &str, hunk: Hunk, seed: u64) -> Vec<Edit> {
        let lines = |text: &str| text.split_inclusive('\n').map(String::from).collect();
        let mut typist = Typist::new(seed);
        let (old, new, hunks) = (lines(old), lines(new), vec![hunk]);
        typist.edit_file(&ChangedFile { path: "a.rs".into(), old, new, hunks });
        typist.into_edits()
    }

    #[test]
    fn the_edits_lead_from_the_old_file_to_the_new_one() {
        let old = "fn f() {\n    é(1);\n    b();\n}\n";
        let long = format!(
            "fn f() {{\n{}    b();\n}}\n",
            "    if a {\n        g(\"(\");\n    }\n".repeat(5)
        );
        for (new, hunk, ranges) in [
            ("fn f() {\n    è(x[1]);\n    b(2);\n}\n", 1..3, 1..3),
            ("fn f() {\n}\n", 1..3, 1..1),
            ("use a::{b, c};\nfn f() {\n    é(1);\n    b();\n}\n", 0..0, 0..1),
            (&long, 1..2, 1..16),
        ] {
            for seed in 0..20 {
                let edits = edits(old, new, Hunk { old: hunk.clone(), new: ranges.clone() }, seed);
                let text = |edit: &Edit| [&*edit.before, &edit.after].concat();
                assert_eq!((&*text(&edits[0]), edits[0].action), (old, Action::OpenFile));
                assert_eq!(text(edits.last().unwrap()), new);
            }
        }
    }

    #[test]
    fn the_editor_closes_brackets_and_quotes() {
        let text = "f(a[\"(\"], || {\n    x\n})";
        let closers = |typed: &str| added_closers(text, &bracket_pairs(text), typed.len());
        assert_eq!(closers("f"), "");
        assert_eq!(closers("f(a[\"("), "\"])");
        assert_eq!(closers("f(a[\"(\"], || {"), "})");
        assert_eq!(closers("f(a[\"(\"], || {\n    x"), "\n})");
        assert_eq!(closers("f(a[\"(\"], || {\n    x\n"), "})");
    }
}
