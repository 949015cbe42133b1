//! The device checks that `wingbeat check` runs. The first cases isolate one operation each, so
//! that the first failure points at its cause.

pub mod picks;
pub mod scoring;

use anyhow::{Result, ensure};
use wingbeat_model::coding::{Coding, Levels};
use wingbeat_model::synthetic::{Shape, Style};
use wingbeat_model::{Coded, Dtype, Model, Tensor, synthetic};

use self::scoring::Distance;
use crate::{Capacity, DeviceSettings, Quantization, Runner, Segment, Step, Token};

pub type Open<'a> = &'a dyn Fn(&Model, &DeviceSettings) -> Result<Box<dyn Runner>>;

pub struct Case {
    pub name: String,
    pub settings: DeviceSettings,
    pub task: Task,
}

pub enum Task {
    Sampling,
    RunningAhead,
    /// Scores this many tokens and compares them with the reference, then checks batch invariance.
    Scoring(Box<Model>, usize),
}

/// Test sequences extend this far past attention's first split, which is more rows than any tile
/// has.
const PAST_SPLIT: usize = 42;
const ONE_LAYER: Shape = Shape { layers: 1, ..Shape::TINY };

/// What the cases need to know about the device under test.
pub struct Subject<'a> {
    pub is_cpu: bool,
    pub computes_in: &'a dyn Fn(Dtype) -> bool,
    /// Attention reads a context in splits of this many positions, and merges their results.
    pub attention_split: usize,
    /// Returns the model with its weights quantised in the same way as on the device.
    pub with_formats: fn(&Model, &DeviceSettings) -> Model,
}

pub fn cases(Subject { is_cpu, computes_in, attention_split, with_formats }: Subject) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |name: &str, dtype: Dtype, quantization, task| {
        let dtype = if computes_in(dtype) { dtype } else { Dtype::F16 };
        let (cache_bytes, max_rows) = (Some(8 << 20), Some(140));
        let settings = DeviceSettings {
            dtype: Some(dtype),
            quantization,
            threads: None,
            cache_bytes,
            max_rows,
            device_share: Default::default(),
        };
        cases.push(Case { name: format!("{name} ({})", dtype.name()), settings, task });
    };
    let scoring = |model| Task::Scoring(Box::new(model), attention_split + PAST_SPLIT);
    let model = |style, shape| synthetic::model(style, shape, 1);

    add("sampling", Dtype::Bf16, None, Task::Sampling);
    add("embedding, norm and output layer", Dtype::F16, None, scoring(muted(true, true)));
    add("gated MLP", Dtype::F16, None, scoring(muted(true, false)));
    add("attention", Dtype::F16, None, scoring(muted(false, true)));
    add("a step launched before the last is read", Dtype::Bf16, None, Task::RunningAhead);
    for style in Style::ALL {
        let name = match style {
            Style::Llama => "RMS norm, rotary halves, grouped queries",
            Style::GptJ => "LayerNorm, biases, parallel residual",
            Style::Positions => "learned positions, window, exact GELU",
            Style::Experts => "query and key norms, experts",
            Style::Latent => "latent attention, grouped experts",
            Style::Hybrid => "recurrent layers, gated attention",
            Style::Sinks => "sinks, growing queries, clamped experts",
        };
        let types = [Dtype::Bf16, Dtype::F16, Dtype::F32];
        for dtype in types.into_iter().filter(|&dtype| computes_in(dtype)) {
            add(name, dtype, None, scoring(model(style, Shape::TINY)));
        }
    }
    for (style, head_size) in [
        (Style::Llama, 64),
        (Style::GptJ, 80),
        (Style::Positions, 128),
        (Style::Experts, 96),
        (Style::GptJ, 256),
        (Style::Latent, 224),
        (Style::Hybrid, 128),
    ] {
        let model =
            model(style, Shape { heads: 2, kv_heads: 1, head_size, hidden: 64, ..ONE_LAYER });
        let name = format!("heads of size {}", model.spec.attention.key_size);
        add(&name, Dtype::F16, None, scoring(model));
    }
    for (name, style) in [("every expert", Style::Experts), ("every clamped expert", Style::Sinks)]
    {
        let model = scoring::choosing_every_expert(model(style, Shape::TINY));
        add(name, Dtype::F16, None, Task::Scoring(Box::new(model), 70));
    }
    let mut tiled = model(Style::Hybrid, ONE_LAYER);
    tiled.spec.delta_net.iter_mut().for_each(|spec| spec.is_tiled = true);
    add("value heads in a GGUF's order", Dtype::F32, None, Task::Scoring(Box::new(tiled), 70));
    let deep = model(Style::Llama, Shape { hidden: 200, inner: 1096, ..ONE_LAYER });
    add("deep matrices", Dtype::F16, None, scoring(deep));
    let long = model(Style::Llama, Shape { heads: 2, kv_heads: 1, context: 4096, ..ONE_LAYER });
    add("a long context", Dtype::F16, None, Task::Scoring(Box::new(long), 2150));

    // The reference reads the same quantised weights, and rounds activations as the device does. On
    // a CPU everything else is `f32` and the model has one layer, because each rounding can amplify
    // a tiny difference into a whole quantisation step.
    let mut add_quantised = |name: &str, on_gpu, quantization, model: Model, tokens| {
        let dtype = if is_cpu { Dtype::F32 } else { on_gpu };
        let settings = DeviceSettings { quantization, ..Default::default() };
        let model = with_formats(&model, &settings);
        add(name, dtype, quantization, Task::Scoring(Box::new(model), tokens));
    };
    let (shape, tokens) = (Shape { hidden: 136, ..ONE_LAYER }, attention_split + PAST_SPLIT);
    for (name, quantization) in [("int8", Quantization::Int8), ("int4", Quantization::Int4)] {
        let (dense, quantization) = (model(Style::Llama, shape), Some(quantization));
        add_quantised(&format!("{name} weights"), Dtype::Bf16, quantization, dense, tokens);
        let experts = scoring::choosing_every_expert(model(Style::Experts, shape));
        add_quantised(
            &format!("{name} weights of experts"),
            Dtype::F16,
            quantization,
            experts,
            tokens,
        );
    }
    // `--dtype f32` alone would dequantise the stored formats. Adding int8 keeps all except FP8.
    let keeping = is_cpu.then_some(Quantization::Int8);
    let shape = Shape { hidden: 136, inner: 296, ..ONE_LAYER };
    let codings = Vec::from_iter(synthetic::codings().into_iter().map(|it| Some(it.into())));
    for (part, codings) in (1..).zip(codings.chunks(5)) {
        let stored = synthetic::coded(&model(Style::Llama, shape), codings);
        let name = format!("weights as files store them, part {part}");
        add_quantised(&name, Dtype::F16, keeping, stored, 70);
    }
    let shuffled = Coded { coding: synthetic::codings()[3], order: Some(synthetic::shuffled(0)) };
    let stored = synthetic::coded(&model(Style::Latent, ONE_LAYER), &[Some(shuffled)]);
    add_quantised("columns in act-order", Dtype::F16, keeping, stored, 70);
    let fp8 = Coding { span: 4, wide: true, ..Coding::of(Levels::Fp8) };
    let stored = synthetic::coded(&model(Style::Llama, ONE_LAYER), &[Some(fp8.into())]);
    add("FP8 weights", Dtype::F16, None, Task::Scoring(Box::new(stored), 70));
    cases
}

impl Case {
    /// Returns a summary of the measurement, or an error that says what is wrong.
    pub fn run(&self, open: Open) -> Result<String> {
        let open = |model: &Model| open(model, &self.settings);
        match &self.task {
            Task::Sampling => picks::sampling(&open),
            Task::RunningAhead => {
                picks::running_ahead(open(&synthetic::model(Style::Llama, ONE_LAYER, 1))?.as_mut())
            }
            Task::Scoring(model, count) => {
                let (mut runner, tokens) = (open(model)?, scoring::random_tokens(model, *count, 2));
                let error = scoring::distance_from_reference(model, runner.as_mut(), &tokens)?;
                let limit = limit(model, &self.settings);
                ensure!(
                    error.is_within(limit),
                    "log-probabilities err by {error}; the limit is {limit}"
                );
                scoring::one_answer(runner.as_mut(), &tokens, 3)?;
                Ok(format!("error {error}, one answer"))
            }
        }
    }
}

/// The error in a log-probability that rounding to `dtype` explains.
pub fn tolerance(dtype: Option<Dtype>) -> Distance {
    match dtype {
        Some(Dtype::F32) => Distance { mean: 2e-5, max: 2e-4 },
        Some(Dtype::F16) => Distance { mean: 1e-2, max: 1e-1 },
        _ => Distance { mean: 6e-2, max: 4e-1 },
    }
}

/// The tolerance when activations are rounded to int8 and everything else is `f32`. The device and
/// the reference occasionally round a value in different directions, which shifts that row's
/// result.
const ROUNDED_ACTIVATIONS: Distance = Distance { mean: 5e-3, max: 1e-1 };

/// How far a device may be from the reference.
pub fn limit(model: &Model, settings: &DeviceSettings) -> Distance {
    match (settings.dtype, settings.quantization) {
        (Some(Dtype::F32), None) => tolerance(settings.dtype),
        (Some(Dtype::F32), Some(_)) => ROUNDED_ACTIVATIONS.allowing_for_experts(model),
        (dtype, _) => tolerance(dtype).allowing_for_experts(model),
    }
}

fn zeros(rows: usize, columns: usize) -> Tensor {
    Tensor::from_values(columns, vec![0.0; rows * columns])
}

/// A model in which the output of attention, of the MLP, or of both is zero.
fn muted(attention: bool, mlp: bool) -> Model {
    let mut model = synthetic::model(Style::Llama, ONE_LAYER, 1);
    let layer = &mut model.layers[0];
    let down = layer.feed_forward.dense.as_mut().map(|mlp| &mut mlp.down).filter(|_| mlp);
    for linear in down.into_iter().chain(attention.then_some(&mut layer.mixer_output)) {
        linear.blocks[0] = zeros(linear.outputs(), linear.inputs());
    }
    model
}

/// A step for one sequence's `tokens` from `position` on, using the cache's first pages.
pub fn lone_step(capacity: Capacity, position: usize, tokens: Vec<Token>) -> Step {
    let pages = (position + tokens.len()).div_ceil(capacity.page_tokens);
    let mut step = Step {
        segments: vec![Segment { rows: 0..tokens.len(), position, pages: 0..pages }],
        page_table: (0..pages as u32).collect(),
        tokens,
        ..Step::default()
    };
    if capacity.states.is_some() {
        step.settle_in_place();
    }
    step
}
