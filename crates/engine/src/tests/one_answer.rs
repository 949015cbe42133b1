//! Checks on real devices that an answer is bit-identical however it is batched, cached or drafted.

use wingbeat_core::{Priority, Request, Sampling};
use wingbeat_device::{Capacity, DeviceSettings, Gpus, Kind, Quantization, Segment, reference};
use wingbeat_model::synthetic::{Shape, Style};
use wingbeat_model::{Dtype, Model, synthetic};
use wingbeat_testing::{family_folders, load};

use super::workload::Workload;
use super::{Answer, Conditions, Rig, SharedRunner, Stats, greedy, shared};

/// The same model, opened on one thread and on several.
struct Devices {
    single: SharedRunner,
    several: SharedRunner,
    vocab_size: usize,
}

impl Devices {
    fn open(kind: Kind, model: &Model, settings: &DeviceSettings) -> Self {
        Self::open_on([kind; 2], model, settings)
    }

    fn open_on([single, several]: [Kind; 2], model: &Model, settings: &DeviceSettings) -> Self {
        let open = |kind, threads| {
            let settings = DeviceSettings { threads: Some(threads), ..settings.clone() };
            let runner = match kind {
                Kind::Cpu => wingbeat_cpu::open(model, &settings),
                Kind::Cuda(gpus) => wingbeat_cuda::open(gpus, model, &settings),
            };
            shared(runner.unwrap())
        };
        Self {
            single: open(single, 1),
            several: open(several, 3),
            vocab_size: model.spec.vocab_size,
        }
    }

    fn capacity(&self) -> Capacity {
        self.single.lock().unwrap().capacity()
    }

    /// The answer with nothing else running, nothing cached, no drafts and no overlapped steps.
    fn alone(&self, request: &Request) -> Answer {
        let capacity = Capacity { asynchronous: false, ..self.capacity() };
        let conditions = Conditions { capacity, prefix_cache: false, speculation: false };
        let answer = Rig::new(&self.single, self.vocab_size, conditions).run(request).answer();
        assert!(matches!(answer.end, Some(Ok(_))), "{answer:?}");
        answer
    }

    /// Runs the requests together, arriving up to `pace` turns apart, and checks every answer.
    fn run_together(
        &self,
        cases: &[(Request, Answer)],
        conditions: Conditions,
        pace: usize,
    ) -> Rig {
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
            self.run_together(cases, Conditions { capacity, prefix_cache, speculation }, pace)
                .stats()
        };

        let Stats { cached_tokens, accepted_tokens, drafted_tokens, .. } =
            run(whole, true, true, 2);
        assert!(cached_tokens > 0 && accepted_tokens > 0 && drafted_tokens > accepted_tokens);

        // Some requests prevent a whole step from overlapping, so the fixed requests are also run
        // without the random ones.
        let capacity = Capacity { max_rows: odd_rows, asynchronous: true, ..whole };
        assert!(run(capacity, true, false, 6).cached_tokens > 0);
        run(capacity, true, false, 30);
        let conditions = Conditions { capacity, prefix_cache: true, speculation: false };
        assert!(self.run_together(&cases[..FIXED_REQUESTS], conditions, 30).overlapped_steps() > 0);

        let longest = cases.iter().map(|(request, _)| request.prompt.len() + request.max_tokens);
        let pages = longest.max().unwrap().div_ceil(whole.page_tokens);
        for (prefix_cache, asynchronous) in [(true, true), (false, false)] {
            let stats = run(Capacity { pages, asynchronous, ..whole }, prefix_cache, true, 0);
            assert!(stats.preemptions > 0);
        }
    }

    fn check_random_requests(&self, seed: u64, count: usize) {
        let page = self.capacity().page_tokens;
        let mut workload = Workload::new(seed, 2 * page + 3, page + 8);
        let fixed = fixed_requests(page).map(|request| {
            let answer = self.alone(&request);
            (request, answer)
        });
        let mut cases = Vec::from(fixed);
        for _ in 0..count {
            let mut request = workload.request();
            let answer = self.alone(&request);
            workload.predict(&mut request, &answer.tokens);
            workload.remember(&request, &answer.tokens);
            cases.push((request, answer));
        }
        self.check(&cases, workload.among([1, 3, 7, 13]));
    }

    /// Attention starts a new split at position `edge`, which the random requests are too short to
    /// reach. Here a prefill chunk, a draft and a preempted sequence each cross it.
    fn check_across(&self, edge: usize) {
        let cases = long_requests(edge).map(|request| {
            let answer = self.alone(&request);
            (request, answer)
        });
        let whole = Capacity { cheap_rows: 64, asynchronous: false, ..self.capacity() };
        let roomy = Conditions { capacity: whole, prefix_cache: true, speculation: true };
        let rig = self.run_together(&cases, roomy, 2);
        assert!(rig.stats().cached_tokens > 0 && drafted_past(&rig, edge));

        // There are only enough pages for one of the first two requests to pass `edge`.
        let pages = 2 * edge / whole.page_tokens + 1;
        let capacity = Capacity { pages, max_rows: 87, asynchronous: true, ..whole };
        let tight = Conditions { capacity, prefix_cache: false, speculation: false };
        assert!(self.run_together(&cases[..2], tight, 0).stats().preemptions > 0);
    }
}

/// The outputs of the first two cross `edge`, and so does the prompt of the third.
fn long_requests(edge: usize) -> [Request; 3] {
    let mut random = fastrand::Rng::with_seed(7);
    let text: Vec<u32> = (0..edge + 9).map(|_| random.u32(3..200)).collect();
    let repetitive = [&text[..edge - 9], &[1, 2, 1, 2, 1]].concat();
    [
        greedy(&text[..edge - 4], 20),
        Request { sampling: two_tokens(), ..greedy(&repetitive, 20) },
        greedy(&text, 2),
    ]
    .map(|request| Request { logprobs: Some(2), ..request })
}

/// Whether some step checked a draft token beyond `position`.
fn drafted_past(rig: &Rig, position: usize) -> bool {
    rig.history.lock().unwrap().iter().any(|(step, _)| {
        step.segments.iter().any(|Segment { rows, position: start, .. }| {
            let samples = step.samples.iter().filter(|sample| rows.contains(&sample.row));
            start + rows.len() > position && samples.count() > 1
        })
    })
}

/// Samples randomly between two tokens, so that drafts are sometimes accepted and sometimes not.
fn two_tokens() -> Sampling {
    Sampling { temperature: 50.0, logit_bias: vec![(1, 1e4), (2, 1e4)], ..Sampling::default() }
}

const FIXED_REQUESTS: usize = 4;

/// These requests ensure that preemption, cache hits, drafts and overlap all occur on any model.
fn fixed_requests(page_tokens: usize) -> [Request; FIXED_REQUESTS] {
    let penalised =
        Sampling { repetition_penalty: 1.05, frequency_penalty: 0.02, ..Sampling::default() };
    let sampled = Sampling { temperature: 0.7, top_p: 0.9, seed: 5, ..penalised.clone() };
    // Two of these are served first, grow at the same rate, and together outgrow a small cache.
    let twin = |salt| Request {
        sampling: sampled.clone(),
        cache_salt: vec![9, salt],
        priority: Priority { is_editor: true, ..Priority::default() },
        ..greedy(&[1], 2 * page_tokens + 8)
    };
    let short = |sampling| Request { sampling, ..greedy(&[1, 2, 1, 2, 1], 20) };
    [twin(0), twin(1), short(penalised), short(two_tokens())]
        .map(|request| Request { logprobs: Some(2), ..request })
}

/// Debug output distinguishes all `f32` values, such as 0.0 and -0.0, which `==` does not.
fn bits(answer: &Answer) -> String {
    format!("{answer:?}")
}

fn tiny_settings(dtype: Dtype, quantization: Option<Quantization>) -> DeviceSettings {
    DeviceSettings {
        dtype: Some(dtype),
        quantization,
        threads: None,
        cache_bytes: Some(4 << 20),
        max_rows: Some(96),
        device_share: Default::default(),
    }
}

#[test]
fn on_the_reference() {
    let model = synthetic::model(Style::Llama, Shape::TINY, 1);
    let capacity = Capacity {
        page_tokens: 5,
        pages: 200,
        windows: None,
        states: None,
        max_rows: 64,
        cheap_rows: 1,
        asynchronous: false,
        draft_sequences: usize::MAX,
    };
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
            // It takes three splits for the order of merging to matter.
            devices.check_across(2 * wingbeat_cpu::SPLIT);
        }
    }
}

#[test]
#[ignore = "needs a GPU, or scripts/emulated-gpu"]
fn on_cuda_for_every_style() {
    let types = [
        (Dtype::Bf16, None),
        (Dtype::F16, None),
        (Dtype::Bf16, Some(Quantization::Int8)),
        (Dtype::F16, Some(Quantization::Int4)),
    ];
    for ((seed, style), (dtype, quantization)) in (0..).zip(Style::ALL).zip(types.iter().cycle()) {
        let open = |layers| {
            let model = synthetic::model(style, Shape { layers, ..Shape::TINY }, seed);
            // The baseline runs both layers on one GPU. The batched run splits them into two
            // pipeline stages.
            let kinds = [1, layers].map(|stages| Kind::Cuda(Gpus::of(&vec![0; stages]).unwrap()));
            Devices::open_on(kinds, &model, &tiny_settings(*dtype, *quantization))
        };
        // The random requests take many steps, which an emulated GPU is slow at.
        open(1).check_random_requests(seed, 3);
        // Only from the second layer on do cached keys depend on attention and the MLP.
        open(2).check_across(wingbeat_cuda::SPLIT);
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn on_the_cpu_for_every_family() {
    for (seed, folder) in (40..).zip(family_folders()) {
        println!("{}", folder.display());
        let (model, settings) = (load(&folder).unwrap(), tiny_settings(Dtype::Bf16, None));
        let devices = Devices::open(Kind::Cpu, &model, &settings);
        devices.check_random_requests(seed, 6);
        devices.check_across(wingbeat_cpu::SPLIT);
    }
}

#[test]
fn on_the_cpu_with_quantized_weights() {
    let model = synthetic::model(Style::Llama, Shape::TINY, 1);
    for (seed, quantization) in (20..).zip([Quantization::Int8, Quantization::Int4]) {
        let settings = tiny_settings(Dtype::Bf16, Some(quantization));
        let devices = Devices::open(Kind::Cpu, &model, &settings);
        devices.check_random_requests(seed, 12);
        devices.check_across(2 * wingbeat_cpu::SPLIT);
    }
}
