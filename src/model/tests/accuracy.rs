//! Log-probabilities and greedy tokens, from a checkpoint through the engine, against those of
//! `transformers`.

use std::collections::HashMap;
use std::path::Path;
use std::sync::mpsc;

use clap::Parser;
use serde::Deserialize;

use super::{family_folders, folders_in, oracle};
use crate::device::conformance::scoring::{self, Distance};
use crate::device::{DeviceSettings, cpu};
use crate::engine::Engine;
use crate::generation::{Event, Request, Sampling, Sink};
use crate::model::read::read_json;
use crate::model::{Checkpoint, Dtype};
use crate::options::EngineOptions;
use crate::startup::start_engine;

const F32_TOLERANCE: f32 = 2e-3;

/// `tests/oracle/real.py` describes the fields.
#[derive(Deserialize)]
struct Expected {
    #[serde(default)]
    model: String,
    scored: HashMap<String, Scored>,
    greedy: Vec<Greedy>,
}

#[derive(Deserialize)]
struct Scored {
    tokens: Vec<u32>,
    f32: Vec<f32>,
    bf16: Vec<f32>,
}

#[derive(Deserialize)]
struct Greedy {
    prompt: Vec<u32>,
    repetition_penalty: f32,
    tokens: Vec<u32>,
}

impl Expected {
    fn real(name: &str) -> Self {
        read_json(&oracle("real").join(format!("{name}.json"))).unwrap()
    }

    fn in_folder(folder: &Path) -> Self {
        let expected = read_json(&folder.join("expected.json")).unwrap();
        Self { model: folder.to_str().unwrap().into(), ..expected }
    }

    fn start(&self, flags: &str) -> Engine {
        #[derive(Parser)]
        struct Flags {
            #[command(flatten)]
            options: EngineOptions,
        }
        let first = ["wingbeat", "--model", &self.model, "--kv-cache-size", "128MiB"];
        let Flags { options } = Flags::parse_from(first.into_iter().chain(flags.split(' ')));
        start_engine(&options, &Checkpoint::locate(&self.model).unwrap()).unwrap().engine
    }

    /// Every log-probability is within the tolerance, and every greedy token the same.
    fn check_f32(&self, tolerance: f32) {
        let engine = self.start("--device cpu --dtype f32");
        for scored in self.scored.values() {
            let worst = errors(&score(&engine, &scored.tokens).0, &scored.f32).fold(0.0, f32::max);
            println!("{}: f32 is off by at most {worst:.1e}", self.model);
            assert!(worst < tolerance, "{}", self.model);
        }
        assert!(!self.greedy.is_empty(), "{} has no greedy runs", self.model);
        for Greedy { prompt, repetition_penalty, tokens } in &self.greedy {
            let request = Request {
                prompt: prompt[..].into(),
                max_tokens: tokens.len(),
                sampling: Sampling {
                    repetition_penalty: *repetition_penalty,
                    ..Sampling::default()
                },
                ..Request::default()
            };
            let generated = run(&engine, request).into_iter().flat_map(|event| event.tokens);
            assert_eq!(&generated.collect::<Vec<_>>(), tokens, "{}", self.model);
        }
    }

    /// The mean error is at most `factor` times that of `transformers`' own bf16 run.
    fn check_16_bits(&self, device: &str, dtype: &str, prompt: &str, factor: f32) {
        let engine = self.start(&format!("--device {device} --dtype {dtype}"));
        let scored = &self.scored[prompt];
        self.compare(dtype, &score(&engine, &scored.tokens).0, scored, factor);
    }

    /// The same with every instruction set's arithmetic, whatever this machine's is.
    fn check_every_cpu(&self, dtype: Dtype, factor: f32) {
        let model = Checkpoint::locate(&self.model).unwrap().model().unwrap();
        let (cache_bytes, threads) = (Some(16 << 20), Some(1));
        let settings =
            DeviceSettings { dtype: Some(dtype), threads, cache_bytes, ..Default::default() };
        let scored = &self.scored["long"];
        for (name, mut runner) in cpu::open_with_every_arithmetic(&model, &settings) {
            let scores = scoring::score_alone(runner.as_mut(), &scored.tokens).unwrap();
            let found = Vec::from_iter(scores.into_iter().map(|(logprob, _)| logprob));
            self.compare(&format!("{} with {name}", dtype.name()), &found, scored, factor);
        }
    }

    fn compare(&self, what: &str, found: &[f32], scored: &Scored, factor: f32) {
        let [ours, theirs] = [found, &scored.bf16].map(|found| Distance {
            mean: mean_error(found, &scored.f32),
            max: errors(found, &scored.f32).fold(0.0, f32::max),
        });
        println!("{}: {what} is off by {ours}, and transformers by {theirs}", self.model);
        // One changed choice of experts can decide the largest error of either run.
        let model = Checkpoint::locate(&self.model).unwrap().model().unwrap();
        let limit = Distance { mean: factor * theirs.mean, max: 1.5 * factor * theirs.max };
        assert!(ours.is_within(limit.allowing_for_experts(&model)), "{}", self.model);
    }
}

impl Sink for mpsc::SyncSender<Event> {
    fn send(&mut self, event: Event) {
        self.try_send(event).unwrap();
    }

    fn is_cancelled(&self) -> bool {
        false
    }
}

fn run(engine: &Engine, request: Request) -> Vec<Event> {
    let (sink, events) = mpsc::sync_channel(request.max_tokens + 2);
    engine.submit(vec![(request.validate(engine.bounds()).unwrap(), Box::new(sink))]).unwrap();
    let mut all = Vec::<Event>::new();
    while all.last().is_none_or(|event| event.end.is_none()) {
        all.push(events.recv().unwrap());
    }
    all.last().unwrap().end.clone().unwrap().unwrap();
    all
}

/// Also returns how many tokens came from the cache.
fn score(engine: &Engine, tokens: &[u32]) -> (Vec<f32>, usize) {
    let request = Request { prompt: tokens.into(), prompt_logprobs: Some(0), ..Request::default() };
    let first = run(engine, request).swap_remove(0);
    (first.prompt_logprobs.iter().map(|each| each.chosen).collect(), first.cached_tokens)
}

fn errors(found: &[f32], expected: &[f32]) -> impl Iterator<Item = f32> {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().all(|value| value.is_finite()));
    found.iter().zip(expected).map(|(found, expected)| (found - expected).abs())
}

fn mean_error(found: &[f32], expected: &[f32]) -> f32 {
    errors(found, expected).sum::<f32>() / found.len() as f32
}

fn families() -> impl Iterator<Item = Expected> {
    family_folders().into_iter().map(|folder| Expected::in_folder(&folder))
}

/// The checkpoints of AWQ, GPTQ and compressed-tensors, and the GGUFs that have every type.
fn quantised() -> impl Iterator<Item = Expected> {
    let ggufs = ["gguf-qwen2", "gguf-qwen2-iq3"].map(|name| oracle("gguf-files").join(name));
    let folders = folders_in("quantised").into_iter().chain(ggufs);
    folders.map(|folder| Expected::in_folder(&folder))
}

/// Each tiny model as Hugging Face and as FauxPilot store it.
fn fauxpilot(layouts: &[&str]) -> Vec<Expected> {
    let data = oracle("fauxpilot");
    let stored = |name: &str, layout: &str| Expected {
        model: format!("{}/{name}{layout}", data.display()),
        ..Expected::in_folder(&data.join(name))
    };
    let names = ["codegen-64", "gptj-80", "gptj-256"];
    names.iter().flat_map(|name| layouts.iter().map(|layout| stored(name, layout))).collect()
}

#[test]
fn every_family_in_f32() {
    families().for_each(|expected| expected.check_f32(F32_TOLERANCE));
}

#[test]
fn every_architecture_and_type_of_gguf_in_f32() {
    let folders = folders_in("gguf-files");
    let with_weights: Vec<_> =
        folders.iter().filter(|folder| folder.join("expected.json").exists()).collect();
    assert!(with_weights.len() > 10);
    with_weights.iter().for_each(|folder| Expected::in_folder(folder).check_f32(F32_TOLERANCE));
}

#[test]
fn every_quantised_checkpoint_in_f32() {
    quantised().for_each(|expected| expected.check_f32(F32_TOLERANCE));
}

/// The CPU rounds their activations to bytes, as llama.cpp does, which errs nearly twice as much as bf16.
#[test]
fn quantised_weights_as_they_are_stored() {
    quantised().for_each(|expected| expected.check_every_cpu(Dtype::F16, 2.5));
}

#[test]
fn quantised_weights_keep_their_size() {
    for folder in folders_in("quantised") {
        let weights = std::fs::metadata(folder.join("model.safetensors")).unwrap().len() as usize;
        let model = super::load(&folder).unwrap();
        let bytes = model.linears().into_iter().map(|linear| {
            let (inputs, coded) = (linear.inputs(), linear.coded());
            let row = coded.map_or(2 * inputs, |coded| coded.coding.row_bytes(inputs));
            linear.parameters() / inputs * row
        });
        assert!(bytes.sum::<usize>() < weights + weights / 10, "{}", folder.display());
    }
}

#[test]
fn every_family_in_16_bits() {
    for expected in families() {
        expected.check_every_cpu(Dtype::Bf16, 1.0);
        expected.check_every_cpu(Dtype::F16, 1.0);
    }
}

#[test]
fn fauxpilot_folders_in_f32() {
    let layouts = ["", "-fp32-1gpu", "-fp32-2gpu", "-fp16-1gpu/fastertransformer", "-fp16-2gpu"];
    fauxpilot(&layouts).iter().for_each(|expected| expected.check_f32(F32_TOLERANCE));
}

#[test]
fn real_gpt2_and_pythia() {
    // Pythia's logits are over 1,000, and `transformers` in f32 is itself 0.004 from its f64 run.
    for (name, tolerance) in [("gpt2", F32_TOLERANCE), ("pythia", 0.01)] {
        let expected = Expected::real(name);
        expected.check_f32(tolerance);
        expected.check_16_bits("cpu", "bf16", "long", 1.5);
    }
}

#[test]
fn real_smollm2_in_bf16() {
    Expected::real("smollm2").check_16_bits("cpu", "bf16", "long", 1.5);
}

/// The default on a CPU. It is held to the bound of the other weights that meet byte activations.
#[test]
fn real_models_in_int8() {
    for name in ["smollm2", "gpt2", "pythia"] {
        Expected::real(name).check_16_bits("cpu", "auto", "long", 2.5);
    }
}

#[test]
fn a_long_prompt_in_odd_chunks_cold_and_cached() {
    let expected = Expected::real("smollm2");
    let engine = expected.start("--device cpu --dtype f32 --max-batch-tokens 61");
    let long = &expected.scored["long"];
    let (cold, none) = score(&engine, &long.tokens);
    let (cached, many) = score(&engine, &long.tokens);
    println!("off by {:.1e}; {many} tokens were cached", mean_error(&cold, &long.f32));
    assert_eq!((long.tokens.len(), none), (700, 0));
    assert!(many > 600);
    assert!(errors(&cold, &long.f32).all(|error| error < F32_TOLERANCE));
    assert_eq!(cached, cold);
}

mod cuda {
    use super::{Expected, families, fauxpilot, quantised};

    #[test]
    #[ignore = "needs a GPU or scripts/emulated-gpu"]
    fn quantised_weights_as_they_are_stored() {
        quantised().for_each(|expected| expected.check_16_bits("cuda", "f16", "long", 1.0));
    }

    #[test]
    #[ignore = "needs a GPU or scripts/emulated-gpu"]
    fn every_family_in_bf16() {
        families().for_each(|expected| expected.check_16_bits("cuda", "bf16", "long", 1.0));
    }

    #[test]
    #[ignore = "needs a GPU or scripts/emulated-gpu"]
    fn fauxpilot_folders_in_f16() {
        for expected in fauxpilot(&["-fp32-2gpu"]) {
            expected.check_16_bits("cuda", "f16", "short", 1.0);
        }
    }

    #[test]
    #[ignore = "needs a GPU or scripts/emulated-gpu"]
    fn real_smollm2_in_bf16() {
        Expected::real("smollm2").check_16_bits("cuda", "bf16", "short", 1.5);
    }
}
