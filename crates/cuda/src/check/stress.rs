//! The checks at real models' sizes. Only there do kernels fill the GPU, and run long enough for a
//! race to show.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use wingbeat_device::conformance::scoring::{self, Distance, Score};
use wingbeat_device::{DeviceSettings, Gpus, Quantization, Runner, conformance, quantize};
use wingbeat_model::synthetic::{self, Shape, Style};
use wingbeat_model::{Dtype, Model};

use super::crowd::Crowd;
use crate::attention;
use crate::attention::tiles::PAGE_TOKENS;
use crate::placement::budget::{Formats, MOST_CONTEXTS};
use crate::placement::pipeline::{Pipeline, Stage};
use crate::placement::selection;
use crate::step::tuning::Tuning;

/// An offset that a kernel cut to 32 bits would wrap here, in bytes, or at twice this, in values.
const WRAP_BYTES: usize = 4 << 30;
/// Of one layer, where the GPU has room.
const CACHE_BYTES: usize = 9 << 30;

/// Opens a model on the CPU, which this crate does not depend on.
pub type OpenCpu = fn(&Model, &DeviceSettings) -> Result<Box<dyn Runner>>;

/// Two layers of a model, with random weights.
#[derive(Clone, Copy)]
pub struct RealSize {
    pub name: &'static str,
    style: Style,
    shape: Shape,
    quantization: Option<Quantization>,
    rounds: usize,
}

/// A smaller vocabulary spares the host's time, and the first model has a large one.
const SMALLER: Shape = Shape { vocab: 32_000, ..Shape::QWEN_CODER_SMALL };

/// How much is run.
struct Scale {
    /// Of the long sequence, and how many of its last positions the CPU scores too.
    tokens: usize,
    compared: usize,
    /// The last is the most.
    row_counts: &'static [usize],
    /// Steps of one size in a row, which must be enough for a graph to be replayed.
    steps: usize,
    /// How many sequences decode together, of which the last is the most, and their longest prompt.
    crowds: &'static [usize],
    longest_prompt: usize,
}

/// The sequence is longer than a span of attention, and the row counts lie on both sides of each tile's.
const REAL: Scale = Scale {
    tokens: 2200,
    compared: 256,
    row_counts: &[1, 2, 3, 8, 9, 16, 32, 33, 64, 65, 128, 129, 256, 512, 1024, 2048],
    steps: 12,
    crowds: &[5, 24, 64],
    longest_prompt: 1500,
};

const REHEARSAL: Scale = Scale {
    tokens: 70,
    compared: 30,
    row_counts: &[1, 9, 66],
    steps: 3,
    crowds: &[3],
    longest_prompt: 8,
};

impl RealSize {
    const DENSE: Self = Self {
        name: "dense",
        style: Style::Llama,
        shape: Shape::QWEN_CODER_SMALL,
        quantization: None,
        rounds: 3,
    };
    const OTHER: Self = Self { shape: SMALLER, rounds: 1, ..Self::DENSE };
    pub const ALL: [Self; 5] = [
        Self::DENSE,
        Self { name: "int8", quantization: Some(Quantization::Int8), ..Self::OTHER },
        Self { name: "int4", quantization: Some(Quantization::Int4), ..Self::OTHER },
        Self {
            name: "experts",
            style: Style::Experts,
            shape: Shape { hidden: 2048, inner: 1536, heads: 32, kv_heads: 4, ..SMALLER },
            ..Self::OTHER
        },
        Self {
            name: "recurrent",
            style: Style::Hybrid,
            shape: Shape { hidden: 2048, inner: 6144, heads: 32, kv_heads: 16, ..SMALLER },
            ..Self::OTHER
        },
    ];

    /// Compares one pass with the CPU. Every other way to run the model must then give that pass's
    /// bits. Returns what it covered, or else says where they differ.
    pub fn check(self, gpus: Gpus, rehearsal: bool, open_cpu: OpenCpu) -> Result<String> {
        let tiny =
            Shape { hidden: 64, inner: 64, heads: 2, kv_heads: 1, head_size: 32, ..Shape::TINY };
        let (scale, shape, rounds) =
            if rehearsal { (REHEARSAL, tiny, 1) } else { (REAL, self.shape, self.rounds) };
        let (tuning, gpus) = (Tuning::from_environment()?, selection::open(gpus)?);
        let properties = Vec::from_iter(gpus.iter().map(|gpu| gpu.properties.clone()));
        let model = synthetic::model(self.style, Shape { layers: gpus.len().max(2), ..shape }, 1);
        let quantised = DeviceSettings { quantization: self.quantization, ..Default::default() };
        let on_cpu = quantize::apply(&model, &quantised);
        // The cache sizes itself by the context's length.
        let (mut model, page_bytes) =
            (on_cpu.clone(), attention::page_bytes(&model.spec.attention));
        model.spec.context_length = CACHE_BYTES / page_bytes * PAGE_TOKENS / MOST_CONTEXTS;
        let settings = DeviceSettings { max_rows: Some(scale.most_rows()), ..Default::default() };
        let formats = Formats::choose(&properties, &model, &settings)?;
        let load = |model: &Model, gpus, tuning| {
            let stages = Stage::evenly(gpus, model.layers.len());
            Pipeline::load(&stages, formats, tuning, model, &settings)
        };
        let tokens = scoring::random_tokens(&model, scale.tokens + 1, 2);

        // Several GPUs of one generation must give the bits of the first alone.
        let alike = properties.iter().all(|gpu| gpu.architecture == properties[0].architecture);
        let first = if alike { &gpus[..1] } else { &gpus[..] };
        let first_pass = |model: &Model| {
            let mut runner = load(model, first, tuning.without_launch_features())?;
            let scores = scale.score_in_first_pages(&mut runner, &tokens, scale.tokens)?;
            anyhow::Ok((runner, scores))
        };
        // Rounding sends some rows to other experts than f32 does, and at this size that alone makes
        // most of the allowed error. So every row takes every expert for the comparison with the CPU.
        let on_cpu = scoring::choosing_every_expert(on_cpu);
        let (mut runner, mut expected) =
            first_pass(&scoring::choosing_every_expert(model.clone()))?;
        let error = scale.compare_with_cpu(open_cpu, &on_cpu, formats.dtype, &tokens, &expected)?;
        if self.style == Style::Experts {
            drop(runner);
            (runner, expected) = first_pass(&model)?;
        }
        let most_sequences = scale.crowds[scale.crowds.len() - 1];
        let crowd = Crowd::new(&mut runner, &model, most_sequences, scale.longest_prompt)?;
        if gpus.len() > 1 {
            drop(runner);
            runner = load(&model, &gpus[..], tuning)?;
        }

        let needed = scale.tokens.div_ceil(PAGE_TOKENS);
        let mut pages = aliasing_pages(runner.capacity().pages, WRAP_BYTES / page_bytes, needed);
        let reach = (pages[pages.len() - 1] as usize + 1) * page_bytes;
        let ways =
            [0, tuning.overlap].map(|overlap| [0, tuning.graph_rows].map(|rows| (overlap, rows)));
        let ways = BTreeSet::from_iter(ways.concat());
        let mut random = fastrand::Rng::with_seed(3);
        for &(overlap, graph_rows) in (0..rounds).flat_map(|_| &ways) {
            let way = || format!("with overlap={overlap},graph_rows={graph_rows}");
            runner.retune(Tuning { overlap, graph_rows, ..tuning })?;
            for &rows in scale.row_counts {
                // What the pass before left in a page is then wrong for this one.
                random.shuffle(&mut pages);
                scale
                    .check_steps(&mut runner, &tokens, &pages, rows, &expected)
                    .with_context(way)?;
            }
            for &count in scale.crowds {
                crowd.check(&mut runner, count).with_context(way)?;
            }
        }
        Ok(format!(
            "{}error {error} against the CPU; one answer in {} passes of up to {most_sequences} \
             sequences, with pages up to {:.1} GiB into a layer's cache",
            if rehearsal { "rehearsed with a tiny model: " } else { "" },
            rounds * ways.len() * (scale.row_counts.len() + scale.crowds.len()),
            reach as f64 / f64::from(1 << 30),
        ))
    }
}

impl Scale {
    fn most_rows(&self) -> usize {
        self.row_counts[self.row_counts.len() - 1]
    }

    /// Scores the last `scored` positions in steps of `rows`, after the others in the largest steps.
    fn score(
        &self,
        runner: &mut dyn Runner,
        tokens: &[u32],
        pages: &[u32],
        rows: usize,
        scored: usize,
    ) -> Result<Vec<Score>> {
        let capacity = runner.capacity();
        let needed = self.tokens.div_ceil(capacity.page_tokens);
        ensure!(needed <= capacity.pages, "the check needs a cache of {needed} pages");
        let first = self.tokens - scored;
        let sizes = Vec::from_iter(cut(first, self.most_rows()).chain(cut(scored, rows)));
        scoring::score_in_steps(runner, tokens, pages, &sizes, first)
    }

    fn score_in_first_pages(
        &self,
        runner: &mut dyn Runner,
        tokens: &[u32],
        scored: usize,
    ) -> Result<Vec<Score>> {
        self.score(runner, tokens, &Vec::from_iter(0..self.tokens as u32), self.most_rows(), scored)
    }

    fn check_steps(
        &self,
        runner: &mut dyn Runner,
        tokens: &[u32],
        pages: &[u32],
        rows: usize,
        expected: &[Score],
    ) -> Result<()> {
        let scores = self.score(runner, tokens, pages, rows, self.tokens.min(self.steps * rows))?;
        for (position, score) in (self.tokens - scores.len()..).zip(&scores) {
            ensure!(
                *score == expected[position],
                "position {position} differs in steps of {rows} rows"
            );
        }
        Ok(())
    }

    /// The CPU computes in f32, with the same weights.
    fn compare_with_cpu(
        &self,
        open_cpu: OpenCpu,
        model: &Model,
        dtype: Dtype,
        tokens: &[u32],
        scores: &[Score],
    ) -> Result<Distance> {
        let settings = DeviceSettings {
            dtype: Some(Dtype::F32),
            cache_bytes: Some(256 << 20),
            max_rows: Some(self.most_rows()),
            ..Default::default()
        };
        let exact =
            self.score_in_first_pages(open_cpu(model, &settings)?.as_mut(), tokens, self.compared)?;
        let error = scoring::distance(&scores[self.tokens - self.compared..], &exact);
        let limit = conformance::tolerance(Some(dtype));
        ensure!(
            error.is_within(limit),
            "log-probabilities differ from the CPU's by {error}; the limit is {limit}"
        );
        Ok(error)
    }
}

/// The sizes of the steps that take this many tokens.
fn cut(tokens: usize, rows: usize) -> impl Iterator<Item = usize> {
    (0..tokens).step_by(rows).map(move |start| rows.min(tokens - start))
}

/// Runs of pages at the cache's ends, and where an offset that wrapped would land on the first run.
fn aliasing_pages(pages: usize, wrap: usize, run: usize) -> Vec<u32> {
    let starts = [0, wrap, 2 * wrap, pages.saturating_sub(run)];
    let listed = starts.into_iter().flat_map(|start| start..pages.min(start + run));
    BTreeSet::from_iter(listed.map(|page| page as u32)).into_iter().collect()
}
