use super::layout::PanelFormat;
use super::*;
use crate::device::conformance::picks::random_sample;
use crate::device::conformance::scoring::{self, Distance};
use crate::device::{Quantization, Token, reference, sampling};
use crate::model::coding::Group;
use crate::model::synthetic::{self, Shape, Style};
use crate::model::{Activation, Coded, Dtype, Tensor};

fn every_isa() -> Vec<Isa> {
    kernels::supported().into_iter().chain(kernels::twins()).collect()
}

fn settings(dtype: Dtype, quantization: Option<Quantization>, threads: usize) -> DeviceSettings {
    DeviceSettings {
        dtype: Some(dtype),
        quantization,
        threads: Some(threads),
        cache_bytes: Some(8 << 20),
        max_rows: Some(130),
        seat: Default::default(),
    }
}

/// Each with the error in a log-probability that its rounding explains.
const NUMBERS: [(Dtype, Option<Quantization>, Distance); 5] = [
    (Dtype::F32, None, Distance { mean: 2e-5, max: 2e-4 }),
    (Dtype::F16, None, Distance { mean: 5e-3, max: 5e-2 }),
    (Dtype::Bf16, None, Distance { mean: 5e-2, max: 3e-1 }),
    (Dtype::F32, Some(Quantization::Int8), Distance { mean: 8e-2, max: 6e-1 }),
    (Dtype::F32, Some(Quantization::Int4), Distance { mean: 8e-2, max: 6e-1 }),
];

#[test]
fn every_style_agrees_with_the_reference() {
    for style in Style::ALL {
        let plain = synthetic::model(style, Shape::TINY, 1);
        let tokens = scoring::random_tokens(&plain, 300, 2);
        // The reference reads the rounded weights. What is left is the rounding of activations.
        let models =
            [None, Some(Quantization::Int8), Some(Quantization::Int4)].map(|quantization| {
                let model = quantize::apply(&plain, &settings(Dtype::F32, quantization, 1));
                let expected = scoring::reference_scores(&model, &tokens).unwrap();
                (quantization, model, expected)
            });
        for (isa, (dtype, quantization, tolerance)) in
            every_isa().into_iter().flat_map(|isa| NUMBERS.map(|numbers| (isa, numbers)))
        {
            let (_, model, expected) = models.iter().find(|own| own.0 == quantization).unwrap();
            let settings = settings(dtype, quantization, 1);
            let mut runner = open_with(isa, model, &settings).unwrap();
            let scores = scoring::score_alone(runner.as_mut(), &tokens).unwrap();
            let distance = scoring::distance(&scores, expected);
            let limit = tolerance.allowing_for_experts(model, &settings);
            assert!(
                distance.is_within(limit),
                "{style:?} on {}, {settings:?}: {distance}",
                isa.name()
            );
        }
    }
}

/// Instruction sets differ in what they round these cases' activations to.
#[test]
fn every_instruction_set_passes_the_checks_of_quantised_weights() {
    let cases = crate::device::conformance::cases(crate::device::Kind::Cpu);
    let quantised = Vec::from_iter(
        cases
            .iter()
            .filter(|case| case.name.contains("weights") || case.name.contains("act-order")),
    );
    assert_eq!(quantised.len(), 6);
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
            // Five styles and five number formats, in a different pairing for each panel width.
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

fn load_alone(isa: Isa, linear: &Linear, floats: PanelFormat, pool: &mut ThreadPool) -> Matrix {
    let mut room = arena::Footprint::default();
    room.add(linear, floats);
    WeightArena::new(room, isa).unwrap().load(linear, floats, pool).unwrap()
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
    let source = Source { buffer: input, column: 0, norm: None };
    let target = Target { buffer: &mut out, column: 0, add: false };
    Matmul::new(isa, pool).run(pool, rows, source, matrix, 0, target);
    (0..rows).flat_map(|row| out.row(row)).copied().collect()
}

/// The activations are exact in 8 or in 16 bits, so that every format is held to rounding error.
#[test]
fn every_tile_size_multiplies_the_stored_weights() {
    let (outputs, depth, most_rows) = (45, 310, 51);
    let mut random = fastrand::Rng::with_seed(4);
    let plain =
        Tensor::from_values(depth, (0..outputs * depth).map(|_| random.f32() - 0.5).collect());
    let (mut input, mut pool) =
        (Buffer::new(most_rows, depth).unwrap(), ThreadPool::new(2, Default::default()).unwrap());
    let mut forms = Vec::from_iter(synthetic::codings().into_iter().map(Coded::from));
    forms.push(Coded { order: Some(synthetic::shuffled(depth)), ..forms[3].clone() });
    for isa in every_isa() {
        let floats = [(PanelFormat::F32, 0.0), (PanelFormat::F16, 2e-4), (isa.bf16(), 1e-3)];
        let floats = floats.map(|(format, rounding)| (plain.clone(), format, rounding));
        let coded = forms.iter().map(|coded| {
            (synthetic::coded_tensor(outputs, depth, coded.clone(), 5.0, 1), PanelFormat::F32, 0.0)
        });
        for (tensor, floats, rounding) in floats.into_iter().chain(coded) {
            let (weights, linear) = (tensor.to_vec().unwrap(), Linear::plain(tensor, None));
            let (format, matrix) =
                (Format::of(&linear, floats), load_alone(isa, &linear, floats, &mut pool));
            let mut stored = vec![0.0; weights.len()];
            stored.chunks_mut(depth).enumerate().for_each(|(row, sums)| matrix.add_row(row, sums));
            let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= rounding;
            assert!(stored.iter().zip(&weights).all(is_near), "{format:?}");

            // Each group has the largest level, and a scale of its own.
            let largest =
                if format.instruction(isa) == layout::Instruction::I16 { 32_767 } else { 127 };
            let order = linear.coded().and_then(|coded| coded.order);
            for (row, at) in (0..most_rows).flat_map(|row| (0..depth).map(move |at| (row, at))) {
                let level =
                    if at % 32 == row % 20 { largest } else { random.i32(-largest..=largest) };
                let column = order.as_ref().map_or(at, |order| order[at] as usize);
                input.row_mut(row)[column] =
                    level as f32 / ((largest + 1) << ((row + at / 32) % 3)) as f32;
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
            let matrix = load_alone(isa, &linear, PanelFormat::F32, &mut pool);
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
            &quantize::apply(&model, settings),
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
