//! A step as the kernels read it, and its results as they write them: one list of words each way.
//!
//! The buffer holds the number of tiles, where the recurrences are, each row's token, each row's place
//! in each pool, the overflow flags, each sample's row, each sample's request, and then lists of any
//! length. So whatever a launch points at has an address that the numbers of rows and samples decide,
//! and a graph can be replayed.

use wingbeat_device::sampling::inverse_temperature;
use wingbeat_device::{Adjustment, Draw, Outcome, Pick, Picked, Pool, Report, Sample, Step, Token};
use wingbeat_model::AttentionSpec;

use crate::attention::tiles::{PAGE_TOKENS, Tile, Tiler};
use crate::driver::Address;

pub const REQUEST_WORDS: usize = 22;
pub const PICKED_WORDS: usize = 4;
const ADJUSTMENT_WORDS: usize = 3;
const RECURRENCE_WORDS: usize = 7;
const SAVE_WORDS: usize = 3;
/// The most that one sample adds to the results.
pub const RESULT_WORDS: usize = PICKED_WORDS + 2 * Report::MAX_TOP;

/// The values of `Request::pick` in `kernels/sample.cuh`.
enum PickCode {
    Given = 0,
    Best = 1,
    Draw = 2,
}

/// The values of `Request::report` in `kernels/sample.cuh`.
enum ReportCode {
    None = 0,
    Raw = 1,
    Adjusted = 2,
}

/// Where the parts of a step buffer are on the GPU.
#[derive(Clone, Copy, Default)]
pub struct Addresses {
    pub start: Address,
    pub ids: Address,
    /// This and `copies` have one for each of [`Pool::PAGED`].
    pub places: [Address; 2],
    pub overflows: Address,
    pub sample_rows: Address,
    pub requests: Address,
    pub tiles: Address,
    pub copies: [Address; 2],
}

#[derive(Default)]
pub struct StepBuffer {
    pub words: Vec<u32>,
    pub result_words: usize,
    /// In words.
    offsets: Addresses,
    tiles: Vec<Tile>,
}

impl StepBuffer {
    pub fn write(&mut self, step: &Step, tiler: &Tiler, spec: &AttentionSpec) {
        let Self { words, offsets, tiles, .. } = self;
        tiler.cut(step, tiles);
        words.clear();
        words.extend([tiles.len() as u32, 0]);

        offsets.ids = words.len() as u64;
        words.extend(step.tokens.iter().map(|token| match *token {
            Token::Known(id) => id,
            Token::Sampled(index) => !index,
        }));
        for (pool, offset) in Pool::PAGED.into_iter().zip(&mut offsets.places) {
            *offset = words.len() as u64;
            for (segment, position) in step.placed_rows() {
                let slot = step.pages(pool, segment)[position / PAGE_TOKENS] as usize * PAGE_TOKENS
                    + position % PAGE_TOKENS;
                words.extend([position as u32, slot as u32, spec.query_scale(position).to_bits()]);
            }
        }
        offsets.overflows = words.len() as u64;
        words.resize(words.len() + 1 + step.rows(), 0);
        offsets.sample_rows = words.len() as u64;
        words.extend(step.samples.iter().map(|sample| sample.row as u32));

        offsets.requests = words.len() as u64;
        let page_table =
            words.len() + REQUEST_WORDS * step.samples.len() + Tile::WORDS * tiles.len();
        let window_table = page_table + step.page_table.len();
        let tables =
            [page_table, if step.window_table.is_empty() { page_table } else { window_table }];
        let adjustments = window_table + step.window_table.len();
        let overrides = adjustments + ADJUSTMENT_WORDS * step.adjustments.len();
        let allowed = overrides + ADJUSTMENT_WORDS * step.overrides.len();
        let lists = Lists { ids: offsets.ids as usize, adjustments, overrides, allowed };
        self.result_words = PICKED_WORDS * step.samples.len();
        for sample in &step.samples {
            words.extend(request(step, sample, &lists, self.result_words));
            self.result_words += 2 * top(sample);
        }
        offsets.tiles = words.len() as u64;
        words.extend(tiles.iter().flat_map(|tile| tile.words(tables)));
        words.extend(&step.page_table);
        words.extend(&step.window_table);
        words.extend(step.adjustments.iter().flat_map(adjustment_words));
        words.extend(step.overrides.iter().flat_map(|each| adjustment_words(&each.adjustment)));
        words.extend(&step.allowed);
        for (pool, offset) in Pool::PAGED.into_iter().zip(&mut offsets.copies) {
            *offset = words.len() as u64;
            words.extend(
                step.copies_in(pool)
                    .iter()
                    .flat_map(|copy| [copy.from, copy.to, copy.tokens as u32]),
            );
        }
        words[1] = words.len() as u32;
        write_recurrences(step, words);
    }

    pub fn addresses(&self, start: Address) -> Addresses {
        let (offsets, at) = (&self.offsets, |words| start + 4 * words);
        Addresses {
            start,
            ids: at(offsets.ids),
            places: offsets.places.map(at),
            overflows: at(offsets.overflows),
            sample_rows: at(offsets.sample_rows),
            requests: at(offsets.requests),
            tiles: at(offsets.tiles),
            copies: offsets.copies.map(at),
        }
    }
}

/// Writes their number, then `Recurrence` of `kernels/recurrence.cuh` for each, and then the saves.
fn write_recurrences(step: &Step, words: &mut Vec<u32>) {
    words.push(step.recurrences.len() as u32);
    let saves = words.len() + RECURRENCE_WORDS * step.recurrences.len();
    for (segment, own) in step.segments.iter().zip(&step.recurrences) {
        let (rows, first_save) = (&segment.rows, saves + SAVE_WORDS * own.saves.start);
        let all = [
            rows.start,
            segment.position,
            segment.position + rows.len(),
            own.state as usize,
            own.settled,
            first_save,
            own.saves.len(),
        ];
        words.extend(all.map(|word| word as u32));
    }
    words.extend(
        step.saves
            .iter()
            .flat_map(|save| [save.state, save.tokens.start as u32, save.tokens.end as u32]),
    );
}

fn top(sample: &Sample) -> usize {
    sample.report.map_or(0, |report| report.top.min(Report::MAX_TOP))
}

fn adjustment_words(adjustment: &Adjustment) -> [u32; ADJUSTMENT_WORDS] {
    [adjustment.token, adjustment.repeated.into(), adjustment.add.to_bits()]
}

/// Where the lists that a request points into start, in words.
struct Lists {
    ids: usize,
    adjustments: usize,
    overrides: usize,
    allowed: usize,
}

/// `Request` of `kernels/sample.cuh`. `top_at` is a place in the results, in words.
fn request(step: &Step, sample: &Sample, lists: &Lists, top_at: usize) -> [u32; REQUEST_WORDS] {
    let Lists { ids, adjustments, overrides, allowed } = *lists;
    let own = step.overrides_of(sample);
    let unused = Draw { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, random_bits: 0 };
    let (pick, given, draw) = match sample.pick {
        Pick::Given(token) => (PickCode::Given, token, unused),
        Pick::Best => (PickCode::Best, 0, unused),
        Pick::Draw(draw) => (PickCode::Draw, 0, draw),
    };
    let (report, report_scale) = match sample.report {
        None => (ReportCode::None, 1.0),
        Some(Report { adjusted_at: None, .. }) => (ReportCode::Raw, 1.0),
        Some(Report { adjusted_at: Some(temperature), .. }) => {
            (ReportCode::Adjusted, inverse_temperature(temperature))
        }
    };
    [
        draw.random_bits as u32,
        (draw.random_bits >> 32) as u32,
        pick as u32,
        given,
        inverse_temperature(draw.temperature).to_bits(),
        draw.top_k,
        draw.top_p.to_bits(),
        draw.least_weight(),
        sample.repetition_penalty.to_bits(),
        (adjustments + ADJUSTMENT_WORDS * sample.adjustments.start) as u32,
        sample.adjustments.len() as u32,
        (overrides + ADJUSTMENT_WORDS * own.start) as u32,
        own.len() as u32,
        (ids + sample.row) as u32,
        (adjustments + ADJUSTMENT_WORDS * sample.if_input.start) as u32,
        sample.if_input.len() as u32,
        (allowed + sample.allowed.start) as u32,
        sample.allowed.len() as u32,
        report as u32,
        f32::to_bits(report_scale),
        top(sample) as u32,
        top_at as u32,
    ]
}

pub fn read_results(words: &[u32], samples: usize, outcome: &mut Outcome) {
    outcome.clear();
    for &[token, logprob, top_count, top_at] in &words.as_chunks::<PICKED_WORDS>().0[..samples] {
        let start = outcome.top.len();
        let top = &words[top_at as usize..].as_chunks().0[..top_count as usize];
        outcome.top.extend(top.iter().map(|&[token, logprob]| (token, f32::from_bits(logprob))));
        outcome.picks.push(Picked {
            token: (token != u32::MAX).then_some(token),
            logprob: f32::from_bits(logprob),
            top: start..outcome.top.len(),
        });
    }
}
