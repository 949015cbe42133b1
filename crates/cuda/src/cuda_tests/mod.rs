//! These run on a GPU or on the emulated one, except that `emulated`, `several` and `start` need the
//! latter, with three GPUs.

mod emulated;
mod machine_code;
mod products;
mod several;
mod start;

use wingbeat_device::conformance::{lone_step, scoring};
use wingbeat_device::{
    Adjustment, Pick, Quantization, Report, Sample, Segment, Token, conformance, reference,
};
use wingbeat_model::synthetic::{Shape, Style};
use wingbeat_model::{Dtype, synthetic};

use crate::matmul::tiling::Tiling;
use crate::placement::selection::usable;
use crate::*;

/// The matmuls and attention.
fn hot_kernels(architecture: usize) -> usize {
    Tiling::kernels(architecture).count() + 1
}

fn matmul_of(kernel: &str) -> Option<Tiling> {
    let mut tilings = Tiling::kernels(90).map(|(tiling, _)| tiling);
    tilings.find(|tiling| kernel.starts_with(&format!("{tiling:?}_").to_lowercase()))
}

const FIRST: Gpus = Gpus::one(0);

fn gpu() -> Arc<Gpu> {
    Arc::new(Gpu::open(usable(0).unwrap()).unwrap())
}

fn open_tuned(tuning: Tuning, model: &Model, settings: &DeviceSettings) -> Result<Box<dyn Runner>> {
    Ok(Box::new(open_with(&[gpu()], tuning, model, settings)?))
}

/// Turing takes f16 for bf16.
fn settings(dtype: Dtype, quantization: Option<Quantization>, max_rows: usize) -> DeviceSettings {
    let dtype = if dtype == Dtype::Bf16 && lacks_bf16(FIRST) { Dtype::F16 } else { dtype };
    let (cache_bytes, max_rows) = (Some(4 << 20), Some(max_rows));
    DeviceSettings { dtype: Some(dtype), quantization, cache_bytes, max_rows, ..Default::default() }
}

fn run(runner: &mut dyn Runner, step: &Step) -> Result<Outcome> {
    let mut outcome = Outcome::default();
    runner.launch(step)?;
    runner.collect(&mut outcome)?;
    Ok(outcome)
}

/// One greedy row.
fn decoding(runner: &dyn Runner, position: usize) -> Step {
    let step = lone_step(runner.capacity(), position, vec![Token::Known(7)]);
    Step { samples: vec![Sample::plain(0, Pick::Best, None)], ..step }
}

const QUANTIZATIONS: [Option<Quantization>; 3] =
    [None, Some(Quantization::Int8), Some(Quantization::Int4)];

/// Tunings and row limits that force each matmul kernel, and each way through attention.
fn forced(split_warps: usize) -> [(Tuning, usize); 6] {
    const NEVER: usize = 1 << 20;
    let usual = Tuning { split_warps, shared_runs: 0, ..Tuning::USUAL };
    let small = Tuning { small_tiles: 0, large_tiles: NEVER, ..usual };
    let whole = Tuning { whole_tiles: 0, deep_rings: 1, leave_room: 0, ..usual };
    let narrow = Tuning { whole_tiles: NEVER, deep_rings: 99, shared_runs: 2, ..usual };
    [
        (Tuning { fused_norm_rows: 8, attention_split: 0, ..whole }, 7),
        (Tuning { small_tiles: NEVER, graph_rows: 0, shared_runs: 2, ..small }, 45),
        (Tuning { attention_split: 0, ..small }, 140),
        (Tuning { large_tiles: 0, attention_split: NEVER, ..small }, 140),
        (Tuning { large_tiles: 0, shared_runs: 2, ..small }, 66),
        (Tuning { fused_norm_rows: 0, overlap: 0, stream_rows: NEVER, ..narrow }, 13),
    ]
}

#[test]
#[ignore = "needs CUDA"]
fn the_kernels_pass_every_check() {
    for case in crate::conformance_cases(FIRST) {
        let result = case.run(&|model, settings| open(FIRST, model, settings));
        assert!(result.is_ok(), "{}: {result:?}", case.name);
    }
}

#[test]
#[ignore = "needs CUDA"]
fn the_kernels_all_give_the_same_bits() {
    let shape = Shape { hidden: 136, inner: 600, layers: 1, head_size: 24, ..Shape::TINY };
    let types = [Dtype::Bf16, Dtype::F16].into_iter().cycle();
    let styles = [Style::Llama, Style::Experts, Style::Latent, Style::GptJ].into_iter().cycle();
    let cases = [0, 1 << 20].map(|split_warps| QUANTIZATIONS.map(|format| (split_warps, format)));
    for ((&(split_warps, quantization), dtype), style) in
        cases.as_flattened().iter().zip(types).zip(styles)
    {
        let model = synthetic::model(style, shape, 1);
        let tokens = scoring::random_tokens(&model, 142, 2);
        let scores = forced(split_warps).map(|(tuning, rows)| {
            let runner = open_tuned(tuning, &model, &settings(dtype, quantization, rows));
            scoring::score_alone(runner.unwrap().as_mut(), &tokens).unwrap()
        });
        for (other, way) in scores.iter().zip(forced(split_warps)) {
            assert!(*other == scores[0], "{style:?} in {dtype:?} and {quantization:?}, {way:?}");
        }
    }
}

/// Each span repeats a page of its own, so the context is quick to fill. The rows write two more.
#[test]
#[ignore = "needs CUDA"]
fn the_kernels_fold_long_contexts_alike_however_they_are_cut() {
    const SPAN: usize = attention::tiles::SPAN_SPLITS * attention::tiles::SPLIT_TOKENS;
    // Whole, in spans and in pieces of 2, 4, 8 and 16 splits, on the emulated GPU and on a large one.
    let percents = [1 << 20, 150, 5000, 0, 20, 40, 80];
    // With 24 heads, the rows' queries make a large tile.
    let cases = [(4, 16, None), (4, 136, Some(SPAN + 70)), (4, 16, Some(100)), (24, 16, None)];
    for (heads, head_size, window) in cases {
        let shape = Shape { layers: 1, heads, head_size, context: 4 * SPAN, ..Shape::TINY };
        let mut model = synthetic::model(Style::Llama, shape, 1);
        // Turned keys would look alike from so far away.
        (model.layers[0].attention_mut().unwrap().window, model.spec.attention.rope) =
            (window, None);
        let tokens = scoring::random_tokens(&model, 3 * PAGE_TOKENS, 2);
        let known = |count| tokens[..count].iter().map(|&id| Token::Known(id)).collect();
        let scores = |runner: &mut dyn Runner| {
            let capacity = runner.capacity();
            for (pages, count) in [(vec![0, 1, 2], 3), (vec![3, 4], 2)] {
                let fill = lone_step(capacity, 0, known(count * PAGE_TOKENS));
                run(runner, &Step { page_table: pages, ..fill }).unwrap();
            }
            // The rows lie on both sides of a span's end.
            let mut step = lone_step(capacity, 3 * SPAN - 3, known(6));
            let last = step.page_table.len() as u32 - 1;
            for page in &mut step.page_table {
                *page = if *page + 1 < last {
                    *page / (SPAN / PAGE_TOKENS) as u32
                } else {
                    3 + last - *page
                };
            }
            let report = Some(Report { top: 0, adjusted_at: None });
            step.samples.extend((0..6).map(|row| Sample::plain(row, Pick::Given(5), report)));
            run(runner, &step).unwrap().picks.iter().map(|pick| pick.logprob).collect::<Vec<_>>()
        };
        let mut runners = percents.map(|attention_split| {
            let tuning = Tuning { attention_split, ..Tuning::USUAL };
            open_tuned(tuning, &model, &settings(Dtype::F16, None, tokens.len())).unwrap()
        });
        let expected = scores(reference::open(&model, runners[0].capacity()).unwrap().as_mut());
        let got = runners.each_mut().map(|runner| scores(runner.as_mut()));
        assert!(got.iter().all(|other| *other == got[0]), "{got:?}");
        let near =
            got[0].iter().zip(&expected).all(|(got, expected)| (got - expected).abs() < 0.02);
        assert!(near, "{got:?} for {expected:?}");
    }
}

#[test]
#[ignore = "needs CUDA"]
fn a_row_that_is_not_finite_spoils_no_earlier_row() {
    for (style, head_size) in [(Style::Llama, 16), (Style::Llama, 20), (Style::Latent, 20)] {
        let mut model = synthetic::model(style, Shape { head_size, ..Shape::TINY }, 1);
        model.head.get_or_insert(model.embedding.clone());
        let mut table = model.embedding.blocks[0].to_vec().unwrap();
        table[0] = f32::NAN;
        model.embedding.blocks[0] = wingbeat_model::Tensor::from_values(Shape::TINY.hidden, table);
        let mut runner = open(FIRST, &model, &settings(Dtype::F16, None, 8)).unwrap();
        let alone = decoding(runner.as_ref(), 0);
        let mut drafted = lone_step(runner.capacity(), 0, vec![alone.tokens[0], Token::Known(0)]);
        drafted.samples.extend([0, 1].map(|row| Sample::plain(row, Pick::Best, None)));
        let [alone, drafted] =
            [alone, drafted].map(|step| run(runner.as_mut(), &step).unwrap().picks);
        assert!(alone[0].token.is_some());
        assert_eq!([drafted[0].token, drafted[1].token], [alone[0].token, None], "{style:?}");
    }
}

/// Only token 0 has a first dimension, and one output of `part` in the first layer multiplies that
/// past f16's range.
fn overflowing(layers: usize, head_size: usize, part: &str) -> Model {
    let shape = Shape { layers, head_size, ..Shape::TINY };
    let mut model = synthetic::model(Style::Llama, shape, 1);
    let edit = |linear: &mut Linear, change: &dyn Fn(usize, &mut [f32])| {
        let (mut values, inputs) = (linear.blocks[0].to_vec().unwrap(), linear.inputs());
        values.chunks_mut(inputs).enumerate().for_each(|(output, row)| change(output, row));
        linear.blocks[0] = wingbeat_model::Tensor::from_values(inputs, values);
    };
    edit(&mut model.embedding, &|token, row| row[0] = if token == 0 { 100.0 } else { 0.0 });
    let (spec, layer) = (&model.spec.attention, &mut model.layers[0]);
    edit(&mut layer.mixer_output, &|output, row| {
        row.iter_mut().filter(|_| output == 0).for_each(|x| *x = 0.0)
    });
    let wingbeat_model::Mixer::Attention(wingbeat_model::Attention {
        projection: Projection::Fused(qkv),
        ..
    }) = &mut layer.mixer
    else {
        panic!("it is a Llama")
    };
    let (linear, outputs) = match part {
        "key" => (qkv, [spec.query_width(); 2]),
        "value" => (qkv, [spec.query_width() + spec.key_width(); 2]),
        _ => (&mut layer.feed_forward.dense.as_mut().unwrap().up, [0, shape.inner]),
    };
    edit(linear, &|output, row| row[0] = if outputs.contains(&output) { 6e4 } else { row[0] });
    model
}

#[test]
#[ignore = "needs CUDA"]
fn the_kernels_fail_only_the_rows_that_an_f16_overflow_reaches() {
    // A matmul places heads of 16, and a launch of its own places heads of 20.
    for (head_size, part) in [(16, "key"), (16, "value"), (20, "key"), (20, "value"), (16, "MLP")] {
        let mut runner =
            open(FIRST, &overflowing(1, head_size, part), &settings(Dtype::F16, None, 8)).unwrap();
        // Two sequences with a page each, and this many tokens at a time.
        let mut picks = |tokens: [u32; 3], at_once: usize| {
            let mut picks = [Vec::new(), Vec::new()];
            for position in (0..3).step_by(at_once) {
                let mut step = Step { page_table: vec![0, 1], ..Step::default() };
                for (page, tokens) in [tokens, [4, 5, 6]].iter().enumerate() {
                    let rows = step.rows()..step.rows() + at_once;
                    step.tokens
                        .extend(tokens[position..][..at_once].iter().map(|&id| Token::Known(id)));
                    step.segments.push(Segment { rows, position, pages: page..page + 1 });
                }
                let report = Some(Report { top: 0, adjusted_at: None });
                step.samples
                    .extend((0..2 * at_once).map(|row| Sample::plain(row, Pick::Best, report)));
                for (row, pick) in run(runner.as_mut(), &step).unwrap().picks.iter().enumerate() {
                    picks[row / at_once].push(pick.token.map(|token| (token, pick.logprob)));
                }
            }
            picks
        };
        let sound = picks([1, 2, 3], 3);
        assert!(sound.as_slice().concat().iter().all(Option::is_some));
        for at_once in [3, 1] {
            let [spoilt, beside] = picks([1, 0, 3], at_once);
            assert_eq!((&spoilt[..2], &beside), (&[sound[0][0], None][..], &sound[1]), "{part}");
            // No later row reads the last layer's MLP.
            assert_eq!(spoilt[2].is_some(), part == "MLP", "{part}");
        }
        assert_eq!(picks([1, 2, 3], 1), sound, "{part}");
    }
}

#[test]
#[ignore = "needs CUDA"]
fn the_kernels_sample_by_the_rule_in_many_blocks() {
    let (tuning, settings) =
        (Tuning { sample_blocks: 1 << 20, ..Tuning::USUAL }, settings(Dtype::F16, None, 140));
    conformance::picks::sampling(&|model| open_tuned(tuning, model, &settings)).unwrap();
}

#[test]
#[ignore = "needs CUDA"]
fn a_step_may_outgrow_its_buffer_between_replays() {
    let model = synthetic::model(Style::Llama, Shape::TINY, 1);
    let mut runner = open(FIRST, &model, &settings(Dtype::Bf16, None, 1)).unwrap();
    let short = decoding(runner.as_ref(), 0);
    let expected = [(); 3].map(|()| run(runner.as_mut(), &short).unwrap());

    let ban = |token| Adjustment { token, repeated: false, add: f32::NEG_INFINITY };
    let adjustments: Vec<_> = (0..211).filter(|&token| token != 99).map(ban).collect();
    let sample = Sample { adjustments: 0..adjustments.len(), ..short.samples[0].clone() };
    let long = Step { adjustments, samples: vec![sample], ..short.clone() };
    runner.launch(&short).unwrap();
    assert_eq!(run(runner.as_mut(), &long).unwrap(), expected[0]);
    assert_eq!(run(runner.as_mut(), &short).unwrap().picks[0].token, Some(99));
    assert_eq!(run(runner.as_mut(), &short).unwrap(), expected[2]);
}

#[test]
#[ignore = "needs CUDA"]
fn what_a_gpu_cannot_do_is_refused_with_its_cause() {
    let tiny = || synthetic::model(Style::Llama, Shape::TINY, 1);
    let usual = settings(Dtype::Bf16, None, 8);
    let unread = |rows, columns| {
        let table = wingbeat_model::Tensor::new(rows, columns, |_, _| panic!("it was read"));
        Model { embedding: Linear::plain(table, None), ..tiny() }
    };
    let greedy = DeviceSettings { cache_bytes: Some(1 << 50), ..usual.clone() };
    let wide = synthetic::model(Style::Llama, Shape { head_size: 1024, ..Shape::TINY }, 1);
    for (index, model, settings, cause) in [
        (99, tiny(), usual.clone(), "there is no cuda:99"),
        (0, tiny(), settings(Dtype::F32, None, 8), "use --device cpu"),
        (0, unread(211, 70), greedy, "--kv-cache-size"),
        (0, unread(1 << 24, 1 << 16), usual.clone(), "use --quantize"),
        (0, wide, usual.clone(), "heads of size 1024"),
    ] {
        let error = format!("{:#}", open(Gpus::one(index), &model, &settings).err().expect(cause));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
#[ignore = "needs CUDA"]
fn the_stream_runs_again_after_a_capture_fails_or_panics() {
    let gpu = gpu();
    assert!(gpu.capture(|| anyhow::bail!("planted")).is_err());
    gpu.finish().unwrap();
    let panics = std::panic::AssertUnwindSafe(|| gpu.capture(|| panic!("planted")));
    assert!(std::panic::catch_unwind(panics).is_err());
    gpu.finish().unwrap();
    gpu.capture(|| Ok(())).unwrap();
}

#[test]
#[ignore = "needs CUDA"]
fn a_step_that_leaves_the_cache_reaches_no_kernel() {
    let model = synthetic::model(Style::Llama, Shape::TINY, 1);
    let mut runner = open(FIRST, &model, &settings(Dtype::Bf16, None, 1)).unwrap();
    let good = decoding(runner.as_ref(), 0);
    let stray = Step { page_table: vec![runner.capacity().pages as u32], ..good.clone() };
    let launch = std::panic::AssertUnwindSafe(|| runner.launch(&stray));
    assert!(std::panic::catch_unwind(launch).is_err());
    assert!(run(runner.as_mut(), &good).unwrap().picks[0].token.is_some());
}
