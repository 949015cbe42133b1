//! Finds the pieces of other files that are most relevant to a cursor.
//!
//! Files are ranked by the query's words that they have, with rare words counting most. The best
//! few are read, and each run of lines in them is scored in the same way.

use std::collections::HashMap;
use std::sync::Arc;

use fnv::FnvHashMap;
use serde::Serialize;

use super::index::Index;
use super::paths::{Language, may_quote};
use super::query::{Matches, Query, bits};
use super::words::{Word, identifiers, words};

const FILES_READ: usize = 16;
const BYTES_READ: usize = 768 << 10;
/// An open or imported file counts this much more, and one in the same folder a little more.
const OPEN_BOOST: f32 = 1.3;
const IMPORTED_BOOST: f32 = 1.3;
const SAME_FOLDER_BOOST: f32 = 1.15;
/// A snippet has some lines that resemble the ones before the cursor, and then the lines that show
/// how such code goes on. They are short, as a small prompt has room for only 30 lines of them.
const MATCHED_LINES: usize = 6;
const FOLLOWING_LINES: usize = 4;
/// A snippet ends before a line that is longer than this.
const LINE_BYTES: usize = 240;
/// The line that defines a word of the query counts as this many more uses of it.
const DEFINITION_BONUS: f32 = 1.0;
const DEFINITION_KEYWORDS: &str =
    "class const def enum fn fun func function interface struct trait type";
/// Once a snippet has a word, the word counts this much for the next ones, which makes them differ.
const REPEAT_DISCOUNT: f32 = 0.7;
/// A GPU's prompt has room for about this many. The server keeps the last ones that fit.
const SNIPPETS: usize = 16;

#[derive(Serialize)]
pub struct Snippet {
    pub filename: String,
    pub text: String,
}

pub struct Source {
    pub name: Arc<str>,
    pub text: Arc<str>,
    boost: f32,
}

/// A possible snippet.
struct Window<'a> {
    source: &'a Source,
    first_line: usize,
    lines: &'a [Line<'a>],
    matches: Matches,
    defined: Matches,
}

struct Line<'a> {
    text: &'a str,
    matches: Matches,
}

/// The most relevant files for the one named `current`, best first. `open` has the editor's text
/// of the open ones. This also weighs the query's words by how rare they are.
pub fn best_files(
    index: &Index,
    (current, language): (&str, Language),
    open: &HashMap<String, Arc<str>>,
    query: &mut Query,
) -> Vec<Source> {
    let folder = |name: &str| name.rfind('/').unwrap_or(0);
    let mut files_with_word = [0; Matches::BITS as usize];
    let mut ranked = Vec::new();
    let files = index.files();
    for (name, file) in files.iter().filter(|(_, file)| file.language == language) {
        let matches = query.matches(|word| file.words.contains(word));
        bits(matches).for_each(|bit| files_with_word[bit] += 1);
        let boosts = [
            (open.contains_key(&**name), OPEN_BOOST),
            (query.imports(file.module), IMPORTED_BOOST),
            (name[..folder(name)] == current[..folder(current)], SAME_FOLDER_BOOST),
        ];
        let boost: f32 = boosts.iter().filter(|(applies, _)| *applies).map(|it| it.1).product();
        ranked.push((0.0, name, matches, boost));
    }
    for (term, count) in query.terms.iter_mut().zip(files_with_word) {
        term.weight *= ((ranked.len() as f32 + 1.0) / (count as f32 + 0.5)).ln();
    }
    ranked.retain(|(_, name, matches, _)| *matches != 0 && ***name != *current);
    ranked
        .iter_mut()
        .for_each(|(score, _, matches, boost)| *score = query.score(*matches) * *boost);
    ranked.sort_by(|one, other| other.0.total_cmp(&one.0));
    let best: Vec<_> = ranked.iter().take(FILES_READ).map(|it| (it.1.clone(), it.3)).collect();
    drop(files);

    let mut room = BYTES_READ;
    let read = |(name, boost): (Arc<str>, f32)| {
        let text = open.get(&*name).cloned().or_else(|| index.read(&name).map(Arc::from))?;
        room = room.checked_sub(text.len())?;
        may_quote(&text).then_some(Source { name, text, boost })
    };
    best.into_iter().filter_map(read).collect()
}

/// The best snippets of `sources`, the most relevant last.
pub fn best_snippets(sources: &[Source], mut query: Query) -> Vec<Snippet> {
    let bit_of: FnvHashMap<Word, Matches> =
        query.terms.iter().enumerate().map(|(bit, term)| (term.word, 1 << bit)).collect();
    let lines: Vec<_> = sources.iter().map(|source| lines_of(&source.text, &bit_of)).collect();
    let mut windows: Vec<Window> = Vec::new();
    for (source, lines) in sources.iter().zip(&lines) {
        let starts = (0..lines.len()).filter(|&line| lines[line].matches != 0);
        windows.extend(starts.filter_map(|line| Window::new(source, lines, line, &bit_of)));
    }
    let mut snippets = Vec::new();
    while snippets.len() < SNIPPETS {
        let scores = windows.iter().map(|window| window.score(&query)).enumerate();
        let Some((best, _)) = scores.rev().max_by(|one, other| one.1.total_cmp(&other.1)) else {
            break;
        };
        let best = windows.remove(best);
        windows.retain(|window| !window.repeats(&best));
        bits(best.matches).for_each(|bit| query.terms[bit].weight *= REPEAT_DISCOUNT);
        let text = best.lines.iter().flat_map(|line| [line.text, "\n"]).collect();
        snippets.push(Snippet { filename: best.source.name.to_string(), text });
    }
    snippets.reverse();
    snippets
}

/// The lines that have any text.
fn lines_of<'a>(text: &'a str, bit_of: &FnvHashMap<Word, Matches>) -> Vec<Line<'a>> {
    let line = |text| {
        let matches = words(text).filter_map(|word| bit_of.get(&word)).fold(0, |all, it| all | it);
        Line { text, matches }
    };
    text.trim_start_matches('\u{feff}')
        .lines()
        .filter(|it| !it.trim().is_empty())
        .map(line)
        .collect()
}

impl<'a> Window<'a> {
    fn new(
        source: &'a Source,
        lines: &'a [Line<'a>],
        first_line: usize,
        bit_of: &FnvHashMap<Word, Matches>,
    ) -> Option<Self> {
        let lines = &lines[first_line..];
        let kept = lines.iter().take(MATCHED_LINES + FOLLOWING_LINES);
        let lines = &lines[..kept.take_while(|line| line.text.len() <= LINE_BYTES).count()];
        let defined = defined_word(lines.first()?.text).and_then(|word| bit_of.get(&word));
        let matches = lines.iter().take(MATCHED_LINES).fold(0, |all, line| all | line.matches);
        Some(Self { source, first_line, lines, matches, defined: defined.copied().unwrap_or(0) })
    }

    fn score(&self, query: &Query) -> f32 {
        (query.score(self.matches) + DEFINITION_BONUS * query.score(self.defined))
            * self.source.boost
    }

    /// Whether the two overlap, or are copies of the same code.
    fn repeats(&self, other: &Self) -> bool {
        let overlaps = std::ptr::eq(self.source, other.source)
            && self.first_line.abs_diff(other.first_line) < MATCHED_LINES + FOLLOWING_LINES;
        overlaps || self.lines.iter().map(|it| it.text).eq(other.lines.iter().map(|it| it.text))
    }
}

/// The name after a keyword such as `def` or `class`, near the start of the line.
fn defined_word(line: &str) -> Option<Word> {
    let is_keyword = |word: &str| DEFINITION_KEYWORDS.split(' ').any(|keyword| keyword == word);
    let name = identifiers(line).take(5).skip_while(|word| !is_keyword(word)).nth(1)?;
    words(name).next()
}
