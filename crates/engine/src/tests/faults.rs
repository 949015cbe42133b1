//! Tests the engine on its own thread, and its handling of faults.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Result, bail};
use wingbeat_core::{Bounds, Error, Event, Finish, Priority, Request, Sink};
use wingbeat_device::{Capacity, Outcome, Runner, Step, Token};

use super::toy::{NOISE, POISON, ROOMY, VOCAB};
use super::{Answer, Client, greedy, plain};
use crate::{Engine, Settings};

/// A step whose first three rows all hold one of these tokens fails in the named way.
const PANIC_IN_LAUNCH: u32 = 20;
const PANIC_IN_COLLECT: u32 = 21;
const LOST_PICKS: u32 = 22;
const DEVICE_ERROR: u32 = 23;

/// A runner that fails once in each way, before it has written anything.
struct Faulty {
    runner: Box<dyn Runner>,
    asynchronous: bool,
    armed: Vec<u32>,
    launched: Vec<Option<u32>>,
    /// The first step waits for this to be dropped.
    gate: Receiver<()>,
    _alive: Arc<()>,
}

impl Runner for Faulty {
    fn describe(&self) -> String {
        self.runner.describe()
    }

    fn capacity(&self) -> Capacity {
        Capacity { asynchronous: self.asynchronous, ..self.runner.capacity() }
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        self.gate.recv().ok();
        let set_off = |&mut token: &mut u32| step.tokens.starts_with(&[Token::Known(token); 3]);
        let fault = self.armed.extract_if(.., set_off).next();
        match fault {
            Some(PANIC_IN_LAUNCH) => panic!("a kernel is wrong"),
            Some(DEVICE_ERROR) => bail!("fell off the bus"),
            Some(_) => {}
            None => self.runner.launch(step)?,
        }
        self.launched.push(fault);
        Ok(())
    }

    fn collect(&mut self, outcome: &mut Outcome) -> Result<()> {
        match self.launched.remove(0) {
            Some(PANIC_IN_COLLECT) => panic!("a kernel is wrong"),
            Some(_) => Ok(()),
            None => self.runner.collect(outcome),
        }
    }
}

/// Lets the test wait for the last event.
struct Signalling(Client, Sender<()>);

impl Sink for Signalling {
    fn send(&mut self, event: Event) {
        let last = event.end.is_some();
        self.0.send(event);
        if last {
            self.1.send(()).ok();
        }
    }

    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}

struct Call(Client, Receiver<()>);

impl Call {
    fn wait(self) -> Answer {
        self.1.recv().expect("a last event comes");
        self.0.answer()
    }
}

struct Started {
    engine: Engine,
    gate: Sender<()>,
    alive: Arc<()>,
}

fn start(asynchronous: bool, max_requests: usize) -> Started {
    let ((gate, closed), alive) = (channel(), Arc::new(()));
    let runner = Faulty {
        runner: NOISE.open(ROOMY.capacity),
        asynchronous,
        armed: vec![PANIC_IN_LAUNCH, PANIC_IN_COLLECT, LOST_PICKS, DEVICE_ERROR],
        launched: Vec::new(),
        gate: closed,
        _alive: alive.clone(),
    };
    let bounds = Bounds { vocab_size: VOCAB, context_length: 1 << 20 };
    let settings = Settings {
        prefix_cache: true,
        speculation: true,
        max_requests,
        idle_timeout: None,
        device_share: Default::default(),
    };
    Started { engine: Engine::start(Box::new(runner), bounds, settings), gate, alive }
}

fn submit(engine: &Engine, requests: &[&Request]) -> Result<Vec<Call>, Error> {
    let (batch, calls) = requests
        .iter()
        .map(|&request| {
            let (client, (ended, wait)) = (Client::default(), channel());
            let sink: Box<dyn Sink> = Box::new(Signalling(client.clone(), ended));
            ((request.clone().validate(engine.bounds()).unwrap(), sink), Call(client, wait))
        })
        .unzip();
    engine.submit(batch).map(|()| calls)
}

fn answers<const N: usize>(engine: &Engine, requests: [&Request; N]) -> [Answer; N] {
    let calls = submit(engine, &requests).unwrap();
    calls.into_iter().map(Call::wait).collect::<Vec<_>>().try_into().unwrap()
}

fn error(answer: &Answer) -> String {
    answer.end.clone().unwrap().unwrap_err().to_string()
}

#[test]
fn the_context_is_cut_to_the_cache() {
    assert_eq!(start(false, 1).engine.bounds().context_length, 512 * 16);
}

#[test]
fn a_full_queue_refuses_a_whole_batch_until_there_is_room() {
    let Started { engine, gate, .. } = start(false, 3);
    let request = greedy(&[1, 2], 5);
    let waiting = submit(&engine, &[&request; 2]).unwrap();
    assert_eq!(submit(&engine, &[&request; 2]).err(), Some(Error::QueueFull { limit: 3 }));
    assert!(matches!(submit(&engine, &[&request; 4]), Err(Error::Invalid { .. })));
    drop(gate);
    waiting.into_iter().for_each(|call| drop(call.wait()));
    assert_eq!(answers(&engine, [&request; 3])[2], plain::answer(NOISE, &request));

    let stats = engine.stats();
    assert_eq!((stats.running, stats.queued, stats.generated_tokens), (0, 0, 25));
    assert_eq!((stats.prompt_tokens, stats.cached_tokens), (10, 4));
    assert_eq!((stats.queue_time[0].count(), stats.time_to_first_token[0].count()), (5, 5));
    assert_eq!(stats.inter_token_latency[0].count(), 20);
    assert!(stats.finished.by_reason().any(|reason| reason == ("length", 5)));
}

#[test]
fn editor_requests_are_accepted_when_others_have_filled_the_queue() {
    let Started { engine, gate, .. } = start(false, 2);
    let plain = greedy(&[1, 2], 5);
    let from_editor = |priority| Request {
        priority: Priority { is_editor: true, level: priority, ..Priority::default() },
        ..plain.clone()
    };
    let is_refused =
        |request| submit(&engine, &[request]).err() == Some(Error::QueueFull { limit: 2 });
    let (keystroke, lowered) = (from_editor(0), from_editor(1));
    let mut calls = submit(&engine, &[&plain; 2]).unwrap();
    assert!(is_refused(&plain) && is_refused(&lowered));
    calls.extend(submit(&engine, &[&keystroke; 2]).unwrap());
    assert!(is_refused(&keystroke));
    drop(gate);
    calls.into_iter().for_each(|call| drop(call.wait()));
    assert_eq!(answers(&engine, [&keystroke; 2])[1], plain::answer(NOISE, &plain));
}

#[test]
fn a_request_with_no_token_to_pick_fails_alone() {
    let Started { engine, .. } = start(false, 9);
    let good = greedy(&[1, 2, 3], 10);
    let poisoned = greedy(&[1, POISON, 3], 10);
    let scored = Request { prompt_logprobs: Some(0), max_tokens: 0, ..poisoned.clone() };
    let bad_words = (0..VOCAB as u32).map(|token| vec![token]).collect();
    let banned = Request { bad_words, ..good.clone() };
    let answers = answers(&engine, [&good, &poisoned, &scored, &banned]);
    assert_eq!(answers[0], plain::answer(NOISE, &good));
    assert!(error(&answers[1]).contains("position 3 are not finite"));
    assert!(error(&answers[2]).contains("position 2 are not finite"));
    assert!(error(&answers[3]).starts_with("bad_words: every token is banned"));
}

#[test]
fn a_panic_fails_its_step_and_leaves_nothing_unwritten_in_the_cache() {
    for asynchronous in [false, true] {
        let Started { engine, .. } = start(asynchronous, 9);
        for fault in [PANIC_IN_LAUNCH, PANIC_IN_COLLECT] {
            // The first fills a step exactly, so the second is queued or in the next step.
            let (doomed, queued) = (greedy(&[fault; 64], 1), greedy(&[fault - 10; 100], 5));
            let [failed, spared] = answers(&engine, [&doomed, &queued]);
            assert!(error(&failed).contains("a kernel is wrong"));
            assert_eq!(spared, plain::answer(NOISE, &queued));
            assert_eq!(answers(&engine, [&doomed]), [plain::answer(NOISE, &doomed)]);
        }
        assert_eq!(engine.health(), Ok(()));
    }
}

#[test]
fn the_engine_survives_a_panic_in_the_scheduler() {
    for asynchronous in [false, true] {
        let Started { engine, .. } = start(asynchronous, 1);
        let request = greedy(&[LOST_PICKS; 20], 1);
        assert!(error(&answers(&engine, [&request])[0]).contains("in the scheduler"));
        assert_eq!(answers(&engine, [&request]), [plain::answer(NOISE, &request)]);
    }
}

#[test]
fn a_lost_device_fails_every_request_and_the_health_check() {
    let Started { engine, .. } = start(true, 9);
    let (doomed, queued) = (greedy(&[DEVICE_ERROR; 64], 1), greedy(&[1; 100], 5));
    for answer in answers(&engine, [&doomed, &queued]) {
        assert!(error(&answer).contains("fell off the bus"));
    }
    assert!(matches!(engine.health(), Err(Error::Unavailable(_))));
    assert_eq!(submit(&engine, &[&queued]).err(), engine.health().err());
}

#[test]
fn a_cancelled_request_ends_and_a_dropped_engine_ends_the_rest() {
    let Started { engine, gate, alive } = start(true, 9);
    let endless = greedy(&[1], 8000);
    let mut calls = submit(&engine, &[&endless; 3]).unwrap();
    let cancelled = calls.remove(0);
    cancelled.0.cancel();
    drop(gate);
    assert_eq!(cancelled.wait().end, Some(Ok(Finish::Cancelled)));
    drop(engine);
    assert_eq!(Arc::strong_count(&alive), 1, "the runner is dropped");
    assert!(calls.into_iter().all(|call| error(&call.wait()) == "the engine is stopping"));
}

#[test]
fn idle_work_takes_no_place_in_the_queue_and_is_not_counted_as_load() {
    let Started { engine, gate, .. } = start(false, 2);
    let priority = Priority { level: crate::IDLE_LEVEL, ..Priority::default() };
    let (idle, plain) = (Request { priority, ..greedy(&[3, 4], 0) }, greedy(&[1, 2], 5));
    let mut calls = submit(&engine, &[&idle; 2]).unwrap();
    assert_eq!(submit(&engine, &[&idle]).err(), Some(Error::QueueFull { limit: 2 }));
    calls.extend(submit(&engine, &[&plain; 2]).unwrap());
    let stats = engine.stats();
    assert_eq!((stats.running + stats.queued, stats.idle_work), (2, 2));
    drop(gate);
    calls.into_iter().for_each(|call| drop(call.wait()));
    let stats = engine.stats();
    let finished: u64 = stats.finished.by_reason().map(|(_, count)| count).sum();
    assert_eq!((stats.idle_work, stats.prompt_tokens, finished), (0, 4, 2));
}
