//! The prompt for a cursor in a file, laid out so that the next keystroke changes only its end.
//!
//! It is a function of the request alone. The cache's contents never choose it.

use std::ops::RangeInclusive;

use clap::ValueEnum;
use serde::Serialize;
use wingbeat_core::Error;

use super::cuts::{last_bytes, middle_start, steady_start};
use super::excerpt::{Excerpt, with_lf};
use super::fim::Fim;
use super::healing::{Healing, REACH_BYTES, heal};
use super::other_files::{as_paragraphs, first_and_last_lines};
use super::repository::{Files, steady_snippets};
use super::ruler::Ruler;
use crate::{Cursor, TextModel};

/// Other files get at most 1/3 of the prompt.
const OTHER_FILES_SHARE: usize = 3;
/// What a plugin puts above the file may always have 1/4 of that share, even if other files fill it.
const HEADING_SHARE: usize = 4;
/// The suffix is computed again whenever the cursor leaves its line, so it is kept short. It gets
/// 1/8 of the file's room, but at least `SUFFIX_TOKENS` as long as that is at most 1/4 of it.
const SUFFIX_SHARES: RangeInclusive<usize> = 4..=8;
const SUFFIX_TOKENS: usize = 240;
/// The suffix ends with a whole line, if that loses at most 1/8 of it.
const LINE_END_SHARE: usize = 8;
/// A text of at most this many tokens is never cut. Computing it again is cheap.
const SHORT_TEXT_TOKENS: usize = 512;
/// The suffix is computed again whenever the middle's start moves, and the middle whenever the
/// suffix changes. To balance the two, the start moves once in 8 to 24 lines: one line for each 30
/// tokens that the suffix may have.
const MIDDLE_LINES: RangeInclusive<usize> = 8..=24;
const SUFFIX_TOKENS_PER_MIDDLE_LINE: usize = 30;
/// A suffix of this many tokens is cheap to compute again on each new line.
const SHORT_SUFFIX_TOKENS: usize = 16;

/// Where the last lines before the cursor go, in a format that has a middle marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum BegunLines {
    /// After the middle marker, so that a keystroke computes only a few tokens
    Middle,
    /// In the prefix, as most clients put them; each keystroke computes the suffix again
    Prefix,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    pub is_healed: bool,
    /// Whether the suffix leaves out the closing brackets after the cursor, for the model to write.
    pub omits_closers: bool,
    /// With `None`, this follows from the model's format and from `is_healed`.
    pub begun_lines: Option<BegunLines>,
}

/// The tokens that a cursor's prompt may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    tokens: usize,
    /// The share of other files. It does not depend on `max_tokens`, so a warm-up request gets the
    /// same other files.
    other_files: usize,
}

impl Room {
    /// The output gets up to half of the `context`, and the prompt at most `editor_context`.
    pub fn new(context: usize, max_tokens: Option<usize>, editor_context: usize) -> Self {
        let left_by = |output: usize| (context - output.min(context / 2)).min(editor_context);
        Self {
            tokens: left_by(max_tokens.unwrap_or(context)),
            other_files: left_by(context) / OTHER_FILES_SHARE,
        }
    }

    pub fn tokens(self) -> usize {
        self.tokens
    }
}

impl TextModel {
    /// Where the last lines before a cursor go by default, with token healing on.
    pub fn begun_lines(&self) -> BegunLines {
        // With the suffix first, the usual layout is as cheap, and is the one that was trained.
        match self.fim.as_ref().is_some_and(Fim::is_suffix_first) {
            true => BegunLines::Prefix,
            false => BegunLines::Middle,
        }
    }

    /// Whether the text at the cursor is the end of the prompt. If not, the suffix follows it.
    pub fn typing_only_appends(&self, style: Style) -> bool {
        self.fim.as_ref().is_none_or(Fim::is_suffix_first)
            || self.begun_lines_in(style) == BegunLines::Middle
    }

    fn begun_lines_in(&self, style: Style) -> BegunLines {
        // Without healing, the middle would often end inside a token, which models finish badly.
        let usual = if style.is_healed { self.begun_lines() } else { BegunLines::Prefix };
        style.begun_lines.unwrap_or(usual)
    }

    /// A prompt that fits in `room`, and what its output must begin with.
    pub fn cursor_prompt(
        &self,
        cursor: &Cursor,
        room: Room,
        style: Style,
        salt: &[u8],
    ) -> Result<(Vec<u32>, Healing), Error> {
        let layout = Layout::new(self, cursor, style, room.other_files, salt)?;
        let mut file_room = room.tokens.saturating_sub(layout.fixed_tokens);
        let mut prompt = layout.prompt(file_room)?;
        // The cuts are made by estimate, so the prompt can come out a little long.
        while prompt.len() > room.tokens && file_room > 0 {
            file_room = file_room * room.tokens / prompt.len();
            prompt = layout.prompt(file_room)?;
        }
        prompt.drain(..prompt.len().saturating_sub(room.tokens));
        let healing =
            if style.is_healed { heal(&self.tokenizer, &mut prompt) } else { Healing::default() };
        Ok((self.never_empty(prompt), healing))
    }
}

/// The parts of a prompt that do not depend on where the file is cut.
struct Layout<'a> {
    model: &'a TextModel,
    /// `None` if the prompt only carries on from the cursor.
    fim: Option<&'a Fim>,
    style: Style,
    ruler: Ruler<'a>,
    /// The tokens before any fill-in-the-middle marker.
    front: Vec<u32>,
    /// The tokens that begin the prefix.
    quoted: Vec<u32>,
    excerpt: Excerpt,
    /// How many tokens those take, with the heading and the markers.
    fixed_tokens: usize,
}

impl<'a> Layout<'a> {
    fn new(
        model: &'a TextModel,
        cursor: &Cursor,
        style: Style,
        share: usize,
        salt: &'a [u8],
    ) -> Result<Self, Error> {
        let fim = model.fim.as_ref().filter(|_| cursor.after.is_some());
        let plain = Ruler { tokenizer: &model.tokenizer, salt, reads_markers: false };
        let marked = Ruler { reads_markers: true, ..plain };
        let ruler = if cursor.after.is_some() { plain } else { marked };

        let mut excerpt = Excerpt::read(cursor);
        if style.omits_closers {
            excerpt.omit_closers(cursor);
        }
        let files = Files::read(cursor, excerpt.labelled_path());
        // A client that wrote a preamble has laid out the repository itself.
        let is_ours = files.have_paths() && cursor.preamble.is_empty();
        let ([mut front, mut quoted], texts) = match fim.and_then(|fim| fim.repository) {
            Some(repository) if is_ours => {
                (repository.lay_out(plain, &files, share)?, files.unnamed)
            }
            _ => (Default::default(), steady_snippets(cursor).map(|it| &*it.text).collect()),
        };
        let paragraphs = as_paragraphs(plain, &texts, share - front.len() - quoted.len())?;
        match fim.is_some_and(Fim::is_suffix_first) {
            // Behind the suffix they could not be cached ahead of a keystroke.
            true => front = [paragraphs, front].concat(),
            false => quoted.extend(paragraphs),
        }
        if fim.is_some() {
            let left = share.saturating_sub(front.len() + quoted.len());
            let preamble = first_and_last_lines(marked, &with_lf(&cursor.preamble), left)?;
            front.splice(..0, marked.encode(&preamble, false)?);
        }

        let left = share.saturating_sub(front.len() + quoted.len()).max(share / HEADING_SHARE);
        excerpt.heading = first_and_last_lines(ruler, &excerpt.heading, left)?;
        let markers = model.tokenizer.start().len() + fim.map_or(0, |_| Fim::MARKERS);
        let heading = ruler.encode(&excerpt.heading, true)?.len();
        let fixed_tokens = markers + front.len() + quoted.len() + heading;
        Ok(Self { model, fim, style, ruler, front, quoted, excerpt, fixed_tokens })
    }

    /// The whole prompt, with about `room` tokens or fewer from around the cursor.
    fn prompt(&self, room: usize) -> Result<Vec<u32>, Error> {
        let (before, after) = self.cut(room)?;
        let before = [&self.excerpt.heading, before].concat();
        let prefix = |text| {
            let tokens = self.ruler.encode(text, !self.quoted.is_empty())?;
            Ok::<_, Error>([&self.quoted[..], &tokens].concat())
        };
        let mut prompt = self.front.clone();
        prompt.extend(match self.fim {
            Some(fim) => {
                let suffix = self.ruler.encode(after, true)?;
                let (earlier, middle) =
                    before.split_at(self.split(fim, &before, suffix.len(), room)?);
                fim.arrange(&prefix(earlier)?, &suffix, &self.ruler.encode(middle, true)?)
            }
            None if self.ruler.reads_markers && self.quoted.is_empty() => {
                self.model.written_tokens(&before, self.ruler.salt)?
            }
            None => prefix(&before)?,
        });
        let start = self.model.tokenizer.start();
        if !prompt.starts_with(start) {
            prompt.splice(..0, start.iter().copied());
        }
        Ok(prompt)
    }

    /// What stays of the text before the cursor, and of the text after it.
    fn cut(&self, room: usize) -> Result<(&str, &str), Error> {
        let Excerpt { before, after, is_window, .. } = &self.excerpt;
        let after = if self.fim.is_some() { after } else { "" };
        if self.fit_together(before, after, room.min(SHORT_TEXT_TOKENS))? {
            return Ok((before, after));
        }
        let suffix = self.ruler.start(after, suffix_room(room))?;
        let prefix = self.ruler.end(before, room - suffix.tokens)?;
        let keeps_top = prefix.is_whole && !is_window;
        let start = if keeps_top { 0 } else { steady_start(before, before.len() - prefix.bytes) };

        let is_near = |end: &usize| suffix.bytes - end <= suffix.bytes / LINE_END_SHARE;
        let line_end = after[..suffix.bytes].rfind('\n').map(|at| at + 1).filter(is_near);
        let keeps_end = suffix.is_whole && !is_window;
        let end = line_end.filter(|_| !keeps_end).unwrap_or(suffix.bytes);
        Ok((&before[start..], &after[..end]))
    }

    fn fit_together(&self, before: &str, after: &str, room: usize) -> Result<bool, Error> {
        if !Ruler::may_fit(before.len() + after.len(), room) {
            return Ok(false);
        }
        let suffix = self.ruler.start(after, room)?;
        Ok(suffix.is_whole && self.ruler.end(before, room - suffix.tokens)?.is_whole)
    }

    /// Where the prefix ends. The text from there to the cursor goes after the middle marker. To the
    /// model it looks like the start of its own output, and typing only appends to it.
    fn split(
        &self,
        fim: &Fim,
        before: &str,
        suffix_tokens: usize,
        room: usize,
    ) -> Result<usize, Error> {
        let is_suffix_cheap = fim.is_suffix_first() || suffix_tokens <= SHORT_SUFFIX_TOKENS;
        Ok(match self.model.begun_lines_in(self.style) {
            _ if !fim.has_middle_marker() => before.len(),
            BegunLines::Middle => {
                let lines = suffix_room(room) / SUFFIX_TOKENS_PER_MIDDLE_LINE;
                let lines = lines.clamp(*MIDDLE_LINES.start(), *MIDDLE_LINES.end());
                middle_start(before, if is_suffix_cheap { 1 } else { lines })
            }
            BegunLines::Prefix if self.style.is_healed => {
                let end = last_bytes(before, REACH_BYTES);
                let healing = heal(self.ruler.tokenizer, &mut self.ruler.encode(end, true)?);
                before.len() - last_bytes(before, healing.removed.len()).len()
            }
            BegunLines::Prefix => before.len(),
        })
    }
}

/// The most tokens of the suffix, if the file may have `room`.
fn suffix_room(room: usize) -> usize {
    SUFFIX_TOKENS.clamp(room / SUFFIX_SHARES.end(), room / SUFFIX_SHARES.start())
}
