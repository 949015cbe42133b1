//! Tests the kernels against the reference, on every instruction set that this CPU has.

mod conformance;
mod transformers;

use std::collections::HashMap;

use wingbeat_device::conformance::picks::random_sample;
use wingbeat_device::conformance::scoring;
use wingbeat_device::conformance::scoring::Distance;
use wingbeat_device::{Pick, Quantization, Report, Sample, Token, reference, sampling};
use wingbeat_model::coding::{Coding, GROUP, Group, Levels};
use wingbeat_model::rotation::rotate_back;
use wingbeat_model::synthetic::{Shape, Style};
use wingbeat_model::{Activation, Coded, Dtype, Tensor, synthetic};

use crate::bench::profile;
use crate::layers::math;
use crate::matmul::layout::{MOST_STREAMS, PanelFormat};
use crate::matmul::matrix::ReadPattern;
use crate::matmul::{arena, coded_rows};
use crate::runtime::kernels;
use crate::*;

fn every_isa() -> Vec<Isa> {
    kernels::supported().into_iter().chain(kernels::emulations()).collect()
}

fn settings(dtype: Dtype, quantization: Option<Quantization>, threads: usize) -> DeviceSettings {
    DeviceSettings {
        dtype: Some(dtype),
        quantization,
        threads: Some(threads),
        cache_bytes: Some(8 << 20),
        max_rows: Some(130),
        device_share: Default::default(),
    }
}

/// The number formats, each with the log-probability error that its rounding explains.
const NUMBERS: [(Dtype, Option<Quantization>, Distance); 5] = [
    (Dtype::F32, None, Distance { mean: 2e-5, max: 2e-4 }),
    (Dtype::F16, None, Distance { mean: 5e-3, max: 5e-2 }),
    (Dtype::Bf16, None, Distance { mean: 5e-2, max: 3e-1 }),
    (Dtype::F32, Some(Quantization::Int8), Distance { mean: 5e-3, max: 1e-1 }),
    (Dtype::F32, Some(Quantization::Int4), Distance { mean: 5e-3, max: 1e-1 }),
];

#[test]
fn every_style_agrees_with_the_reference() {
    for style in Style::ALL {
        // With rounded activations, each further layer would magnify the last one's small errors.
        let [whole, one_layer] = [Shape::TINY, Shape { layers: 1, ..Shape::TINY }]
            .map(|shape| scoring::choosing_every_expert(synthetic::model(style, shape, 1)));
        let tokens = scoring::random_tokens(&whole, 300, 2);
        // The reference reads the rounded weights, and rounds activations as the kernel does.
        let mut expected = HashMap::new();
        for (isa, (dtype, quantization, limit)) in
            every_isa().into_iter().flat_map(|isa| NUMBERS.map(|numbers| (isa, numbers)))
        {
            let settings = settings(dtype, quantization, 1);
            let model =
                with_formats(if quantization.is_some() { &one_layer } else { &whole }, &settings);
            let rounding = isa.activation_rounding();
            let key = quantization.map(|bits| (bits as u8, rounding(Levels::Rotated)));
            let expected = expected
                .entry(key)
                .or_insert_with(|| scoring::reference_scores(&model, &tokens, rounding).unwrap());
            let mut runner = open_with(isa, &model, &settings).unwrap();
            let scores = scoring::score_alone(runner.as_mut(), &tokens).unwrap();
            let distance = scoring::distance(&scores, expected);
            println!("{style:?} on {}, {dtype:?}, {quantization:?}: {distance}", isa.name());
            assert!(distance.is_within(limit));
        }
    }
}

/// This ensures that an accuracy test that passes on the emulations passes on every CPU.
#[test]
fn every_instruction_set_matches_its_emulation_bit_for_bit() {
    let arithmetic = |isa: Isa| (isa.bf16(), isa.byte_dot());
    let codings = Vec::from_iter(synthetic::codings().into_iter().map(|it| Some(it.into())));
    // Skip the last, which is portable code and has no fused multiply-add.
    for &isa in kernels::supported().split_last().unwrap().1 {
        let emulation = kernels::emulations()
            .into_iter()
            .find(|&emulation| arithmetic(emulation) == arithmetic(isa));
        for (seed, style) in (0..).zip(Style::ALL) {
            let plain = synthetic::model(style, Shape::TINY, seed);
            let (stored, tokens) =
                (synthetic::coded(&plain, &codings), scoring::random_tokens(&plain, 280, seed));
            let (dtype, quantization, _) = NUMBERS[seed as usize % NUMBERS.len()];
            for (model, settings) in [
                (&plain, settings(dtype, quantization, 1)),
                (&stored, settings(Dtype::Bf16, None, 1)),
            ] {
                let [own, emulation] = [isa, emulation.expect("it has an emulation")].map(|isa| {
                    let mut runner = open_with(isa, model, &settings).unwrap();
                    scoring::score_alone(runner.as_mut(), &tokens).unwrap()
                });
                assert!(own == emulation, "{style:?} on {}, {settings:?}", isa.name());
            }
        }
    }
}

/// The last layer computes only the sampled rows, wherever in their segments they are.
#[test]
fn a_row_scores_the_same_whichever_other_rows_are_sampled() {
    for style in Style::ALL {
        let model = synthetic::model(style, Shape::TINY, 1);
        let mut runner = open(&model, &settings(Dtype::Bf16, None, 2)).unwrap();
        let mut picks = |rows: &[usize]| {
            let report = Some(Report { top: 0, adjusted_at: None });
            let samples = rows.iter().map(|&row| Sample::plain(row, Pick::Best, report)).collect();
            let (step, mut outcome) =
                (Step { samples, ..profile::step(&model, 3, 20, 20) }, Outcome::default());
            runner.launch(&step).and_then(|()| runner.collect(&mut outcome)).unwrap();
            outcome.picks
        };
        let all = picks(&Vec::from_iter(0..60));
        for rows in [&[59][..], &[0], &[7, 19, 45], &[20, 21, 39]] {
            let expected = Vec::from_iter(rows.iter().map(|&row| all[row].clone()));
            assert_eq!(picks(rows), expected, "{style:?}");
        }
    }
}

/// Qwen models have a few activations that are a thousand times the median. The baseline is Q8_0,
/// which has four times as many scales for both weights and activations.
#[test]
fn with_outliers_int8_is_about_as_accurate_as_q8_0() {
    let (outputs, depth, rows) = (256, 896, 8);
    let mut random = fastrand::Rng::with_seed(6);
    let mut normal = move || (0..12).map(|_| random.f32()).sum::<f32>() - 6.0;
    let weights = Vec::from_iter((0..outputs * depth).map(|_| 0.02 * normal()));
    let linear =
        Linear::plain(coded_rows::rotated(Tensor::from_values(depth, weights.clone())), None);
    let (mut input, mut pool) =
        (Buffer::new(rows, depth).unwrap(), ThreadPool::new(1, Default::default()).unwrap());
    for row in 0..rows {
        input.row_mut(row).fill_with(&mut normal);
        (0..row).for_each(|outlier| input.row_mut(row)[101 * outlier + row] = 1000.0 * normal());
    }
    let q8_0 = |values: &[f32]| {
        Vec::from_iter(values.chunks(GROUP).flat_map(|group| {
            let scale = math::max_magnitude(group) / 127.0;
            group.iter().map(move |x| (x / scale).round() * scale)
        }))
    };
    let product = |weights: &[f32], x: &[f32]| {
        let dot = |weights: &[f32]| weights.iter().zip(x).map(|(w, x)| w * x).sum::<f32>();
        Vec::from_iter(weights.chunks(depth).map(dot))
    };
    for isa in every_isa() {
        let matrix = load_alone(isa, &linear, PanelFormat::F32, ReadPattern::default(), &mut pool);
        let found = multiply(isa, &mut pool, rows, &input, &matrix);
        for (row, found) in found.chunks(outputs).enumerate() {
            let exact = product(&weights, input.row(row));
            let error = |found: &[f32]| {
                exact.iter().zip(found).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
            };
            let ratio = error(found) / error(&product(&q8_0(&weights), &q8_0(input.row(row))));
            println!("{row} outliers on {}: {ratio:.2}", isa.name());
            assert!(ratio < 1.5);
        }
    }
}

#[test]
fn int8_keeps_weights_whose_scale_is_subnormal() {
    let mut random = fastrand::Rng::with_seed(7);
    let weights = Vec::from_iter((0..128 * 64).map(|_| 1e-4 * (random.f32() - 0.5)));
    let found = coded_rows::rotated(Tensor::from_values(128, weights.clone())).to_vec().unwrap();
    let error: f32 = found.iter().zip(&weights).map(|(a, b)| (a - b).powi(2)).sum();
    assert!(error < 0.012f32.powi(2) * weights.iter().map(|a| a * a).sum::<f32>());
}

#[test]
fn int8_skips_the_output_layer_after_a_layer_norm() {
    for (style, is_rounded) in
        [(Style::Llama, true), (Style::GptJ, false), (Style::Positions, false)]
    {
        let model = synthetic::model(style, Shape::TINY, 1);
        let model = with_formats(&model, &settings(Dtype::Bf16, Some(Quantization::Int8), 1));
        let head = model.head.as_ref().unwrap_or(&model.embedding);
        assert_eq!(head.coded().is_some(), is_rounded, "{style:?}");
        assert_eq!(model.layers[0].mixer_output.coded(), Some(Coding::ROTATED.into()));
    }
}

#[test]
fn a_large_model_is_timed_in_both_layouts_and_keeps_its_answer() {
    let isa = kernels::supported()[0];
    let shape = Shape { hidden: 256, vocab: 1 << 16, layers: 1, ..Shape::TINY };
    let model = synthetic::model(Style::Llama, shape, 1);
    let settings = settings(Dtype::Bf16, Some(Quantization::Int8), 1);
    let (model, tokens) = (with_formats(&model, &settings), scoring::random_tokens(&model, 9, 1));
    let [first, second] = [1, MOST_STREAMS].map(|streams| {
        let mut cpu = Cpu::new(isa, &model, &settings).unwrap();
        let pattern = ReadPattern { streams, ..ReadPattern::default() };
        let trial =
            cpu.arena.trial_matrix(cpu.budget.usual, 256, pattern, 3 << 20, 1 << 30, &mut cpu.pool);
        assert!(trial.is_some());
        cpu.arena = cpu.arena.with(pattern);
        scoring::score_alone(&mut Decoder::load(&model, cpu).unwrap(), &tokens).unwrap()
    });
    assert_eq!(first, second);
}

/// Instruction sets differ in what they round these cases' activations to.
#[test]
fn every_instruction_set_passes_the_checks_of_quantised_weights() {
    let cases = crate::conformance_cases();
    let quantised = Vec::from_iter(
        cases
            .iter()
            .filter(|case| case.name.contains("weights") || case.name.contains("act-order")),
    );
    assert_eq!(quantised.len(), 9);
    for (isa, case) in
        every_isa().into_iter().flat_map(|isa| quantised.iter().map(move |case| (isa, case)))
    {
        let result = case.run(&|model, settings| open_with(isa, model, settings));
        println!("{} on {}: {result:?}", case.name, isa.name());
        assert!(result.is_ok());
    }
}

#[test]
fn every_style_has_one_answer() {
    for (seed, style) in (0..).zip(Style::ALL) {
        let model = synthetic::model(style, Shape::TINY, seed);
        let tokens = scoring::random_tokens(&model, 600, seed);
        for isa in every_isa() {
            // Styles and number formats are paired differently for each panel width.
            let (dtype, quantization, _) =
                NUMBERS[(seed as usize + isa.panel_width()) % NUMBERS.len()];
            for (dtype, quantization) in [(dtype, quantization), (Dtype::Bf16, None)] {
                let mut runner = open_with(isa, &model, &settings(dtype, quantization, 3)).unwrap();
                let result = scoring::one_answer(runner.as_mut(), &tokens, seed);
                assert!(result.is_ok(), "{style:?} on {}: {result:?}", runner.describe());
            }
        }
    }
}

#[test]
fn an_overflow_fails_the_rows_that_see_it_and_no_later_user_of_its_page() {
    for (style, isa) in [Style::GptJ, Style::Latent]
        .into_iter()
        .flat_map(|style| every_isa().into_iter().map(move |isa| (style, isa)))
    {
        let mut model = synthetic::model(style, Shape::TINY, 1);
        let mut embedding = model.embedding.blocks[0].to_vec().unwrap();
        embedding[0] = f32::INFINITY;
        model.embedding.blocks[0] = Tensor::from_values(Shape::TINY.hidden, embedding);
        let mut runner = open_with(isa, &model, &settings(Dtype::Bf16, None, 1)).unwrap();
        let clean = scoring::score_alone(runner.as_mut(), &[1, 2, 3]).unwrap();

        let mut step = profile::step(&model, 1, 9, 9);
        step.tokens[5] = Token::Known(0);
        let mut outcome = Outcome::default();
        runner.launch(&step).and_then(|()| runner.collect(&mut outcome)).unwrap();
        assert_eq!(outcome.picks[0].token, None, "{style:?} on {}", isa.name());
        assert_eq!(scoring::score_alone(runner.as_mut(), &[1, 2, 3]).unwrap(), clean);
    }
}

#[test]
#[should_panic = "two rows would write one slot"]
fn a_step_whose_threads_would_share_a_slot_is_refused() {
    let model = synthetic::model(Style::Llama, Shape::TINY, 1);
    let step = Step { page_table: vec![0, 0], ..profile::step(&model, 2, 1, 1) };
    open(&model, &settings(Dtype::Bf16, None, 2)).unwrap().launch(&step).unwrap();
}

fn load_alone(
    isa: Isa,
    linear: &Linear,
    floats: PanelFormat,
    pattern: ReadPattern,
    pool: &mut ThreadPool,
) -> Matrix {
    let mut room = arena::Footprint::default();
    room.add(linear, floats);
    WeightArena::new(room, isa).unwrap().with(pattern).load(linear, floats, pool).unwrap()
}

/// The outputs of the first `rows` rows.
fn multiply(
    isa: Isa,
    pool: &mut ThreadPool,
    rows: usize,
    input: &Buffer,
    matrix: &Matrix,
) -> Vec<f32> {
    let mut out = Buffer::new(rows, matrix.outputs).unwrap();
    let source = Source::plain(input);
    let target = Target::plain(&mut out);
    Matmul::new(isa, pool).run(pool, rows, source, matrix, 0, target);
    (0..rows).flat_map(|row| out.row(row)).copied().collect()
}

/// The activations are exactly representable in 8 or 16 bits, so only float rounding error is
/// tolerated.
#[test]
fn every_tile_size_multiplies_the_stored_weights() {
    let (outputs, depth, most_rows) = (109, 310, 51);
    let mut random = fastrand::Rng::with_seed(4);
    let plain =
        Tensor::from_values(depth, (0..outputs * depth).map(|_| random.f32() - 0.5).collect());
    let (mut input, mut pool) =
        (Buffer::new(most_rows, depth).unwrap(), ThreadPool::new(2, Default::default()).unwrap());
    let mut forms = Vec::from_iter(synthetic::codings().into_iter().map(Coded::from));
    forms.push(Coded { order: Some(synthetic::shuffled(depth)), ..forms[3].clone() });
    forms.push(Coding::ROTATED.into());
    let layouts = [1, MOST_STREAMS].map(|streams| ReadPattern { streams, ..Default::default() });
    for (isa, pattern) in every_isa().into_iter().flat_map(|isa| layouts.map(|it| (isa, it))) {
        let floats = [(PanelFormat::F32, 0.0), (PanelFormat::F16, 2e-4), (isa.bf16(), 1e-3)];
        let floats = floats.map(|(format, rounding)| (plain.clone(), format, rounding));
        let coded = forms.iter().map(|coded| {
            (synthetic::coded_tensor(outputs, depth, coded.clone(), 5.0, 1), PanelFormat::F32, 0.0)
        });
        for (tensor, floats, rounding) in floats.into_iter().chain(coded) {
            let (weights, linear) = (tensor.to_vec().unwrap(), Linear::plain(tensor, None));
            let (format, matrix) =
                (Format::of(&linear, floats), load_alone(isa, &linear, floats, pattern, &mut pool));
            let mut stored = vec![0.0; weights.len()];
            stored.chunks_mut(depth).enumerate().for_each(|(row, sums)| matrix.add_row(row, sums));
            let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= rounding;
            assert!(stored.iter().zip(&weights).all(is_near), "{format:?}");

            // Each block has the largest level, and a scale of its own.
            let largest = format.instruction(isa).largest_integer().map_or(127, i32::from);
            let is_rotated = format == Format::Codes(Coding::ROTATED);
            let (block, order) = (
                if is_rotated { 128 } else { GROUP },
                linear.coded().and_then(|coded| coded.order),
            );
            for row in 0..most_rows {
                let mut values = Vec::from_iter((0..depth).map(|at| {
                    let level = if at % block == row % 20 {
                        largest
                    } else {
                        random.i32(-largest..=largest)
                    };
                    level as f32 / ((largest + 1) << ((row + at / block) % 3)) as f32
                }));
                if is_rotated {
                    let (groups, rest) = values.as_chunks_mut();
                    groups.iter_mut().for_each(|group| *group = rotate_back(group));
                    rest.fill(0.0);
                }
                for (at, value) in values.into_iter().enumerate() {
                    input.row_mut(row)[order.as_ref().map_or(at, |order| order[at] as usize)] =
                        value;
                }
            }
            let all = multiply(isa, &mut pool, most_rows, &input, &matrix);
            for (at, got) in all.iter().enumerate() {
                let products = stored[at % outputs * depth..].iter().zip(input.row(at / outputs));
                let expected: f32 = products.map(|(w, x)| w * x).sum();
                assert!(
                    (got - expected).abs() < 2e-4,
                    "{format:?} on {}: {got} for {expected}",
                    isa.name()
                );
            }
            for rows in (1..=25).chain([48]) {
                let found = multiply(isa, &mut pool, rows, &input, &matrix);
                assert!(all.starts_with(&found), "{format:?}, {rows} rows, {}", isa.name());
            }
        }
    }
}

/// The largest codes times the largest activations are what could overflow a sum in `i16`.
#[test]
fn the_largest_products_do_not_overflow() {
    let (mut input, mut pool) =
        (Buffer::new(2, 64).unwrap(), ThreadPool::new(1, Default::default()).unwrap());
    input.row_mut(0).fill(1.0);
    input.row_mut(1).fill(-1.0);
    for coding in synthetic::codings() {
        let Some((_, highest)) = coding.levels.ends() else { continue };
        let group = Group { levels: [highest as i8; 32], scale: 1.0, ..Group::default() };
        let read = move |_, out: &mut [Group]| {
            out.fill(group);
            Ok(())
        };
        let linear = Linear::plain(Tensor::of_groups(1, 64, coding, read), None);
        for isa in every_isa() {
            let matrix = load_alone(isa, &linear, PanelFormat::F32, Default::default(), &mut pool);
            let (found, sum) =
                (multiply(isa, &mut pool, 2, &input, &matrix), 64.0 * highest as f32);
            assert!(
                (found[0] - sum).abs() + (found[1] + sum).abs() < 0.01,
                "{coding:?} on {}",
                isa.name()
            );
        }
    }
}

#[test]
fn exp_and_the_activations_are_accurate() {
    type Plain = simd::portable::Portable;
    for x in (-3000..3000).map(|i| i as f32 / 51.0) {
        for isa in every_isa() {
            assert!((isa.exp(x) / x.exp() - 1.0).abs() < 4e-6, "exp({x}) on {}", isa.name());
        }
        for activation in [Activation::Silu, Activation::Gelu, Activation::GeluTanh] {
            let mut got = [x, 100.0 * x];
            math::activate::<Plain>(activation, &mut got);
            for (got, x) in got.into_iter().zip([x, 100.0 * x]) {
                let expected = reference::activate(activation, x.into()) as f32;
                assert!((got - expected).abs() < 1e-6 * (1.0 + x.abs()), "{activation:?}({x})");
            }
        }
    }
    assert_eq!([0.0, f32::NEG_INFINITY].map(math::exp::<Plain>), [1.0, 0.0]);
    assert!(math::exp::<Plain>(f32::NAN).is_nan());
}

#[test]
fn the_sampler_follows_the_plain_rule() {
    let mut random = fastrand::Rng::with_seed(5);
    let (mut sampler, mut answer, mut failures) = (Sampler::default(), Answer::default(), 0);
    for case in 0..3000 {
        let (vocab, levels) = (random.u32(1..900), random.choice([5, 100, 1 << 20]).unwrap());
        let mut logits: Vec<f32> =
            (0..vocab).map(|_| random.i32(-levels..levels) as f32 * 12.0 / levels as f32).collect();
        if case % 100 == 0 {
            logits[random.usize(..vocab as usize)] =
                random.choice([f32::NAN, f32::INFINITY, f32::NEG_INFINITY]).unwrap();
        }
        let (mut step, mut plain) = (Step::default(), Outcome::default());
        let sample = random_sample(&mut random, &mut step, vocab);
        sampling::sample(
            &step,
            &sample,
            0,
            &logits,
            |x| kernels::supported()[0].exp(x),
            &mut plain,
        );
        sampler.sample(kernels::supported()[0], &step, &sample, 0, &logits, &mut answer);

        let close = |a: f32, b: f32| (a - b).abs() <= 1e-5 * (1.0 + a.abs());
        assert_eq!(answer.token, plain.picks[0].token, "{sample:?}");
        assert!(close(answer.logprob, plain.picks[0].logprob), "{sample:?}");
        assert_eq!(answer.top.len(), plain.top.len(), "{sample:?}");
        assert!(
            answer.top.iter().zip(&plain.top).all(|(a, b)| a.0 == b.0 && close(a.1, b.1)),
            "{sample:?}"
        );
        failures += usize::from(answer.token.is_none());
    }
    assert!((30..100).contains(&failures), "{failures}");
}

#[test]
fn what_cannot_fit_is_refused_before_any_weight_is_read() {
    let mut model = synthetic::model(Style::Llama, Shape::TINY, 1);
    model.embedding.blocks[0] = Tensor::new(1 << 20, 64, |_, _| panic!("a weight was read"));
    let refusal = |settings: &DeviceSettings, mebibytes: usize| {
        let budget = Budget::new(
            kernels::supported()[0],
            &with_formats(&model, settings),
            settings,
            Some(mebibytes << 20),
        );
        budget.err().map(|error| error.to_string()).unwrap_or_default()
    };
    let cache = |bytes| DeviceSettings { cache_bytes: Some(bytes), ..DeviceSettings::default() };
    assert!(refusal(&DeviceSettings::default(), 100).contains("need 129 MiB and 100 MiB"));
    assert_eq!(
        refusal(
            &DeviceSettings { quantization: Some(Quantization::Int8), ..DeviceSettings::default() },
            100
        ),
        ""
    );
    assert!(refusal(&cache(100 << 20), 200).contains("asks for 100 MiB"));
    assert!(refusal(&cache(100), 200).contains("--kv-cache-size must be at least"));
}
