//! One answer, to the bit, on real devices.

use super::workload::Workload;
use super::{Answer, Conditions, Rig, SharedRunner, Stats, greedy, shared};
use crate::device::{self, Capacity, Kind, Quantization, Settings, reference};
use crate::generation::{Request, Sampling};
use crate::model::synthetic::{self, Shape, Style};
use crate::model::{Checkpoint, Dtype, Model};

/// The same model, opened on one thread and on several.
struct Devices {
    single: SharedRunner,
    several: SharedRunner,
    vocab_size: usize,
}

impl Devices {
    fn open(kind: Kind, model: &Model, settings: &Settings) -> Self {
        let open = |threads| {
            let settings = Settings { threads: Some(threads), ..settings.clone() };
            shared(device::open(kind, model, &settings).unwrap())
        };
        Self { single: open(1), several: open(3), vocab_size: model.spec.vocab_size }
    }

    fn capacity(&self) -> Capacity {
        self.single.lock().unwrap().capacity()
    }

    /// With nothing else running, nothing cached, no drafts and no overlap.
    fn alone(&self, request: &Request) -> Answer {
        let capacity = Capacity { asynchronous: false, ..self.capacity() };
        let conditions = Conditions { capacity, prefix_cache: false, speculation: false };
        let answer = Rig::new(&self.single, self.vocab_size, conditions).run(request).answer();
        assert!(matches!(answer.end, Some(Ok(_))), "{answer:?}");
        answer
    }

    /// The requests arrive up to `pace` turns apart, and each must get its answer.
    fn crowd(&self, cases: &[(Request, Answer)], conditions: Conditions, pace: usize) -> Rig {
        let mut random = fastrand::Rng::with_seed(pace as u64);
        let mut rig = Rig::new(&self.several, self.vocab_size, conditions);
        let mut clients = Vec::new();
        for (request, _) in cases {
            clients.push(rig.submit(request));
            (0..random.usize(..=pace)).for_each(|_| rig.turn());
        }
        rig.finish();
        for (client, (request, expected)) in clients.iter().zip(cases) {
            assert_eq!(bits(&client.answer()), bits(expected), "{request:?} in {conditions:?}");
        }
        rig
    }

    /// Runs the cases under conditions that between them cover every way of computing a token.
    fn check(&self, cases: &[(Request, Answer)], odd_rows: usize) {
        let whole = Capacity { cheap_rows: 64, asynchronous: false, ..self.capacity() };
        let run = |capacity, prefix_cache, speculation, pace| {
            let rig = self.crowd(cases, Conditions { capacity, prefix_cache, speculation }, pace);
            (rig.stats(), rig.overlapped_steps())
        };

        let (Stats { cached_tokens, accepted_tokens, drafted_tokens, .. }, _) =
            run(whole, true, true, 2);
        assert!(cached_tokens > 0 && accepted_tokens > 0 && drafted_tokens > accepted_tokens);

        let chunked = Capacity { max_rows: odd_rows, asynchronous: true, ..whole };
        let (stats, overlapped) = run(chunked, true, false, 6);
        assert!(overlapped > 0 && stats.cached_tokens > 0);

        let longest = cases.iter().map(|(request, _)| request.prompt.len() + request.max_tokens);
        let pages = longest.max().unwrap().div_ceil(whole.page_tokens) + 1;
        for (prefix_cache, asynchronous) in [(true, true), (false, false)] {
            let (stats, _) = run(Capacity { pages, asynchronous, ..whole }, prefix_cache, true, 0);
            assert!(stats.preemptions > 0);
        }
    }

    fn check_random_requests(&self, seed: u64, count: usize) {
        let page = self.capacity().page_tokens;
        let mut workload = Workload::new(seed, 2 * page + 3, page + 8);
        let mut cases = self.rivals(&[1, 2, 1, 2, 1], 2 * page + 5);
        for _ in 0..count {
            let request = workload.request();
            let answer = self.alone(&request);
            workload.remember(&request, &answer.tokens);
            cases.push((request, answer));
        }
        self.check(&cases, workload.among([1, 3, 7, 13]));
    }

    /// A greedy and a sampled request that start small and together outgrow a tight cache.
    fn rivals(&self, prompt: &[u32], max_tokens: usize) -> Vec<(Request, Answer)> {
        let sampled = Sampling { temperature: 0.7, top_p: 0.9, seed: 5, ..Sampling::default() };
        let cases = [Sampling::default(), sampled].map(|sampling| {
            let sampling =
                Sampling { repetition_penalty: 1.05, frequency_penalty: 0.02, ..sampling };
            let request = Request { sampling, logprobs: Some(2), ..greedy(prompt, max_tokens) };
            let answer = self.alone(&request);
            (request, answer)
        });
        cases.into()
    }
}

/// Debug output tells every `f32` from every other, which `==` does not.
fn bits(answer: &Answer) -> String {
    format!("{answer:?}")
}

fn tiny_settings(dtype: Dtype, quantization: Option<Quantization>) -> Settings {
    Settings {
        dtype: Some(dtype),
        quantization,
        threads: None,
        cache_bytes: Some(4 << 20),
        max_rows: Some(96),
    }
}

#[test]
fn on_the_reference() {
    let model = synthetic::model(Style::Llama, Shape::TINY, 1);
    let capacity =
        Capacity { page_tokens: 5, pages: 200, max_rows: 64, cheap_rows: 1, asynchronous: false };
    let runner = shared(reference::open(&model, capacity).unwrap());
    let devices =
        Devices { single: runner.clone(), several: runner, vocab_size: Shape::TINY.vocab };
    devices.check_random_requests(1, 12);
}

#[test]
fn on_the_cpu_for_every_style_and_type() {
    for (seed, style) in (0..).zip(Style::ALL) {
        let model = synthetic::model(style, Shape::TINY, seed);
        for (offset, dtype) in (0..).zip([Dtype::Bf16, Dtype::F16, Dtype::F32]) {
            let devices = Devices::open(Kind::Cpu, &model, &tiny_settings(dtype, None));
            devices.check_random_requests(3 * seed + offset, 12);
        }
    }
}

#[test]
fn on_the_cpu_with_quantized_weights() {
    let model = synthetic::model(Style::Llama, Shape::TINY, 1);
    for (seed, quantization) in (20..).zip([Quantization::Int8, Quantization::Int4]) {
        let settings = tiny_settings(Dtype::Bf16, Some(quantization));
        Devices::open(Kind::Cpu, &model, &settings).check_random_requests(seed, 12);
    }
}

#[test]
fn on_the_cpu_with_a_real_model() {
    const CODE: &str = "def area(width, height):\n    return width * height\n\n\
        def perimeter(width, height):\n    return 2 * (width + height)\n\ndef diagonal(width, height";
    let checkpoint = Checkpoint::locate("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let tokenizer = checkpoint.file("tokenizer.json").unwrap().unwrap();
    let encoded = tokenizers::Tokenizer::from_file(tokenizer).unwrap().encode(CODE, false).unwrap();
    let prompt = encoded.get_ids();
    let settings = Settings { cache_bytes: Some(32 << 20), ..Settings::default() };
    let devices = Devices::open(Kind::Cpu, &checkpoint.model().unwrap(), &settings);

    let mut cases = devices.rivals(&prompt[..3], 2 * devices.capacity().page_tokens + 5);
    for length in [prompt.len() - 5, prompt.len()] {
        let request = Request {
            logprobs: Some(3),
            prompt_logprobs: Some(1),
            ..greedy(&prompt[..length], 12)
        };
        let answer = devices.alone(&request);
        cases.push((request, answer));
    }
    devices.check(&cases, 13);
}
