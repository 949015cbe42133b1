//! A step (one forward pass over a batch) as the engine describes it to a device, and its outcome.
//! Both are flat lists of plain numbers, so that they can be refilled without allocating.

pub mod sampling;
pub mod states;

use std::ops::Range;

use crate::{Pool, Recurrence, Save};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// These page copies are done first, in order.
    pub copies: Vec<PageCopy>,
    pub window_copies: Vec<PageCopy>,
    /// The input token of each row.
    pub tokens: Vec<Token>,
    /// The segments cover the rows in order. All of a step's keys and values are written before any
    /// is read, so a segment may use a page that another fills in the same step.
    pub segments: Vec<Segment>,
    pub page_table: Vec<u32>,
    /// The page table for the [`crate::Windows`] pool, or empty if it equals `page_table`. An entry
    /// outside the window of its segment's rows may be any page.
    pub window_table: Vec<u32>,
    /// One for each segment, if the model has recurrent layers.
    pub recurrences: Vec<Recurrence>,
    pub saves: Vec<Save>,
    /// The samples are in row order, with at most one for each row.
    pub samples: Vec<Sample>,
    pub adjustments: Vec<Adjustment>,
    /// These are sorted by row and then by token, and no row has a token twice.
    pub overrides: Vec<Override>,
    /// The samples' masks of allowed tokens, concatenated.
    pub allowed: Vec<u32>,
}

/// Copies at least the first `tokens` slots of a page, in every layer of its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCopy {
    pub from: u32,
    pub to: u32,
    pub tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Known(u32),
    /// The token picked by the previous step's sample with this index, or 0 if that sample failed.
    Sampled(u32),
}

impl Token {
    pub fn id(self, last_picks: &[u32]) -> u32 {
        match self {
            Self::Known(id) => id,
            Self::Sampled(index) => last_picks[index as usize],
        }
    }
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub rows: Range<usize>,
    /// The position of the first row in its sequence.
    pub position: usize,
    /// A range of `page_table`, with the sequence's pages from position 0 through the last row.
    pub pages: Range<usize>,
}

/// How to pick a token from one row's logits. [`sampling`] defines the rule.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub row: usize,
    pub pick: Pick,
    pub repetition_penalty: f32,
    /// A range of `Step::adjustments`, with no token twice. A sequence's samples share one range,
    /// and differ from it by their rows' [`Override`]s.
    pub adjustments: Range<usize>,
    /// A range of `Step::adjustments` that applies to the row's input token. If it is not empty,
    /// that token's adjustment is replaced by the entry that names it, or else by the last entry.
    /// This lets a penalty count a [`Token::Sampled`], which the host does not know yet.
    pub if_input: Range<usize>,
    /// A range of `Step::allowed`: a bit mask of the tokens that may be picked, with 32 to a word,
    /// lowest bit first. Tokens past its end are not allowed. An empty range allows every token.
    pub allowed: Range<usize>,
    pub report: Option<Report>,
}

impl Sample {
    /// A sample from the unmodified logits.
    pub fn plain(row: usize, pick: Pick, report: Option<Report>) -> Self {
        Self {
            row,
            pick,
            repetition_penalty: 1.0,
            adjustments: 0..0,
            if_input: 0..0,
            allowed: 0..0,
            report,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pick {
    /// Picks this token, in order to get its log-probability.
    Given(u32),
    Best,
    Draw(Draw),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    /// This must be above 0.
    pub temperature: f32,
    /// A value of 0 turns this filter off.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub random_bits: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adjustment {
    pub token: u32,
    /// Whether the repetition penalty applies. It is applied before `add`.
    pub repeated: bool,
    /// Negative infinity bans the token.
    pub add: f32,
}

impl Adjustment {
    /// A wildcard token id, used in the last entry of [`Sample::if_input`].
    pub const OTHER: u32 = u32::MAX;
}

/// Replaces a token's shared adjustment for one row's sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Override {
    pub row: u32,
    pub adjustment: Adjustment,
}

/// Asks for the picked token's log-probability, and for the `top` likeliest tokens'.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Report {
    /// At most [`Report::MAX_TOP`].
    pub top: usize,
    /// `None` reports the model's raw distribution. Beam search gives a temperature, and gets the
    /// distribution after the adjustments at that temperature, without the banned tokens.
    pub adjusted_at: Option<f32>,
}

impl Report {
    pub const MAX_TOP: usize = 128;
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// One for each of the step's samples.
    pub picks: Vec<Picked>,
    pub top: Vec<(u32, f32)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Picked {
    /// `None` if a logit was not finite, or every token was banned.
    pub token: Option<u32>,
    /// This is 0 if no report was requested.
    pub logprob: f32,
    /// A range of `Outcome::top`, sorted best first, with ties going to the lower id.
    pub top: Range<usize>,
}

impl Step {
    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    pub fn table(&self, pool: Pool) -> &[u32] {
        match pool {
            Pool::Windows if !self.window_table.is_empty() => &self.window_table,
            _ => &self.page_table,
        }
    }

    pub fn pages(&self, pool: Pool, segment: &Segment) -> &[u32] {
        &self.table(pool)[segment.pages.clone()]
    }

    pub fn copies_in(&self, pool: Pool) -> &[PageCopy] {
        if pool == Pool::Windows { &self.window_copies } else { &self.copies }
    }

    /// The range of `overrides` that belongs to a sample.
    pub fn overrides_of(&self, sample: &Sample) -> Range<usize> {
        let before = |row| self.overrides.partition_point(|each| (each.row as usize) < row);
        before(sample.row)..before(sample.row + 1)
    }

    /// Whether each row is in exactly one segment, in order.
    pub fn segments_cover_rows(&self) -> bool {
        let end = self.segments.iter().try_fold(0, |end, Segment { rows, .. }| {
            (rows.start == end && rows.end >= end).then_some(rows.end)
        });
        end == Some(self.rows())
    }

    /// Each row's segment and position, in row order.
    pub fn placed_rows(&self) -> impl Iterator<Item = (&Segment, usize)> {
        let segments = self.segments.iter();
        segments.flat_map(|segment| {
            (0..segment.rows.len()).map(move |i| (segment, segment.position + i))
        })
    }

    pub fn clear(&mut self) {
        self.copies.clear();
        self.tokens.clear();
        self.segments.clear();
        self.page_table.clear();
        self.window_copies.clear();
        self.window_table.clear();
        self.recurrences.clear();
        self.saves.clear();
        self.samples.clear();
        self.adjustments.clear();
        self.overrides.clear();
        self.allowed.clear();
    }
}

/// Appends the mask of `tokens`, which is empty if there are none.
pub fn write_mask(tokens: impl Iterator<Item = u32>, masks: &mut Vec<u32>) {
    let start = masks.len();
    for token in tokens {
        let word = start + token as usize / 32;
        masks.resize(masks.len().max(word + 1), 0);
        masks[word] |= 1 << (token % 32);
    }
}

/// The tokens that a mask allows, in ascending order.
pub fn masked_tokens(mask: &[u32]) -> impl Iterator<Item = u32> + Clone {
    let words = (0..).zip(mask).filter(|(_, word)| **word != 0);
    words.flat_map(|(index, word)| {
        (0..32).filter(move |bit| word >> bit & 1 == 1).map(move |bit| 32 * index + bit)
    })
}

impl Outcome {
    pub fn clear(&mut self) {
        self.picks.clear();
        self.top.clear();
    }
}
