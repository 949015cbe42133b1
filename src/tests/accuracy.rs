//! Log-probabilities and greedy tokens, from a checkpoint through the engine, against those of
//! `transformers`.

use std::sync::mpsc;

use clap::Parser;
use wingbeat_core::{Event, Request, Sampling, Sink};
use wingbeat_engine::Engine;
use wingbeat_model::Checkpoint;
use wingbeat_testing::expected::{Expected, Greedy, errors, families, mean_error, quantised};
use wingbeat_testing::{folders_in, oracle};

use crate::config::engine::EngineOptions;
use crate::startup::start_engine;

const F32_TOLERANCE: f32 = 2e-3;

fn start(expected: &Expected, flags: &str) -> std::sync::Arc<Engine> {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: EngineOptions,
    }
    let first = ["wingbeat", "--model", &expected.model, "--kv-cache-size", "128MiB"];
    let Flags { options } = Flags::parse_from(first.into_iter().chain(flags.split(' ')));
    start_engine(&options, &Checkpoint::locate(&expected.model).unwrap()).unwrap().engine
}

/// Every log-probability is within the tolerance, and every greedy token the same.
fn check_f32(expected: &Expected, tolerance: f32) {
    let engine = start(expected, "--device cpu --dtype f32");
    for scored in expected.scored.values() {
        let worst = errors(&score(&engine, &scored.tokens).0, &scored.f32).fold(0.0, f32::max);
        println!("{}: f32 is off by at most {worst:.1e}", expected.model);
        assert!(worst < tolerance, "{}", expected.model);
    }
    assert!(!expected.greedy.is_empty(), "{} has no greedy runs", expected.model);
    for Greedy { prompt, repetition_penalty, tokens } in &expected.greedy {
        let request = Request {
            prompt: prompt[..].into(),
            max_tokens: tokens.len(),
            sampling: Sampling { repetition_penalty: *repetition_penalty, ..Sampling::default() },
            ..Request::default()
        };
        let generated = run(&engine, request).into_iter().flat_map(|event| event.tokens);
        assert_eq!(&generated.collect::<Vec<_>>(), tokens, "{}", expected.model);
    }
}

/// The mean error is at most `factor` times that of `transformers`' own bf16 run.
fn check_16_bits(expected: &Expected, device: &str, dtype: &str, prompt: &str, factor: f32) {
    let engine = start(expected, &format!("--device {device} --dtype {dtype}"));
    let scored = &expected.scored[prompt];
    expected.compare(dtype, &score(&engine, &scored.tokens).0, scored, factor);
}

struct ChannelSink(mpsc::SyncSender<Event>);

impl Sink for ChannelSink {
    fn send(&mut self, event: Event) {
        self.0.try_send(event).unwrap();
    }

    fn is_cancelled(&self) -> bool {
        false
    }
}

fn run(engine: &Engine, request: Request) -> Vec<Event> {
    let (sink, events) = mpsc::sync_channel(request.max_tokens + 2);
    engine
        .submit(vec![(request.validate(engine.bounds()).unwrap(), Box::new(ChannelSink(sink)))])
        .unwrap();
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
#[ignore = "needs Python: run scripts/test unit"]
fn every_family_in_f32() {
    families().for_each(|expected| check_f32(&expected, F32_TOLERANCE));
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn every_architecture_and_type_of_gguf_in_f32() {
    let folders = folders_in("gguf-files");
    let with_weights: Vec<_> =
        folders.iter().filter(|folder| folder.join("expected.json").exists()).collect();
    assert!(with_weights.len() > 10);
    with_weights.iter().for_each(|folder| check_f32(&Expected::in_folder(folder), F32_TOLERANCE));
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn every_quantised_checkpoint_in_f32() {
    quantised().for_each(|expected| check_f32(&expected, F32_TOLERANCE));
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn quantised_weights_keep_their_size() {
    for folder in folders_in("quantised") {
        let weights = std::fs::metadata(folder.join("model.safetensors")).unwrap().len() as usize;
        let model = wingbeat_testing::load(&folder).unwrap();
        let bytes = model.linears().into_iter().map(|linear| {
            let (inputs, coded) = (linear.inputs(), linear.coded());
            let row = coded.map_or(2 * inputs, |coded| coded.coding.row_bytes(inputs));
            linear.parameters() / inputs * row
        });
        assert!(bytes.sum::<usize>() < weights + weights / 10, "{}", folder.display());
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn fauxpilot_folders_in_f32() {
    let layouts = ["", "-fp32-1gpu", "-fp32-2gpu", "-fp16-1gpu/fastertransformer", "-fp16-2gpu"];
    fauxpilot(&layouts).iter().for_each(|expected| check_f32(expected, F32_TOLERANCE));
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn real_gpt2_and_pythia() {
    // Pythia's logits are over 1,000, and `transformers` in f32 is itself 0.004 from its f64 run.
    for (name, tolerance) in [("gpt2", F32_TOLERANCE), ("pythia", 0.01)] {
        let expected = Expected::real(name);
        check_f32(&expected, tolerance);
        check_16_bits(&expected, "cpu", "bf16", "long", 1.5);
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn real_smollm2_in_bf16() {
    check_16_bits(&Expected::real("smollm2"), "cpu", "bf16", "long", 1.5);
}

/// The default on a CPU. It is held to the bound of the other weights that meet byte activations.
#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn real_models_in_int8() {
    for name in ["smollm2", "gpt2", "pythia"] {
        check_16_bits(&Expected::real(name), "cpu", "auto", "long", 2.5);
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_long_prompt_in_odd_chunks_cold_and_cached() {
    let expected = Expected::real("smollm2");
    let engine = start(&expected, "--device cpu --dtype f32 --max-batch-tokens 61");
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
    use super::*;

    #[test]
    #[ignore = "needs a GPU or scripts/emulated-gpu"]
    fn quantised_weights_as_they_are_stored() {
        quantised().for_each(|expected| check_16_bits(&expected, "cuda", "f16", "long", 1.0));
    }

    #[test]
    #[ignore = "needs a GPU or scripts/emulated-gpu"]
    fn every_family_in_bf16() {
        families().for_each(|expected| check_16_bits(&expected, "cuda", "bf16", "long", 1.0));
    }

    #[test]
    #[ignore = "needs a GPU or scripts/emulated-gpu"]
    fn fauxpilot_folders_in_f16() {
        for expected in fauxpilot(&["-fp32-2gpu"]) {
            check_16_bits(&expected, "cuda", "f16", "short", 1.0);
        }
    }

    #[test]
    #[ignore = "needs a GPU or scripts/emulated-gpu"]
    fn real_smollm2_in_bf16() {
        check_16_bits(&Expected::real("smollm2"), "cuda", "bf16", "short", 1.5);
    }
}
