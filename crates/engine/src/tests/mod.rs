//! Shared test helpers: a client, and a rig that drives the engine one iteration at a time.

mod faults;
mod grammars;
mod model_based;
mod one_answer;
mod plain;
mod predictions;
mod priorities;
mod reuse;
mod scheduling;
mod toy;
mod workload;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use wingbeat_core::{Beam, Bounds, Error, Event, Finish, Logprobs, Priority, Request, Sink};
use wingbeat_device::{Capacity, Outcome, Runner, Step};

use crate::output::reply::Reply;
use crate::output::stats::{Meter, Stats};
use crate::rank::Tier;
use crate::sequence::Sequence;
use crate::worker::Worker;

/// All of a request's events combined, without the fields that may depend on load.
#[derive(Clone, Debug, Default, PartialEq)]
struct Answer {
    tokens: Vec<u32>,
    logprobs: Vec<Logprobs>,
    prompt_logprobs: Vec<Logprobs>,
    beams: Vec<Beam>,
    end: Option<Result<Finish, Error>>,
}

#[derive(Clone, Default)]
struct Client {
    events: Arc<Mutex<Vec<Event>>>,
    cancelled: Arc<AtomicBool>,
}

impl Sink for Client {
    fn send(&mut self, event: Event) {
        self.events.lock().unwrap().push(event);
    }

    fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }
}

impl Client {
    fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// Combines the events, and checks that they came in a valid order.
    fn answer(&self) -> Answer {
        let mut answer = Answer::default();
        for (index, event) in self.events.lock().unwrap().iter().cloned().enumerate() {
            assert_eq!(answer.end, None, "an event came after the last");
            assert!(index == 0 || event.prompt_logprobs.is_empty());
            answer.tokens.extend(event.tokens);
            answer.logprobs.extend(event.logprobs);
            answer.prompt_logprobs.extend(event.prompt_logprobs);
            answer.beams.extend(event.beams);
            answer.end = event.end;
        }
        answer
    }

    fn tokens(&self) -> usize {
        self.answer().tokens.len()
    }

    fn cached_tokens(&self) -> usize {
        self.events.lock().unwrap().last().expect("an event has come").cached_tokens
    }
}

#[derive(Clone, Copy, Debug)]
struct Conditions {
    capacity: Capacity,
    prefix_cache: bool,
    speculation: bool,
}

type SharedRunner = Arc<Mutex<Box<dyn Runner>>>;

/// Wraps a runner to report a smaller capacity, and checks that the engine stays within it.
struct Limited {
    runner: SharedRunner,
    capacity: Capacity,
    /// Steps that have been launched, but that the inner runner gets only when they are collected.
    deferred: VecDeque<Step>,
    defers: bool,
    in_flight: usize,
    /// Every step, and whether it was launched while another was in flight.
    history: Arc<Mutex<Vec<(Step, bool)>>>,
}

impl Runner for Limited {
    fn describe(&self) -> String {
        self.runner.lock().unwrap().describe()
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        assert!(self.in_flight <= usize::from(self.capacity.asynchronous));
        assert!(step.rows() <= self.capacity.max_rows);
        assert!(step.page_table.iter().all(|&page| (page as usize) < self.capacity.pages));
        match self.defers {
            true => self.deferred.push_back(step.clone()),
            false => self.runner.lock().unwrap().launch(step)?,
        }
        self.history.lock().unwrap().push((step.clone(), self.in_flight > 0));
        self.in_flight += 1;
        Ok(())
    }

    fn collect(&mut self, outcome: &mut Outcome) -> Result<()> {
        self.in_flight = self.in_flight.checked_sub(1).context("no step was launched")?;
        let mut runner = self.runner.lock().unwrap();
        if let Some(step) = self.deferred.pop_front() {
            runner.launch(&step)?;
        }
        runner.collect(outcome)
    }
}

/// The engine without its thread, so that a test decides what happens between any two steps.
struct Rig {
    worker: Worker,
    meter: Meter,
    bounds: Bounds,
    speculation: bool,
    arrivals: Vec<Vec<Sequence>>,
    history: Arc<Mutex<Vec<(Step, bool)>>>,
}

impl Rig {
    fn new(runner: &SharedRunner, vocab_size: usize, conditions: Conditions) -> Self {
        let Conditions { capacity, prefix_cache, speculation } = conditions;
        let (meter, history) = (Meter::default(), Arc::default());
        let limited = Limited {
            runner: runner.clone(),
            capacity,
            deferred: VecDeque::new(),
            defers: capacity.asynchronous && !runner.lock().unwrap().capacity().asynchronous,
            in_flight: 0,
            history: Arc::clone(&history),
        };
        Self {
            worker: Worker::new(Box::new(limited), prefix_cache, Arc::default(), meter.clone()),
            meter,
            bounds: Bounds { vocab_size, context_length: capacity.pages * capacity.page_tokens },
            speculation,
            arrivals: Vec::new(),
            history,
        }
    }

    /// The request arrives at the next turn.
    fn submit(&mut self, request: &Request) -> Client {
        let client = Client::default();
        let request = request.clone().validate(self.bounds).unwrap();
        let is_idle = Tier::of(request.priority).is_idle();
        self.meter.lock().queued += usize::from(!is_idle);
        self.meter.lock().idle_work += usize::from(is_idle);
        let tier = Tier::of(if is_idle { request.priority } else { Priority::default() });
        let reply = Reply::new(Box::new(client.clone()), self.meter.clone(), tier);
        let sequence = Sequence::new(request, reply, self.bounds.vocab_size, self.speculation);
        self.arrivals.push(vec![sequence]);
        client
    }

    /// Submits the copies as one client's.
    fn submit_copies(&mut self, request: &Request, count: usize) -> Vec<Client> {
        let mut request = request.clone();
        if request.priority.group == 0 {
            request.priority.group = u64::MAX - self.stats().steps - self.arrivals.len() as u64;
        }
        (0..count).map(|_| self.submit(&request)).collect()
    }

    /// Runs one iteration of the engine's loop, then waits for all the masks that it requested, so
    /// that step counts are deterministic.
    fn turn(&mut self) {
        self.turn_without_waiting();
        let scheduler = &mut self.worker.scheduler;
        while scheduler.awaits_masks() {
            let soon = Instant::now() + Duration::from_millis(100);
            scheduler.mask_threads.wait(&crossbeam_channel::never::<()>(), soon);
            scheduler.receive_masks();
        }
    }

    fn turn_without_waiting(&mut self) {
        self.worker.turn(self.arrivals.drain(..));
        self.worker.scheduler.check();
    }

    /// Runs until the engine is idle, and checks that no request or page is still held.
    fn finish(&mut self) {
        for _ in 0..1_000_000 {
            if self.arrivals.is_empty() && self.worker.is_idle() {
                let Stats { running, queued, idle_work, pages_held, .. } = self.stats();
                return assert_eq!((running, queued, idle_work, pages_held), (0, 0, 0, 0));
            }
            self.turn();
        }
        panic!("the engine never went idle");
    }

    fn run(&mut self, request: &Request) -> Client {
        let client = self.submit(request);
        self.finish();
        client
    }

    fn stats(&self) -> Stats {
        self.meter.lock().clone()
    }

    fn overlapped_steps(&self) -> usize {
        self.history.lock().unwrap().iter().filter(|(_, overlapped)| *overlapped).count()
    }
}

fn shared(runner: Box<dyn Runner>) -> SharedRunner {
    Arc::new(Mutex::new(runner))
}

fn greedy(prompt: &[u32], max_tokens: usize) -> Request {
    Request { prompt: prompt.into(), max_tokens, ..Request::default() }
}

fn text(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(..toy::POISON)).collect()
}

fn with(change: impl FnOnce(&mut Conditions)) -> Conditions {
    let mut conditions = toy::ROOMY;
    change(&mut conditions);
    conditions
}
