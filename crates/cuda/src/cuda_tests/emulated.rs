//! What only the emulated driver can show: the cost of a step, and faults on demand.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, c_char, c_long};
use std::time::Duration;

use wingbeat_device::Draw;

use super::*;
use crate::step::exchange::MOST_GRAPHS;

/// By kernel, or `host` for the driver's calls, and then by what is counted.
#[derive(Debug, serde::Deserialize)]
pub struct Counts(BTreeMap<String, BTreeMap<String, usize>>);

impl Counts {
    pub fn of(work: impl FnOnce()) -> Self {
        // SAFETY: `tests/emulator/counts.cpp` defines them so.
        let (start, stop) = unsafe {
            (
                hook::<extern "C" fn()>("emulator_start_counting"),
                hook::<extern "C" fn() -> *const c_char>("emulator_stop_counting"),
            )
        };
        start();
        work();
        // SAFETY: the text lasts until this thread's next call.
        serde_json::from_slice(unsafe { CStr::from_ptr(stop()) }.to_bytes()).unwrap()
    }

    /// Over the kernels whose names start with `prefix`.
    pub fn sum(&self, prefix: &str, what: &str) -> usize {
        let named = self.0.iter().filter(|(name, _)| name.starts_with(prefix));
        named.filter_map(|(_, counts)| counts.get(what)).sum()
    }
}

/// # Safety
/// `F` must be the function's type.
unsafe fn hook<F: Copy>(name: &str) -> F {
    // SAFETY: the caller names the right type, and the library is never unloaded.
    *unsafe { cudarc::driver::sys::culib().get(name.as_bytes()) }.expect("the driver is emulated")
}

/// Counts a step with this many rows and one sample.
fn count_prompt(runner: &mut dyn Runner, rows: usize) -> Counts {
    let mut step = lone_step(runner.capacity(), 0, vec![Token::Known(2); rows]);
    step.samples.push(Sample::plain(0, Pick::Best, None));
    Counts::of(|| drop(run(runner, &step).unwrap()))
}

/// This thread's GPUs have the flaw from now on. `tests/emulator/driver.cpp` lists the names.
pub fn plant_flaw(name: &CStr) {
    // SAFETY: that file defines it so, and it copies the text.
    unsafe { hook::<extern "C" fn(*const c_char)>("emulator_plant_flaw")(name.as_ptr()) };
}

pub fn faulty_gpu(index: usize, launches: c_long, hang: bool) -> Arc<Gpu> {
    // SAFETY: `tests/emulator/driver.cpp` defines it so.
    let plant = unsafe { hook::<extern "C" fn(c_long, bool)>("emulator_plant_fault") };
    plant(launches, hang);
    let mut gpu = Gpu::open(usable(index).unwrap()).unwrap();
    gpu.timeout = Duration::from_millis(50);
    Arc::new(gpu)
}

fn faulty_runner(launches: c_long, hang: bool) -> Box<dyn Runner> {
    let model = synthetic::model(Style::Llama, Shape::TINY, 1);
    Box::new(
        open_with(
            &[faulty_gpu(0, launches, hang)],
            Tuning::USUAL,
            &model,
            &settings(Dtype::Bf16, None, 8),
        )
        .unwrap(),
    )
}

/// Whole tiles, as real models have.
const ROUND: Shape = Shape {
    vocab: 512,
    hidden: 256,
    inner: 512,
    layers: 3,
    heads: 4,
    kv_heads: 2,
    head_size: 128,
    context: 2048,
};

#[test]
#[ignore = "needs the emulated GPU"]
fn a_decode_step_is_one_graph_that_reads_the_weights_once() {
    let model = synthetic::model(Style::Llama, ROUND, 1);
    let prompt = 140;
    for quantization in QUANTIZATIONS {
        let settings = settings(Dtype::Bf16, quantization, prompt);
        let weights = Formats::choose(&[usable(0).unwrap()], &model, &settings)
            .unwrap()
            .weight_bytes(&quantize::apply(&model, &settings), 0..ROUND.layers);
        let mut runner = open(FIRST, &model, &settings).unwrap();
        let step = lone_step(runner.capacity(), 0, vec![Token::Known(1); prompt]);
        run(runner.as_mut(), &step).unwrap();
        for (rows, per_layer) in [(1, 5), (6, 7)] {
            let mut step = lone_step(runner.capacity(), prompt, vec![Token::Known(2); rows]);
            step.samples.extend((0..rows).map(|row| Sample::plain(row, Pick::Best, None)));
            let mut once = || assert_eq!(run(runner.as_mut(), &step).unwrap().picks.len(), rows);
            (0..2).for_each(|_| once());
            let counts = Counts::of(once);
            let mut host = counts.0["host"].clone();
            assert!(host.remove("uploaded_bytes").unwrap() < 1024);
            let expected = [
                ("downloaded_bytes", 16 * rows),
                ("downloads", 1),
                ("graph_launches", 1),
                ("uploads", 1),
            ];
            assert_eq!(host, expected.map(|(name, count)| (name.to_owned(), count)).into());
            let outside = if rows == 1 { 4 } else { 5 };
            assert_eq!(counts.sum("", "launches"), per_layer * ROUND.layers + outside);
            assert_eq!(counts.sum("", "weight_bytes"), weights);
            if rows == 1 {
                // Each cached key and value once, and a little more to merge the splits.
                let heads = 2 * ROUND.kv_heads * (prompt + 1);
                let least = ROUND.layers * heads * 2 * ROUND.head_size;
                let read = counts.sum("attention", "other_bytes");
                assert!((least..least + least / 5).contains(&read), "{read} for {least}");
            }
        }
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_dense_layer_takes_at_most_seven_launches() {
    let shape = Shape { hidden: 64, inner: 64, layers: 2, ..ROUND };
    let dense = synthetic::model(Style::Llama, shape, 1);
    // As in Qwen3.
    let mut head_norms = synthetic::model(Style::Experts, shape, 1);
    for (layer, dense) in head_norms.layers.iter_mut().zip(&dense.layers) {
        layer.feed_forward = dense.feed_forward.clone();
    }
    let others = [Style::GptJ, Style::Positions].map(|style| synthetic::model(style, shape, 1));
    for model in [dense, head_norms].into_iter().chain(others) {
        let mut runner = open(FIRST, &model, &settings(Dtype::Bf16, None, 70)).unwrap();
        for (rows, per_layer) in [(1, 5), (2, 5), (3, 7), (20, 7), (70, 7)] {
            let counts = count_prompt(runner.as_mut(), rows);
            assert_eq!(counts.sum("", "launches"), per_layer * shape.layers + 4, "{counts:?}");
        }
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_layer_of_experts_takes_six_launches_and_its_two_norms() {
    let shape = Shape { hidden: 64, inner: 64, layers: 2, ..ROUND };
    let model = synthetic::model(Style::Experts, shape, 1);
    for quantization in [None, Some(Quantization::Int4)] {
        let mut runner = open(FIRST, &model, &settings(Dtype::Bf16, quantization, 40)).unwrap();
        for (rows, norms) in [(1, 0), (2, 0), (3, 2), (40, 2)] {
            let counts = count_prompt(runner.as_mut(), rows);
            assert_eq!(counts.sum("prepare", "launches"), norms * shape.layers, "{counts:?}");
            assert_eq!(counts.sum("", "launches"), (6 + norms) * shape.layers + 4, "{counts:?}");
        }
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_draw_is_shared_among_blocks_and_gives_the_same_bits() {
    let shape = Shape { vocab: 33_000, hidden: 8, layers: 1, ..Shape::TINY };
    let model = synthetic::model(Style::Llama, shape, 1);
    let [(one, alone), (many, shared)] = [0, 1 << 20].map(|sample_blocks| {
        let tuning = Tuning { sample_blocks, ..Tuning::USUAL };
        let mut runner = open_tuned(tuning, &model, &settings(Dtype::F16, None, 6)).unwrap();
        let mut step = lone_step(runner.capacity(), 0, vec![Token::Known(2); 6]);
        for (row, (top_k, top_p)) in
            [(0, 0.95), (40, 0.9), (0, 1.0)].repeat(2).into_iter().enumerate()
        {
            let random_bits = fastrand::Rng::with_seed(row as u64).u64(..);
            let draw =
                Draw { temperature: [0.2, 1.0][row / 3], top_k, top_p, min_p: 0.0, random_bits };
            let report = Some(Report { top: 3, adjusted_at: None });
            step.samples.push(Sample::plain(row, Pick::Draw(draw), report));
        }
        let mut outcome = Outcome::default();
        let counts = Counts::of(|| outcome = run(runner.as_mut(), &step).unwrap());
        (["scan", "sample"].map(|kernel| counts.sum(kernel, "blocks")), outcome)
    });
    assert_eq!((one, many), ([0, 6], [6 * 16, 6 * 16]));
    assert_eq!(alone, shared);
}

#[test]
#[ignore = "needs the emulated GPU"]
fn the_hot_kernels_have_no_bank_conflicts_and_read_whole_sectors() {
    let shape = Shape { layers: 1, hidden: 512, inner: 64, heads: 2, kv_heads: 1, ..ROUND };
    let model = synthetic::model(Style::Llama, shape, 1);
    let mut seen = BTreeSet::new();
    for quantization in QUANTIZATIONS {
        for (tuning, rows) in forced(1 << 20).into_iter().chain([forced(0)[3]]) {
            let rows = rows.min(66);
            let settings = settings(Dtype::Bf16, quantization, rows);
            let mut runner = open_tuned(tuning, &model, &settings).unwrap();
            let mut counts = count_prompt(runner.as_mut(), rows);
            counts.0.retain(|name, _| name.starts_with("attention") || matmul_of(name).is_some());
            assert!(counts.sum("", "shared_passes") > 0);
            assert_eq!(counts.sum("", "bank_conflicts"), 0, "{counts:?}");
            assert_eq!(counts.sum("", "wasted_sectors"), 0, "{counts:?}");
            seen.extend(counts.0.into_keys());
        }
    }
    assert_eq!(seen.len(), hot_kernels(gpu().properties.architecture), "{seen:?}");
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_fault_or_a_hang_is_an_error_from_then_on() {
    for (hang, cause) in [(false, "ILLEGAL_ADDRESS"), (true, "has not answered")] {
        // In a first step's launches, and in a graph's.
        for (launches, good_steps) in [(3, 0), (60, 3)] {
            let mut runner = faulty_runner(launches, hang);
            let step = decoding(runner.as_ref(), 0);
            (0..good_steps).for_each(|_| drop(run(runner.as_mut(), &step).unwrap()));
            for _ in 0..2 {
                let error = run(runner.as_mut(), &step).unwrap_err().to_string();
                assert!(error.contains(cause), "{error}");
            }
        }
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn graphs_come_back_after_their_captures_were_spoilt() {
    let model = synthetic::model(Style::Llama, Shape { layers: 1, hidden: 8, ..Shape::TINY }, 1);
    let mut runner = open(FIRST, &model, &settings(Dtype::Bf16, None, 1)).unwrap();
    let mut step = decoding(runner.as_ref(), 0);
    step.samples[0].report = Some(Report { top: 0, adjusted_at: None });
    let expected = run(runner.as_mut(), &step).unwrap();
    let mut repeat = |steps| {
        let once = |_| assert_eq!(run(runner.as_mut(), &step).unwrap(), expected);
        let counts = Counts::of(|| (0..steps).for_each(once));
        ["captures", "graph_launches"].map(|what| counts.sum("host", what))
    };
    plant_flaw(c"spoilt-captures");
    assert_eq!(repeat(40), [2, 0], "it pauses for 16 steps, and then for 32");
    plant_flaw(c"");
    assert_eq!(repeat(14), [1, 4]);
}

#[test]
#[ignore = "needs the emulated GPU"]
fn closing_a_model_frees_all_that_it_took() {
    let model = synthetic::model(Style::Latent, Shape::TINY, 1);
    let counts = Counts::of(|| {
        for gpus in [FIRST, Gpus::of(&[0, 1]).unwrap()] {
            let mut runner = open(gpus, &model, &settings(Dtype::F16, None, 8)).unwrap();
            runner.launch(&decoding(runner.as_ref(), 0)).unwrap();
        }
    });
    assert!(counts.sum("host", "allocations") > 20);
    assert_eq!(counts.sum("host", "allocations"), counts.sum("host", "frees"));
}

#[test]
#[ignore = "needs the emulated GPU"]
fn another_backends_capture_fails_nothing_and_the_thread_is_left_as_it_was() {
    // SAFETY: `tests/emulator/driver.cpp` defines it so.
    let is_untouched = unsafe { hook::<extern "C" fn() -> bool>("emulator_thread_is_untouched") };
    plant_flaw(c"foreign-capture");
    let model = synthetic::model(Style::Llama, Shape::TINY, 1);
    let counts = Counts::of(|| {
        let gpus = Gpus::of(&[0, 1]).unwrap();
        let mut runner = open(gpus, &model, &settings(Dtype::F16, None, 8)).unwrap();
        assert!(is_untouched());
        let step = decoding(runner.as_ref(), 0);
        (0..3).for_each(|_| drop(run(runner.as_mut(), &step).unwrap()));
    });
    assert!(is_untouched() && counts.sum("host", "graph_launches") > 0);
    assert!(counts.sum("host", "frees") > 20);
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_step_destroys_at_most_one_graph_and_keeps_those_in_use() {
    let gpu = gpu();
    let queue = Queue::new(&gpu, Dtype::F16, Tuning { graph_rows: 999, ..Tuning::USUAL }).unwrap();
    let mut exchange = Exchange::new(&gpu, 1).unwrap();
    // Returns whether the step was replayed, and how many graphs it destroyed.
    let mut step = |rows: usize, words: usize| {
        let samples = vec![Sample::plain(0, Pick::Best, None); rows];
        let step = Step { tokens: vec![Token::Known(0); rows], samples, ..Step::default() };
        let (mut buffer, mut replayed) = (StepBuffer::default(), false);
        buffer.words = vec![0; words];
        let counts = Counts::of(|| {
            exchange.upload(&buffer).unwrap();
            replayed = exchange.graph(&step).is_some();
            // SAFETY: the queue has no launches.
            (!replayed).then(|| unsafe { exchange.start(&step, &queue) }.unwrap());
        });
        (replayed, counts.sum("host", "destroyed_graphs"))
    };
    for rows in 1..MOST_GRAPHS + 10 {
        let steps = [(); 3].map(|()| step(rows, 1));
        assert_eq!(steps, [(false, 0), (false, usize::from(rows > MOST_GRAPHS)), (true, 0)]);
        assert_eq!(step(1, 1), (true, 0));
    }
    // A larger step buffer outdates every graph.
    assert_eq!([step(1, 9999), step(1, 1)], [(false, 1), (true, 0)]);
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_decode_step_prefetches_each_next_matrix_and_launches_no_idle_warps() {
    let model = synthetic::model(Style::Llama, ROUND, 1);
    // With K unsplit, these matrices fill the GPU only in blocks of four warps.
    let usual = Tuning { whole_tiles: 0, split_warps: 0, ..Tuning::USUAL };
    let [with, without] =
        [usual, Tuning { prefetch_mib: 0, leave_room: 0, ..usual }].map(|tuning| {
            let mut runner = open_tuned(tuning, &model, &settings(Dtype::F16, None, 1)).unwrap();
            count_prompt(runner.as_mut(), 1)
        });
    let first_matrix = 2 * model.layers[0].linears()[0].parameters();
    let prefetched = with.sum("", "prefetched_bytes") - without.sum("", "prefetched_bytes");
    assert_eq!(prefetched, with.sum("", "weight_bytes") - first_matrix);
    assert!(with.sum("stream", "warps") < without.sum("stream", "warps"), "{with:?}");
}
