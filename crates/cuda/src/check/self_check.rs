//! The check that GPUs must pass before a server uses them. A tiny model of the same kind as the served
//! one is compared with the reference, first without overlapping kernels, CUDA graphs and peer copies.
//! It must then give the same bits with them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use wingbeat_device::conformance::scoring::Score;
use wingbeat_device::conformance::{picks, scoring};
use wingbeat_device::{DeviceSettings, Gpus, NO_ROUNDING, Runner, conformance};
use wingbeat_model::synthetic::{Shape, Style};
use wingbeat_model::{Coded, Layer, Linear, Model, synthetic};

use crate::attention::tiles::PAGE_TOKENS;
use crate::driver::{Gpu, Properties};
use crate::placement::budget::Formats;
use crate::placement::pipeline::{Pipeline, Stage};
use crate::placement::selection;
use crate::step::tuning::Tuning;

/// A prompt that attention must split, in steps of each tile's size, and then a decode step until it
/// is replayed.
const STEPS: [usize; 7] = [80, 40, 12, 1, 1, 1, 1];
/// The first rows are only cached.
const FIRST_SCORED: usize = STEPS[0] + STEPS[1];
/// Enough for a sample to take several blocks.
const VOCAB_SIZE: usize = 4099;
const TIMEOUT: Duration = Duration::from_secs(20);

/// Returns whether the check could capture CUDA graphs. A server runs without them while it cannot.
pub fn run(gpus: &[Properties], formats: Formats, wanted: Tuning, like: &Model) -> Result<bool> {
    let trial = Trial::new(gpus, formats, like);
    let names = gpus.iter().map(|gpu| format!("cuda:{} ({})", gpu.index, gpu.name));
    let failed = format!("{} failed the check at the start", Vec::from_iter(names).join(" and "));

    let basic = wanted.without_launch_features();
    let expected = trial.against_reference(basic).with_context(|| {
        format!("{failed}; run `wingbeat check` on each GPU, and use another --device")
    })?;
    if wanted == basic {
        return Ok(false);
    }
    let agrees = trial.run(wanted, 1).and_then(|Run { scores, took_graphs }| {
        ensure!(scores == expected, "the bits differ");
        Ok(took_graphs)
    });
    agrees.with_context(|| {
        let (features, choices) = match gpus.len() {
            1 => ("overlapping kernels and CUDA graphs", ""),
            _ => ("overlapping kernels, CUDA graphs and peer copies", ",peer_copies=0"),
        };
        format!(
            "{failed} with {features}, and passed without them; start again with \
             WINGBEAT_CUDA_TUNING=overlap=0,graph_rows=0{choices}"
        )
    })
}

/// For `wingbeat check`, where it is also a failure if no graph can be captured.
pub fn check_as_at_start(gpus: Gpus) -> Result<String> {
    // A server has made its contexts by now, so they are not part of the time.
    let (opened, like) = (selection::open(gpus)?, synthetic::model(Style::Llama, Shape::TINY, 1));
    let gpus = Vec::from_iter(opened.iter().map(|gpu| gpu.properties.clone()));
    let formats = Formats::choose(&gpus, &like, &DeviceSettings::default())?;
    let (tuning, started) = (Tuning::from_environment()?, Instant::now());
    let took_graphs = run(&gpus, formats, tuning, &like)?;
    ensure!(took_graphs || tuning.graph_rows == 0, "no CUDA graph could be captured");
    Ok(format!("passed in {:.2} s", started.elapsed().as_secs_f32()))
}

struct Trial<'a> {
    gpus: &'a [Properties],
    formats: Formats,
    model: Model,
    settings: DeviceSettings,
    tokens: Vec<u32>,
}

struct Run {
    scores: Vec<Score>,
    took_graphs: bool,
}

impl<'a> Trial<'a> {
    fn new(gpus: &'a [Properties], formats: Formats, like: &Model) -> Self {
        let model = miniature(like, gpus.len().max(2));
        let (dtype, max_rows) = (Some(formats.dtype), Some(STEPS[0]));
        let settings = DeviceSettings { dtype, max_rows, ..Default::default() };
        let tokens = scoring::random_tokens(&model, STEPS.iter().sum::<usize>() + 1, 2);
        Self { gpus, formats, model, settings, tokens }
    }

    /// Each `number` has pages of its own, or a run could read the right values that the last left there.
    fn run(&self, tuning: Tuning, number: usize) -> Result<Run> {
        let open = |properties: &Properties| {
            let mut gpu = Gpu::open(properties.clone())?;
            gpu.timeout = TIMEOUT;
            Ok(Arc::new(gpu))
        };
        let gpus = self.gpus.iter().map(open).collect::<Result<Vec<_>>>()?;
        let stages = Stage::evenly(&gpus, self.model.layers.len());
        // Tiny matrices would not reach the tiles that real ones take.
        let tuning = Tuning { whole_tiles: 0, small_tiles: 0, large_tiles: 0, ..tuning };
        let mut runner =
            Pipeline::load(&stages, self.formats, tuning, &self.model, &self.settings)?;
        let count = self.tokens.len().div_ceil(PAGE_TOKENS);
        let pages = Vec::from_iter((number * count..).take(count).map(|page| page as u32));
        ensure!((number + 1) * count <= runner.capacity().common_pages(), "no GPU memory is free");
        let scores =
            scoring::score_in_steps(&mut runner, &self.tokens, &pages, &STEPS, FIRST_SCORED)?;
        picks::among_the_likeliest(&mut runner)?;
        Ok(Run { scores, took_graphs: runner.has_graphs() })
    }

    fn against_reference(&self, tuning: Tuning) -> Result<Vec<Score>> {
        let scores = self.run(tuning, 0)?.scores;
        let expected = scoring::reference_scores(&self.model, &self.tokens, NO_ROUNDING)?;
        let error = scoring::distance(&scores, &expected[FIRST_SCORED..]);
        let limit = conformance::tolerance(self.settings.dtype);
        log::debug!("the check at the start errs by {error}; the limit is {limit}");
        ensure!(error.is_within(limit), "log-probabilities err by {error}; the limit is {limit}");
        Ok(scores)
    }
}

/// A tiny model that takes the same kernels as `like`, with heads of its size.
fn miniature(like: &Model, layers: usize) -> Model {
    let attention = &like.spec.attention;
    let routes = like.layers.iter().any(|layer| layer.feed_forward.routed.is_some());
    let style = match (attention.values_in_keys, routes, like.spec.parallel_residual) {
        _ if like.spec.delta_net.is_some() => Style::Hybrid,
        _ if like.layers.iter().filter_map(Layer::attention).any(|it| it.sinks.is_some()) => {
            Style::Sinks
        }
        (true, ..) => Style::Latent,
        (_, true, _) => Style::Experts,
        (.., true) => Style::GptJ,
        _ if like.positions.is_some() => Style::Positions,
        _ => Style::Llama,
    };
    let head_size = match style {
        Style::Latent => (attention.value_size / 2).min(224),
        _ => attention.key_size.min(256),
    };
    let head_size = head_size.next_multiple_of(8);
    let shape =
        Shape { hidden: 136, inner: 40, heads: 2, kv_heads: 1, context: 256, ..Shape::TINY };
    let shape = Shape { layers, head_size, vocab: VOCAB_SIZE, ..shape };
    let model = scoring::choosing_every_expert(synthetic::model(style, shape, 1));
    let mut codings = Vec::new();
    for coded in like.linears().into_iter().map(Linear::coded) {
        let coded = coded.map(|coded| Coded { order: coded.order.map(|_| [].into()), ..coded });
        if !codings.contains(&coded) {
            codings.push(coded);
        }
    }
    synthetic::coded(&model, &codings)
}
