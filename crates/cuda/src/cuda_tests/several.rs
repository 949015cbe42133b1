//! A model on several emulated GPUs.

use wingbeat_device::conformance::picks;

use super::emulated::{Counts, faulty_gpu, plant_flaw};
use super::*;
use crate::driver::Memory;

const THREE_LAYERS: Shape = Shape { layers: 3, heads: 2, kv_heads: 1, inner: 40, ..Shape::TINY };

fn gpus(indices: &[usize]) -> Vec<Arc<Gpu>> {
    placement::selection::open(Gpus::of(indices).unwrap()).unwrap()
}

/// Other tests take memory meanwhile, so the layers are not left to the plan.
fn evenly(gpus: &[Arc<Gpu>], model: &Model, settings: &DeviceSettings) -> Pipeline {
    let formats = Formats::choose(&[usable(0).unwrap()], model, settings).unwrap();
    let stages = Stage::evenly(gpus, model.layers.len());
    Pipeline::load(&stages, formats, Tuning::USUAL, model, settings).unwrap()
}

#[test]
#[ignore = "needs the emulated GPU"]
fn several_gpus_give_the_bits_of_one() {
    // The flaw that each way has, and the GPUs that it takes.
    let ways: [(_, &[usize]); 4] =
        [(c"", &[2, 0, 1]), (c"no-peers", &[0, 1, 2]), (c"", &[0, 0]), (c"no-peers", &[1, 0])];
    let formats = QUANTIZATIONS.into_iter().cycle();
    let cases = Style::ALL.into_iter().zip(formats).zip(ways.into_iter().cycle());
    for ((style, quantization), (flaw, indices)) in cases {
        let model = synthetic::model(style, THREE_LAYERS, 1);
        let tokens = scoring::random_tokens(&model, 51, 2);
        let settings = settings(Dtype::Bf16, quantization, 20);
        plant_flaw(flaw);
        let mut several = evenly(&gpus(indices), &model, &settings);
        assert_eq!(several.describe().contains("through the host"), !flaw.is_empty());
        // Prompt steps follow each other with no sample and with many, and then decode steps do.
        let sizes = [20, 14, 3, 3, 3, 3, 1, 1, 1, 1];
        let [alone, shared] = [&mut evenly(&gpus(&[0]), &model, &settings), &mut several]
            .map(|runner| scoring::score_in_steps(runner, &tokens, &[3, 1], &sizes, 34).unwrap());
        assert!(alone.len() == 16 && alone == shared, "{style:?} on {indices:?}");
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn the_last_gpu_knows_the_tokens_that_the_first_looked_up() {
    let model = synthetic::model(Style::Llama, THREE_LAYERS, 1);
    let mut runner = evenly(&gpus(&[0, 1, 2]), &model, &settings(Dtype::F16, None, 8));
    picks::running_ahead(&mut runner).unwrap();
}

#[test]
#[ignore = "needs the emulated GPU"]
fn an_overflow_on_one_gpu_fails_the_same_rows_on_the_next() {
    let (model, settings) = (overflowing(2, 16, "value"), settings(Dtype::F16, None, 8));
    let [alone, shared] = [&[0][..], &[0, 1]].map(|indices| {
        let mut runner = evenly(&gpus(indices), &model, &settings);
        let mut step = lone_step(runner.capacity(), 0, [1, 0, 3].map(Token::Known).into());
        let report = Some(Report { top: 0, adjusted_at: None });
        step.samples.extend((0..3).map(|row| Sample::plain(row, Pick::Best, report)));
        run(&mut runner, &step).unwrap().picks
    });
    assert_eq!(
        Vec::from_iter(shared.iter().map(|pick| pick.token.is_some())),
        [true, false, false]
    );
    assert_eq!(alone, shared);
}

/// While the host waits for one stream, the emulator runs the others as far as they can go.
#[test]
#[ignore = "needs the emulated GPU"]
fn a_step_overlaps_the_one_before_unless_it_needs_its_pick() {
    let model = synthetic::model(Style::Llama, THREE_LAYERS, 1);
    let mut runner = evenly(&gpus(&[0, 1]), &model, &settings(Dtype::F16, None, 8));
    for (token, started) in [(Token::Known(3), 2), (Token::Sampled(0), 1)] {
        runner.launch(&decoding(&runner, 0)).unwrap();
        runner.launch(&Step { tokens: vec![token], ..decoding(&runner, 1) }).unwrap();
        let counts = Counts::of(|| runner.collect(&mut Outcome::default()).unwrap());
        assert_eq!(["embed", "sample"].map(|kernel| counts.sum(kernel, "launches")), [started, 1]);
        runner.collect(&mut Outcome::default()).unwrap();
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_decode_step_is_a_graph_on_each_gpu_and_only_its_row_crosses() {
    let model = synthetic::model(Style::Llama, Shape { hidden: 128, ..THREE_LAYERS }, 1);
    let mut runner = evenly(&gpus(&[0, 1, 2]), &model, &settings(Dtype::F16, None, 8));
    let first = decoding(&runner, 0);
    let later = Step { tokens: vec![Token::Sampled(0)], ..decoding(&runner, 1) };
    [&first, &later].into_iter().for_each(|step| drop(run(&mut runner, step).unwrap()));
    let counts = Counts::of(|| drop(run(&mut runner, &later).unwrap()));
    let host =
        ["graph_launches", "kernel_launches", "allocations", "downloaded_bytes", "peer_bytes"];
    assert_eq!(host.map(|what| counts.sum("host", what)), [3, 0, 0, 16, 2 * (4 * 128 + 12) + 16]);
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_fault_or_a_hang_of_any_gpu_fails_the_step_and_names_it() {
    let model = synthetic::model(Style::Llama, THREE_LAYERS, 1);
    for (index, hang) in [(0, false), (1, true), (2, false)] {
        let mut gpus = gpus(&[0, 1, 2]);
        gpus[index] = faulty_gpu(index, 2, hang);
        let mut runner = evenly(&gpus, &model, &settings(Dtype::F16, None, 8));
        let step = decoding(&runner, 0);
        let error = format!("{:#}", run(&mut runner, &step).unwrap_err());
        let cause = if hang { "has not answered" } else { "ILLEGAL_ADDRESS" };
        assert!(error.starts_with(&format!("cuda:{index}: ")) && error.contains(cause), "{error}");
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_kernel_faults_on_the_memory_of_another_gpu() {
    let gpus = gpus(&[0, 1]);
    let memories = Vec::from_iter(gpus.iter().map(|gpu| Memory::zeroed(gpu, 1024).unwrap()));
    let mut queue = Queue::new(&gpus[0], Dtype::F16, Tuning::USUAL).unwrap();
    let own = memories[0].address();
    let [near, far] = [own, memories[1].address()].map(|input| {
        let gather = step::arguments::Gather { input, output: own + 512, rows: own, stride: 64 };
        queue.clear();
        queue.push([1, 1, 1], 0, Call::Gather(gather));
        // SAFETY: it copies one row within live allocations, which the emulator keeps on the host.
        unsafe { queue.start() }.and_then(|()| gpus[0].finish())
    });
    assert!(near.is_ok() && far.unwrap_err().to_string().contains("ILLEGAL_ADDRESS"));
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_model_that_is_too_large_is_refused_with_the_gpus_that_would_serve_it() {
    let refusal = |indices: &[usize], layers| {
        // Each layer has 96 MiB of weights, and each GPU 1,024.
        let shape = Shape { layers, hidden: 1024, inner: 16_384, ..THREE_LAYERS };
        let model = synthetic::model(Style::Llama, shape, 1);
        let opened = open(Gpus::of(indices).unwrap(), &model, &settings(Dtype::F16, None, 8));
        opened.err().expect("it is too large").to_string()
    };
    for (error, advice) in [
        (refusal(&[1], 11), "use --device cuda:1,0, or else"),
        (refusal(&[0, 2], 21), "use --device cuda:0,2,1, or else"),
        (refusal(&[0], 40), "use --quantize"),
    ] {
        assert!(error.contains(advice), "{error}");
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn the_plan_allows_for_all_that_a_model_takes() {
    for style in Style::ALL {
        let shape = Shape { hidden: 512, inner: 256, heads: 8, head_size: 64, ..Shape::TINY };
        let (model, settings) =
            (synthetic::model(style, shape, 1), settings(Dtype::F16, None, 2048));
        let gpus = gpus(&[1, 2]);
        let plan =
            Plan::new(&placement::selection::cards(&gpus).unwrap(), &model, &settings).unwrap();
        let planned: usize = plan.shares.iter().map(|share| share.weights + share.working).sum();
        let counts = Counts::of(|| drop(evenly(&gpus, &model, &settings)));
        let taken = counts.sum("host", "allocated_bytes") - settings.cache_bytes.unwrap();
        assert!((taken..4 * taken).contains(&planned), "{style:?} takes {taken} of {planned}");
    }
}
