//! The check at a real model's sizes. Only there do kernels fill the GPU, and run long enough for a
//! race to show.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use wingbeat_device::conformance::scoring;
use wingbeat_device::conformance::scoring::Score;
use wingbeat_device::{DeviceSettings, Gpus, Runner};
use wingbeat_model::synthetic;
use wingbeat_model::synthetic::{Shape, Style};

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

struct Scale {
    shape: Shape,
    tokens: usize,
    /// The last is the most.
    row_counts: &'static [usize],
    /// Steps of one size in a row, which must be enough for a graph to be replayed.
    steps: usize,
    rounds: usize,
}

/// The sequence passes a span of attention, and the row counts lie on both sides of each tile's.
const REAL: Scale = Scale {
    shape: Shape::QWEN_CODER_SMALL,
    tokens: 2200,
    row_counts: &[1, 2, 3, 8, 9, 16, 32, 33, 64, 65, 128, 129, 256, 512, 1024, 2048],
    steps: 12,
    rounds: 3,
};

const REHEARSAL: Scale = Scale {
    shape: Shape { hidden: 64, inner: 64, heads: 2, kv_heads: 1, head_size: 32, ..Shape::TINY },
    tokens: 70,
    row_counts: &[1, 9, 66],
    steps: 3,
    rounds: 1,
};

/// Says what it covered, or where bits differ.
pub fn check_at_scale(gpus: Gpus, rehearsal: bool) -> Result<String> {
    let scale = if rehearsal { REHEARSAL } else { REAL };
    let (tuning, gpus) = (Tuning::from_environment()?, selection::open(gpus)?);
    let properties = Vec::from_iter(gpus.iter().map(|gpu| gpu.properties.clone()));
    let mut model =
        synthetic::model(Style::Llama, Shape { layers: gpus.len().max(2), ..scale.shape }, 1);
    let page_bytes = attention::page_bytes(&model.spec.attention);
    model.spec.context_length = CACHE_BYTES / page_bytes * PAGE_TOKENS / MOST_CONTEXTS;
    let most_rows = scale.row_counts[scale.row_counts.len() - 1];
    let settings = DeviceSettings { max_rows: Some(most_rows), ..DeviceSettings::default() };
    let formats = Formats::choose(&properties, &model, &settings)?;
    let load = |gpus, tuning| {
        Pipeline::load(&Stage::evenly(gpus, model.layers.len()), formats, tuning, &model, &settings)
    };
    let tokens = scoring::random_tokens(&model, scale.tokens + 1, 2);
    let needed = scale.tokens.div_ceil(PAGE_TOKENS);
    let score = |runner: &mut Pipeline, pages: &[u32], rows, scored: usize| -> Result<Vec<Score>> {
        let (first, mut sizes) = (scale.tokens - scored, Vec::new());
        sizes.extend(cut(first, most_rows).chain(cut(scored, rows)));
        ensure!(needed <= runner.capacity().pages, "the check needs a cache of {needed} pages");
        scoring::score_in_steps(runner, &tokens, pages, &sizes, first)
    };

    // Several GPUs of one generation must give the bits of the first alone.
    let alike = properties.iter().all(|gpu| gpu.architecture == properties[0].architecture);
    let plainest = Tuning { overlap: 0, graph_rows: 0, peer_copies: 0, ..tuning };
    let mut first = load(if alike { &gpus[..1] } else { &gpus[..] }, plainest)?;
    let expected = score(&mut first, &Vec::from_iter(0..needed as u32), most_rows, scale.tokens)?;
    drop(first);

    let mut runner = load(&gpus[..], tuning)?;
    let mut pages = aliasing_pages(runner.capacity().pages, WRAP_BYTES / page_bytes, needed);
    let reach = (f64::from(pages[pages.len() - 1]) + 1.0) * page_bytes as f64 / f64::from(1 << 30);
    let ways =
        [0, tuning.overlap].map(|overlap| [0, tuning.graph_rows].map(|rows| (overlap, rows)));
    let ways = BTreeSet::from_iter(ways.concat());
    let (mut random, mut passes) = (fastrand::Rng::with_seed(3), 0);
    for &(overlap, graph_rows) in (0..scale.rounds).flat_map(|_| &ways) {
        runner.set_launching(overlap, graph_rows);
        for &rows in scale.row_counts {
            // What the pass before left in a page is then wrong for this one.
            random.shuffle(&mut pages);
            let scores = score(&mut runner, &pages, rows, scale.tokens.min(scale.steps * rows))?;
            let first = scale.tokens - scores.len();
            let differs = scores.iter().zip(&expected[first..]).position(|(a, b)| a != b);
            ensure!(
                differs.is_none(),
                "position {} differs in steps of {rows} rows, with overlap={overlap},graph_rows={graph_rows}",
                first + differs.unwrap_or(0),
            );
            passes += 1;
        }
    }
    let rehearsed = if rehearsal { "rehearsed with a tiny model: " } else { "" };
    Ok(format!(
        "{rehearsed}one answer in {passes} passes, with pages up to {reach:.1} GiB into a layer's cache"
    ))
}

/// The sizes of the steps that take so many tokens.
fn cut(tokens: usize, rows: usize) -> impl Iterator<Item = usize> {
    (0..tokens).step_by(rows).map(move |start| rows.min(tokens - start))
}

/// Runs of pages at the cache's ends, and where an offset that wrapped would land on the first run.
fn aliasing_pages(pages: usize, wrap: usize, run: usize) -> Vec<u32> {
    let starts = [0, wrap, 2 * wrap, pages.saturating_sub(run)];
    let listed = starts.into_iter().flat_map(|start| start..pages.min(start + run));
    BTreeSet::from_iter(listed.map(|page| page as u32)).into_iter().collect()
}
