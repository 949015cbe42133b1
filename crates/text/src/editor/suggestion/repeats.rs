//! Ends a suggestion before lines that the file has next, or that go round in a loop.

use std::ops::Range;

use super::CLOSERS;
use super::lines_below::Line;
use super::nesting::Nesting;

/// The most lines in one round of a loop.
const LONGEST_LOOP: usize = 8;
/// Data often has a few equal lines, so a loop repeats at least this many.
const LEAST_LOOPED: usize = 5;

#[derive(Clone)]
pub struct Repeats {
    /// The cursor's line, and then the suggestion.
    text: String,
    /// Where in `text` the suggestion begins.
    cursor: usize,
    /// How much of `text` has been passed on, or was there before.
    passed: usize,
    /// The finished lines of `text`.
    lines: Vec<Range<usize>>,
    /// For each length of a loop, how many of the last lines equal the one so far above.
    looped: [usize; LONGEST_LOOP],
    /// The lines that would repeat the file, each as its indentation and its text.
    below: Vec<(usize, String)>,
    /// The line at which the suggestion began to repeat those, and how many it has repeated.
    copied: Option<(usize, usize)>,
    nesting: Nesting,
    /// Whether the present line would be a repeat if it equalled the file's next. The cursor's own
    /// line is none, and neither is one that closes a bracket of the suggestion's.
    may_copy: bool,
}

impl Repeats {
    /// `line` is the cursor's, up to the cursor.
    pub fn new(line: &str, below: &[Line]) -> Self {
        Self {
            text: line.into(),
            cursor: line.len(),
            passed: line.len(),
            lines: Vec::new(),
            looped: [0; LONGEST_LOOP],
            below: below.iter().map(|line| (line.indent, line.text.into())).collect(),
            copied: None,
            nesting: Nesting::at_cursor(line, ""),
            may_copy: line.trim().is_empty(),
        }
    }

    /// Adds to `out` what is no repeat, and says whether the suggestion has ended.
    pub fn push(&mut self, character: char, out: &mut String) -> bool {
        if character == '\n'
            && let Some(first) = self.end_line()
        {
            self.pass(self.end_before(first), out);
            return true;
        }
        self.text.push(character);
        let doubtful = self.first_doubtful_line();
        self.pass(doubtful.map_or(self.text.len(), |first| self.end_before(first)), out);
        false
    }

    /// The text is over. Says whether it ended in a repeat.
    pub fn finish(&mut self, out: &mut String) -> bool {
        let goes_on = self.copied.filter(|&(_, count)| self.begins_line_below(count));
        let first = self.end_line().or(goes_on.or(self.copied).map(|(first, _)| first));
        self.pass(first.map_or(self.text.len(), |first| self.end_before(first)), out);
        first.is_some()
    }

    /// Finishes the present line. If that settles a repeat, it gives the repeat's first line.
    fn end_line(&mut self) -> Option<usize> {
        let (index, range) = (self.lines.len(), self.line_start()..self.text.len());
        let line = &self.text[range.clone()];
        let suggested = &line[if index == 0 { self.cursor } else { 0 }..];
        self.nesting.read(&format!("{suggested}\n")).for_each(drop);
        for (looped, earlier) in self.looped.iter_mut().zip(self.lines.iter().rev()) {
            *looped = if self.text[earlier.clone()] == *line { *looped + 1 } else { 0 };
        }
        let Line { indent, text } = Line::read(line);
        if !text.is_empty() {
            let is_next =
                |at: usize| self.below.get(at).is_some_and(|it| (it.0, &*it.1) == (indent, text));
            let going_on = self.copied.filter(|&(_, count)| is_next(count));
            let begun = (self.may_copy && is_next(0)).then_some((index, 0));
            self.copied = going_on.or(begun).map(|(first, count)| (first, count + 1));
        }
        let copy = self.copied.filter(|&(_, count)| count == self.below.len());
        self.lines.push(range);
        let closes_below = self.below.first().is_some_and(|(_, text)| text.starts_with(CLOSERS));
        self.may_copy = self.nesting.balance <= 0 || !closes_below;
        // Code often says a thing twice. It is a loop once a third round has begun with a whole line.
        let loops = (1..)
            .zip(self.looped)
            .filter(|&(length, looped)| looped > length && looped >= LEAST_LOOPED);
        loops.map(|(_, looped)| index + 1 - looped).chain(copy.map(|(first, _)| first)).min()
    }

    /// The first line of the longest repeat that the present line may yet turn out to be in.
    fn first_doubtful_line(&self) -> Option<usize> {
        let (index, begun) = (self.lines.len(), &self.text[self.line_start()..]);
        let rounds = self.looped.iter().zip(self.lines.iter().rev());
        let loops = rounds.filter(|(_, earlier)| self.text[(*earlier).clone()].starts_with(begun));
        let copy = self.copied.filter(|&(_, count)| self.begins_line_below(count));
        let may_begin_one = (self.may_copy && self.begins_line_below(0))
            || (index > 0 && begun.trim_start().is_empty());
        let firsts = loops.map(|(looped, _)| index - looped).chain(copy.map(|(first, _)| first));
        firsts.chain(may_begin_one.then_some(index)).min()
    }

    fn begins_line_below(&self, index: usize) -> bool {
        let Line { indent, text: begun } = Line::read(&self.text[self.line_start()..]);
        let begins = |line: &(usize, String)| line.0 == indent && line.1.starts_with(begun);
        self.below.get(index).is_some_and(|line| begun.is_empty() || begins(line))
    }

    fn line_start(&self) -> usize {
        self.lines.last().map_or(0, |line| line.end + 1)
    }

    /// Where the text ends if it stops before this line, and before any blank lines above it.
    fn end_before(&self, line: usize) -> usize {
        let start = self.lines.get(line).map_or(self.line_start(), |line| line.start);
        self.text[..start].trim_end().len()
    }

    fn pass(&mut self, end: usize, out: &mut String) {
        let end = end.max(self.passed);
        *out += &self.text[self.passed..end];
        self.passed = end;
    }
}
