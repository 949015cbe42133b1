//! What `wingbeat check` asks of a device. The first cases isolate one operation each, so that the
//! first failure points at its cause.

pub(super) mod picks;
pub mod scoring;

use anyhow::{Result, ensure};

use self::scoring::Distance;
use super::{Capacity, DeviceSettings, Kind, Quantization, Runner, Segment, Step, Token, quantize};
use crate::model::synthetic::{self, Shape, Style};
use crate::model::{Coded, Dtype, Model, Tensor};

pub type Open<'a> = &'a dyn Fn(&Model, &DeviceSettings) -> Result<Box<dyn Runner>>;

pub struct Case {
    pub name: String,
    settings: DeviceSettings,
    task: Task,
}

enum Task {
    Sampling,
    RunningAhead,
    /// Scores so many tokens against the reference, and then for one answer.
    Scoring(Box<Model>, usize),
}

/// A sequence goes this far past attention's first split. It then has more rows than any tile.
const PAST_SPLIT: usize = 42;
const ONE_LAYER: Shape = Shape { layers: 1, ..Shape::TINY };

pub fn cases(kind: Kind) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |name: &str, dtype: Dtype, quantization, task| {
        let dtype = if kind.computes_in(dtype) { dtype } else { Dtype::F16 };
        let (cache_bytes, max_rows) = (Some(8 << 20), Some(140));
        let settings = DeviceSettings {
            dtype: Some(dtype),
            quantization,
            threads: None,
            cache_bytes,
            max_rows,
            seat: Default::default(),
        };
        cases.push(Case { name: format!("{name} ({})", dtype.name()), settings, task });
    };
    let scoring = |model| Task::Scoring(Box::new(model), kind.attention_split() + PAST_SPLIT);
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
        for dtype in types.into_iter().filter(|&dtype| kind.computes_in(dtype)) {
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
    let mut tiled = model(Style::Hybrid, ONE_LAYER);
    tiled.spec.delta_net.iter_mut().for_each(|spec| spec.is_tiled = true);
    add("value heads in a GGUF's order", Dtype::F16, None, Task::Scoring(Box::new(tiled), 70));
    let deep = model(Style::Llama, Shape { hidden: 200, inner: 1096, ..ONE_LAYER });
    add("deep matrices", Dtype::F16, None, scoring(deep));
    let long = model(Style::Llama, Shape { heads: 2, kv_heads: 1, context: 4096, ..ONE_LAYER });
    add("a long context", Dtype::F16, None, Task::Scoring(Box::new(long), 2150));
    for (name, quantization) in [("int8", Quantization::Int8), ("int4", Quantization::Int4)] {
        for (style, dtype) in [(Style::Llama, Dtype::Bf16), (Style::Experts, Dtype::F16)] {
            let model = model(style, Shape { hidden: 136, ..ONE_LAYER });
            // The reference reads the rounded weights, so even int4 is held to rounding error.
            let settings =
                DeviceSettings { quantization: Some(quantization), ..Default::default() };
            let model = quantize::apply(&model, &settings);
            add(&format!("{name} weights"), dtype, Some(quantization), scoring(model));
        }
    }
    // A CPU rounds these products' inputs to bytes, which errs as much as bf16 does.
    let dtype = if kind == Kind::Cpu { Dtype::Bf16 } else { Dtype::F16 };
    let shape = Shape { hidden: 136, inner: 296, layers: 3, ..ONE_LAYER };
    let codings = synthetic::codings().into_iter().map(|coding| Some(coding.into()));
    let stored = synthetic::coded(&model(Style::Llama, shape), &Vec::from_iter(codings));
    add("weights as files store them", dtype, None, Task::Scoring(Box::new(stored), 70));
    let shuffled = Coded { coding: synthetic::codings()[3], order: Some(synthetic::shuffled(0)) };
    let stored = synthetic::coded(&model(Style::Latent, ONE_LAYER), &[Some(shuffled)]);
    add("columns in act-order", dtype, None, Task::Scoring(Box::new(stored), 70));
    cases
}

impl Case {
    /// Says what it measured, or what is wrong.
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
                let limit = tolerance(&self.settings).allowing_for_experts(model, &self.settings);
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

/// The error in a log-probability that rounding explains.
pub(super) fn tolerance(settings: &DeviceSettings) -> Distance {
    match (settings.dtype, settings.quantization) {
        (Some(Dtype::F32), None) => Distance { mean: 2e-5, max: 2e-4 },
        (Some(Dtype::F16), None) => Distance { mean: 1e-2, max: 1e-1 },
        _ => Distance { mean: 6e-2, max: 4e-1 },
    }
}

fn zeros(rows: usize, columns: usize) -> Tensor {
    Tensor::from_values(columns, vec![0.0; rows * columns])
}

/// A model in which attention, the MLP or both add nothing.
fn muted(attention: bool, mlp: bool) -> Model {
    let mut model = synthetic::model(Style::Llama, ONE_LAYER, 1);
    let layer = &mut model.layers[0];
    let down = layer.feed_forward.dense.as_mut().map(|mlp| &mut mlp.down).filter(|_| mlp);
    for linear in down.into_iter().chain(attention.then_some(&mut layer.mixer_output)) {
        linear.blocks[0] = zeros(linear.outputs(), linear.inputs());
    }
    model
}

/// One sequence's `tokens` from `position` on, in the cache's first pages.
pub(super) fn lone_step(capacity: Capacity, position: usize, tokens: Vec<Token>) -> Step {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device;

    #[test]
    fn the_cpu_passes() {
        for case in cases(Kind::Cpu) {
            let result = case.run(&|model, settings| device::open(Kind::Cpu, model, settings));
            assert!(result.is_ok(), "{}: {result:?}", case.name);
        }
    }

    #[test]
    fn a_device_that_is_wrong_in_a_few_rows_fails() {
        let mut cases = cases(Kind::Cpu).into_iter();
        let long = cases.find(|case| case.name.starts_with("a long context")).unwrap();
        let Task::Scoring(model, count) = &long.task else { panic!("it scores") };
        // The last rows miss the start of their context.
        let mut wrong = Model::clone(model);
        wrong.layers[0].attention_mut().unwrap().window = Some(count - 100);
        let mut runner = device::open(Kind::Cpu, &wrong, &long.settings).unwrap();
        let tokens = scoring::random_tokens(model, *count, 2);
        let error = scoring::distance_from_reference(model, runner.as_mut(), &tokens).unwrap();
        assert!(
            error.mean < tolerance(&long.settings).mean
                && !error.is_within(tolerance(&long.settings)),
            "{error}"
        );
    }

    #[test]
    fn a_device_with_a_wrong_score_scale_fails_at_attention_first() {
        let open = |model: &Model, settings: &DeviceSettings| {
            let mut model = model.clone();
            let all = model.layers.iter_mut().filter_map(|layer| layer.attention_mut());
            all.for_each(|attention| attention.score_scale *= 1.1);
            device::open(Kind::Cpu, &model, settings)
        };
        let failed = cases(Kind::Cpu).into_iter().find(|case| case.run(&open).is_err());
        assert_eq!(failed.unwrap().name, "attention (f16)");
    }
}
