//! What GPUs must show before a server takes them. A tiny model of the served one's kind runs in the
//! plainest way against the reference, and then with every feature for the same bits.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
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
const PATIENCE: Duration = Duration::from_secs(20);
/// After a failure, a feature must pass so many times running, since a race may miss a run.
const RUNS_TO_ACQUIT: usize = 5;
/// Another backend of Triton can spoil a capture, which says nothing against graphs.
const CAPTURE_ATTEMPTS: usize = 3;

/// Each is a tuning choice that is off at zero, and its name in the log.
type Feature = (&'static str, &'static str);
const FEATURES: [Feature; 3] = [
    ("overlap", "overlapping kernels"),
    ("graph_rows", "CUDA graphs"),
    ("peer_copies", "peer copies"),
];

#[derive(Debug)]
pub struct Verdict {
    pub tuning: Tuning,
    /// What was turned off, and why.
    pub complaints: Vec<String>,
}

/// Fails unless some way of running on these GPUs is right.
pub fn run(gpus: &[Properties], formats: Formats, wanted: Tuning, like: &Model) -> Result<Verdict> {
    let trial = Trial::new(gpus, formats, like);
    let features = if gpus.len() == 1 { &FEATURES[..2] } else { &FEATURES };
    let without = |off: &[Feature]| {
        let turn_off = |tuning: Tuning, &(choice, _): &Feature| tuning.with(choice, 0);
        off.iter().try_fold(wanted, turn_off).expect("each feature is a tuning choice")
    };
    let plainest = without(features);
    let expected = trial.against_reference(plainest).map_err(|error| {
        let fails_alone = |gpu: &&Properties| {
            let alone = Trial::new(std::slice::from_ref(gpu), formats, like);
            alone.against_reference(plainest).is_err()
        };
        let culprit = match gpus {
            [only] => Some(only),
            _ if trial.hung.get() => None,
            _ => gpus.iter().find(fails_alone),
        };
        let name = |gpu: &Properties| format!("cuda:{} ({})", gpu.index, gpu.name);
        error.context(format!(
            "{} failed the check at the start, so nothing is served from there; \
             run `wingbeat check`, and use another --device",
            culprit.map_or("the GPUs together".into(), name)
        ))
    })?;
    let result = if wanted == plainest { Ok(()) } else { trial.agrees(wanted, &expected) };
    let Err(first_error) = result else {
        return Ok(Verdict { tuning: wanted, complaints: Vec::new() });
    };

    let complaint = |(choice, name): Feature, error: &anyhow::Error| {
        format!(
            "turned {name} off ({choice}=0), as the check at the start failed with them: {error:#}"
        )
    };
    let (mut off, mut complaints) = (features.to_vec(), Vec::new());
    for &feature in features {
        let others = Vec::from_iter(off.iter().copied().filter(|&other| other != feature));
        match (0..RUNS_TO_ACQUIT).try_for_each(|_| trial.agrees(without(&others), &expected)) {
            Ok(()) => off = others,
            Err(error) => complaints.push(complaint(feature, &error)),
        }
    }
    // A fault that cannot be pinned on one feature is a race, which any of them may cause.
    if off.is_empty() || trial.agrees(without(&off), &expected).is_err() {
        off = features.to_vec();
        complaints = off.iter().map(|&feature| complaint(feature, &first_error)).collect();
        // After some faults a GPU does nothing more for this process.
        trial.agrees(plainest, &expected).with_context(|| {
            let choices = Vec::from_iter(off.iter().map(|(choice, _)| format!("{choice}=0")));
            format!(
                "the check at the start left the GPU unusable ({first_error:#}); \
                 start again with WINGBEAT_CUDA_TUNING={}",
                choices.join(",")
            )
        })?;
    }
    Ok(Verdict { tuning: without(&off), complaints })
}

/// For `wingbeat check`, where a feature that would be turned off is a failure.
pub fn check_as_at_start(gpus: Gpus) -> Result<String> {
    // A server has made its contexts by now, so they are not part of the time.
    let (opened, like) = (selection::open(gpus)?, synthetic::model(Style::Llama, Shape::TINY, 1));
    let gpus = Vec::from_iter(opened.iter().map(|gpu| gpu.properties.clone()));
    let formats = Formats::choose(&gpus, &like, &DeviceSettings::default())?;
    let started = Instant::now();
    let verdict = run(&gpus, formats, Tuning::from_environment()?, &like)?;
    ensure!(verdict.complaints.is_empty(), "{}", verdict.complaints.join("; "));
    Ok(format!("no feature is turned off, in {:.2} s", started.elapsed().as_secs_f32()))
}

struct Trial<'a> {
    gpus: &'a [Properties],
    formats: Formats,
    model: Model,
    settings: DeviceSettings,
    tokens: Vec<u32>,
    /// Each run takes new pages, or it could read the right values that the last one left there.
    next_page: Cell<u32>,
    /// Loading onto a GPU that has hung would wait without end.
    hung: Cell<bool>,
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
        let (next_page, hung) = Default::default();
        Self { gpus, formats, model, settings, tokens, next_page, hung }
    }

    /// Everything is made anew, since a run that fails may leave counters that are not zero.
    fn run(&self, tuning: Tuning) -> Result<Run> {
        ensure!(!self.hung.get(), "a GPU has hung");
        let open = |properties: &Properties| {
            let mut gpu = Gpu::open(properties.clone())?;
            gpu.patience = PATIENCE;
            Ok(Arc::new(gpu))
        };
        let gpus = self.gpus.iter().map(open).collect::<Result<Vec<_>>>()?;
        let run = self.run_on(&gpus, tuning);
        self.hung.set(gpus.iter().any(|gpu| gpu.has_hung()));
        run
    }

    fn run_on(&self, gpus: &[Arc<Gpu>], tuning: Tuning) -> Result<Run> {
        let stages = Stage::evenly(gpus, self.model.layers.len());
        // Tiny matrices would not reach the tiles that real ones take.
        let tuning = Tuning { whole_tiles: 0, small_tiles: 0, large_tiles: 0, ..tuning };
        let mut runner =
            Pipeline::load(&stages, self.formats, tuning, &self.model, &self.settings)?;
        let end = self.next_page.get() + self.tokens.len().div_ceil(PAGE_TOKENS) as u32;
        let pages = Vec::from_iter(self.next_page.replace(end)..end);
        ensure!(end as usize <= runner.capacity().common_pages(), "no GPU memory is free");
        let scores =
            scoring::score_in_steps(&mut runner, &self.tokens, &pages, &STEPS, FIRST_SCORED)?;
        picks::among_the_likeliest(&mut runner)?;
        Ok(Run { scores, took_graphs: runner.has_graphs() })
    }

    fn agrees(&self, tuning: Tuning, expected: &[Score]) -> Result<()> {
        for _ in 0..CAPTURE_ATTEMPTS {
            let Run { scores, took_graphs } = self.run(tuning)?;
            ensure!(scores == expected, "the bits differ");
            if took_graphs || tuning.graph_rows == 0 {
                return Ok(());
            }
        }
        bail!("no graph could be captured")
    }

    fn against_reference(&self, tuning: Tuning) -> Result<Vec<Score>> {
        let scores = self.run(tuning)?.scores;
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
