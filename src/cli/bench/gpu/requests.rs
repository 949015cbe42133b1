//! Tables that time whole requests through the engine.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Instant;

use anyhow::{Result, anyhow};
use wingbeat_core::{Bounds, Error, Event, Finish, Request, Sampling, Sink};
use wingbeat_cuda::{Pipeline, Tuning};
use wingbeat_device::conformance::scoring;
use wingbeat_device::{Capacity, Outcome, Runner, Step};
use wingbeat_engine::Engine;
use wingbeat_model::Model;

use super::{Bench, CODEGEN, Design, SMALL, heading};

/// One request in this many repeats itself, and so always has a draft that is right.
const DRAFTING_SHARE: usize = 16;
const PROMPT_TOKENS: usize = 4;

impl Bench {
    /// Random weights repeat themselves, which would flatter speculation.
    fn engine(&self, model: &Model) -> Result<Engine> {
        let runner = self.profiler.runner(model, &self.settings(None))?;
        Ok(start_engine(Box::new(runner), model, false))
    }

    /// What `draft_sequences` should be: the number of requests from which drafts cost the others time.
    pub fn drafts(&self, design: Design) -> Result<()> {
        let model = self.model(design);
        let loaded =
            Shared(Arc::new(Mutex::new(self.profiler.runner(&model, &self.settings(None))?)));
        let title = format!(
            "Drafts: ms for each token of the other requests to {}, where one request in {DRAFTING_SHARE} always has a draft",
            design.0
        );
        heading(&title, "Requests|draft_sequences=0|draft_sequences=1000");
        let counts: &[usize] = if self.rehearsal { &[2] } else { &[8, 16, 32, 64] };
        for &count in counts {
            let time = |draft_sequences| {
                loaded.lock().retune(Tuning { draft_sequences, ..self.profiler.tuning })?;
                let engine = start_engine(Box::new(loaded.clone()), &model, true);
                let max_tokens = self.scaled(50) + 3;
                // The first round captures the graphs.
                let mut seconds = 0.0;
                for round in 0..2 {
                    let requests = mixed_requests(&model, count, max_tokens, round);
                    seconds =
                        serve_until(&engine, requests, count - count.div_ceil(DRAFTING_SHARE))?;
                }
                anyhow::Ok(1e3 * seconds / max_tokens as f64)
            };
            println!("| {count} | {:.3} | {:.3} |", time(0)?, time(1000)?);
        }
        Ok(())
    }

    pub fn burst(&self) -> Result<()> {
        let model = self.model(CODEGEN);
        let engine = self.engine(&model)?;
        let requests = [674, 1361, 598, 406, 1600, 1377].map(|length| Request {
            prompt: scoring::random_tokens(&model, self.scaled(length), length as u64).into(),
            max_tokens: self.scaled(500),
            sampling: Sampling { temperature: 0.8, top_p: 0.95, ..Sampling::default() },
            ..Request::default()
        });
        let seconds = serve(&engine, requests.into())?;
        println!(
            "| {} | six requests at once, 500 new tokens each | {:.0} |",
            CODEGEN.0,
            seconds * 1e3
        );
        Ok(())
    }

    pub fn typing(&self) -> Result<()> {
        let model = self.model(SMALL);
        let engine = self.engine(&model)?;
        let (file, keystrokes) = (self.scaled(1400), self.scaled(200) + 1);
        let tokens = scoring::random_tokens(&model, file + 3 * keystrokes, 1);
        let times = (0..keystrokes).map(|typed| {
            let prompt = tokens[..file + 3 * typed].to_vec();
            serve(
                &engine,
                vec![Request { prompt: prompt.into(), max_tokens: 1, ..Request::default() }],
            )
        });
        let mut times = times.collect::<Result<Vec<_>>>()?;
        println!(
            "| {} | first token of a new 1,400-token prompt | {:.2} |",
            SMALL.0,
            times[0] * 1e3
        );
        times.sort_by(f64::total_cmp);
        let median = times[times.len() / 2];
        println!("| {} | first token after typing 3 more, median | {:.2} |", SMALL.0, median * 1e3);
        Ok(())
    }
}

fn mixed_requests(model: &Model, count: usize, max_tokens: usize, round: usize) -> Vec<Request> {
    let request = |index: usize| {
        let seed = (round * count + index) as u64;
        let repeats = index.is_multiple_of(DRAFTING_SHARE);
        // At this temperature the others never repeat themselves.
        let logit_bias = Vec::from_iter(repeats.then_some((7, 1000.0)));
        Request {
            prompt: scoring::random_tokens(model, PROMPT_TOKENS, seed).into(),
            // It outlasts the others, which are the ones that are timed.
            max_tokens: if repeats {
                model.spec.context_length - PROMPT_TOKENS
            } else {
                max_tokens
            },
            sampling: Sampling { temperature: 5.0, seed, logit_bias, ..Sampling::default() },
            ..Request::default()
        }
    };
    (0..count).map(request).collect()
}

fn start_engine(runner: Box<dyn Runner>, model: &Model, speculation: bool) -> Engine {
    let spec = &model.spec;
    let bounds = Bounds { vocab_size: spec.vocab_size, context_length: spec.context_length };
    let settings = wingbeat_engine::Settings {
        prefix_cache: true,
        speculation,
        max_requests: 128,
        idle_timeout: None,
        device_share: Default::default(),
    };
    Engine::start(runner, bounds, settings)
}

/// Lets one engine after another use the same weights.
#[derive(Clone)]
struct Shared(Arc<Mutex<Pipeline>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Pipeline> {
        self.0.lock().expect("no step has panicked")
    }
}

impl Runner for Shared {
    fn describe(&self) -> String {
        self.lock().describe()
    }

    fn capacity(&self) -> Capacity {
        self.lock().capacity()
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        self.lock().launch(step)
    }

    fn collect(&mut self, outcome: &mut Outcome) -> Result<()> {
        self.lock().collect(outcome)
    }
}

struct Ending {
    sender: Sender<Result<Finish, Error>>,
    is_wanted: Weak<()>,
}

impl Sink for Ending {
    fn send(&mut self, event: Event) {
        // Nobody listens once the timing is over.
        event.end.map(|end| self.sender.send(end).ok());
    }

    fn is_cancelled(&self) -> bool {
        self.is_wanted.strong_count() == 0
    }
}

/// Returns the seconds until all of the requests have ended.
fn serve(engine: &Engine, requests: Vec<Request>) -> Result<f64> {
    let count = requests.len();
    serve_until(engine, requests, count)
}

/// Returns the seconds until `count` of the requests have ended, and cancels the rest.
fn serve_until(engine: &Engine, requests: Vec<Request>, count: usize) -> Result<f64> {
    let (started, wanted, (sender, ends)) = (Instant::now(), Arc::new(()), channel());
    let requests = requests.into_iter().map(|request| {
        let sink = Ending { sender: sender.clone(), is_wanted: Arc::downgrade(&wanted) };
        Ok((request.validate(engine.bounds())?, Box::new(sink) as Box<dyn Sink>))
    });
    engine.submit(requests.collect::<Result<_>>()?)?;
    for end in ends.iter().take(count) {
        end.map_err(|error| anyhow!(error))?;
    }
    Ok(started.elapsed().as_secs_f64())
}
