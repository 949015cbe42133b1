//! The prompt for a cursor in a file, laid out so that the next keystroke changes only its end.
//!
//! It is a function of the request alone. The cache's contents never choose it.

use clap::ValueEnum;
use serde::Serialize;
use wingbeat_core::Error;

use super::cuts::{last_bytes, middle_start, steady_end, steady_start};
use super::excerpt::{Excerpt, with_lf};
use super::fim::Fim;
use super::healing::{Healing, REACH_BYTES, heal};
use super::other_files::{as_paragraphs, first_and_last_lines};
use super::repository::Files;
use super::ruler::Ruler;
use crate::{Cursor, TextModel};

/// Other files get at most one in this many tokens of the least room.
const OTHER_FILES_SHARE: usize = 3;
/// A heading may have one in this many of those tokens again, whatever the other files take.
const HEADING_SHARE: usize = 4;
/// Beside a long prefix, the suffix gets one in this many of the file's tokens.
const SUFFIX_SHARE: usize = 4;
/// The suffix is computed again whenever the middle's start moves, which is once in so many lines.
const MIDDLE_LINES: usize = 24;
/// A suffix of this many tokens is cheap to compute again on each new line.
const SHORT_SUFFIX_TOKENS: usize = 16;

/// Where the last lines before the cursor go, in a format that has a middle marker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum BegunLines {
    /// After the middle marker, so that a keystroke computes only a few tokens
    #[default]
    Middle,
    /// In the prefix, as most clients put them; each keystroke computes the suffix again
    Prefix,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    pub is_healed: bool,
    pub begun_lines: BegunLines,
}

/// The tokens that a cursor's prompt may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    tokens: usize,
    /// This does not depend on `max_tokens`, so a warm-up request gets the same other files.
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
        let files = Files::read(cursor, excerpt.labelled_path());
        // A client that wrote a preamble has laid out the repository itself.
        let is_ours = files.have_paths() && cursor.preamble.is_empty();
        let ([mut front, mut quoted], texts) = match fim.and_then(|fim| fim.repository) {
            Some(repository) if is_ours => {
                (repository.lay_out(plain, &files, share)?, files.unnamed)
            }
            _ => (Default::default(), cursor.snippets.iter().map(|it| &*it.text).collect()),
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
                let (earlier, middle) = before.split_at(self.split(fim, &before, suffix.len())?);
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
        let Excerpt { before, after, start_slides, end_slides, .. } = &self.excerpt;
        let after = if self.fim.is_some() { after } else { "" };
        let share = room / SUFFIX_SHARE;
        let mut suffix = self.ruler.start(after, share)?;
        let prefix = self.ruler.end(before, room - suffix.tokens)?;
        let keeps_top = prefix.is_whole && !start_slides;
        if keeps_top && !suffix.is_whole {
            suffix = self.ruler.start(after, room - prefix.tokens)?;
            if !suffix.is_whole {
                // The prefix takes its room a share at a time, so that typing seldom moves the end.
                let spare = room.saturating_sub(prefix.tokens.next_multiple_of(share.max(1)));
                suffix = self.ruler.start(after, spare.max(share))?;
            }
        }
        let start = if keeps_top { 0 } else { steady_start(before, before.len() - prefix.bytes) };
        let keeps_end = suffix.is_whole && !end_slides;
        let end = if keeps_end { after.len() } else { steady_end(after, suffix.bytes) };
        Ok((&before[start..], &after[..end]))
    }

    /// Where the prefix ends. The text from there to the cursor goes after the middle marker. To the
    /// model it is a middle already begun, so it can be healed, and typing only appends to it.
    fn split(&self, fim: &Fim, before: &str, suffix_tokens: usize) -> Result<usize, Error> {
        let is_suffix_cheap = fim.is_suffix_first() || suffix_tokens <= SHORT_SUFFIX_TOKENS;
        Ok(match self.style.begun_lines {
            _ if !fim.has_middle_marker() => before.len(),
            BegunLines::Middle => {
                middle_start(before, if is_suffix_cheap { 1 } else { MIDDLE_LINES })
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
