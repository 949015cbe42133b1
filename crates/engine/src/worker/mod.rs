//! The engine's thread: schedule, run, commit.

pub mod health;
pub mod masks;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, TryRecvError};
use health::Health;
use wingbeat_core::Error;
use wingbeat_device::{DeviceShare, Outcome, Runner, Step};

use crate::output::stats::Meter;
use crate::schedule::Scheduler;
use crate::sequence::Sequence;

const LOG_INTERVAL: Duration = Duration::from_secs(5);
/// A step waits for quick masks this long, or for a quarter of the last iteration's time if that is
/// longer, up to `masks::SLOW`.
const LEAST_WAIT_FOR_MASKS: Duration = Duration::from_millis(2);
/// How often cancellations are checked while every sequence is waiting for its masks.
const CANCELLATION_POLL: Duration = Duration::from_millis(20);

pub struct Worker {
    pub scheduler: Scheduler,
    pub device_share: DeviceShare,
    pub idle_timeout: Option<Duration>,
    runner: Box<dyn Runner>,
    asynchronous: bool,
    /// How many steps have been launched and not yet collected.
    launched: usize,
    /// Whether the last step had no rows, and only masks or new requests can change that.
    is_stalled: bool,
    step: Step,
    outcome: Outcome,
    health: Arc<Health>,
    meter: Meter,
}

impl Worker {
    pub fn new(
        runner: Box<dyn Runner>,
        prefix_cache: bool,
        health: Arc<Health>,
        meter: Meter,
    ) -> Self {
        let capacity = runner.capacity();
        Self {
            scheduler: Scheduler::new(capacity, prefix_cache, meter.clone()),
            device_share: DeviceShare::default(),
            idle_timeout: None,
            runner,
            asynchronous: capacity.asynchronous,
            launched: 0,
            is_stalled: false,
            step: Step::default(),
            outcome: Outcome::default(),
            health,
            meter,
        }
    }

    /// Serves until the other end of `inbox` is dropped. It sleeps while there is nothing to do.
    pub fn run(mut self, inbox: &Receiver<Vec<Sequence>>) {
        let mut logged = (Instant::now(), self.meter.lock().clone());
        loop {
            let first = match self.is_idle() {
                true => self.wait_for_requests(inbox).ok_or(TryRecvError::Disconnected),
                false => inbox.try_recv(),
            };
            if matches!(first, Err(TryRecvError::Disconnected)) {
                return self.drain();
            }
            // The interval starts again after a long idle time, which would dilute the rates.
            if self.is_idle() && logged.0.elapsed() > 2 * LOG_INTERVAL {
                logged = (Instant::now(), self.meter.lock().clone());
            }
            let started = Instant::now();
            self.turn(first.into_iter().chain(inbox.try_iter()));
            self.wait_for_masks(inbox, started.elapsed());
            if logged.0.elapsed() > LOG_INTERVAL {
                let stats = self.meter.lock().clone();
                log::info!("{}", stats.summary(&logged.1, logged.0.elapsed()));
                logged = (Instant::now(), stats);
            }
        }
    }

    /// Sleeps until requests arrive, and releases the KV cache if the idle timeout passes first.
    /// Returns `None` if the engine has been dropped.
    fn wait_for_requests(&mut self, inbox: &Receiver<Vec<Sequence>>) -> Option<Vec<Sequence>> {
        self.device_share.want(None);
        let has_run = self.meter.lock().steps > 0;
        if let Some(timeout) = self.idle_timeout.filter(|_| has_run) {
            match inbox.recv_timeout(timeout) {
                Err(RecvTimeoutError::Timeout) => self.release_cache(timeout),
                received => return received.ok(),
            }
        }
        inbox.recv().ok()
    }

    fn release_cache(&mut self, idle: Duration) {
        // No request is running, so none gets this error.
        self.scheduler.reset(&Error::Internal("the KV cache was released".into()));
        match self.runner.release_cache() {
            Ok(()) => log::info!("released the KV cache after {} s idle", idle.as_secs()),
            Err(error) => log::warn!("cannot release the KV cache's memory: {error:#}"),
        }
    }

    /// Waits briefly for quick masks, and sleeps if nothing can run until masks arrive. A new
    /// request ends either wait.
    fn wait_for_masks(&mut self, inbox: &Receiver<Vec<Sequence>>, last_turn: Duration) {
        if !self.scheduler.awaits_masks() {
            return;
        }
        let deadline = Instant::now() + (last_turn / 4).clamp(LEAST_WAIT_FOR_MASKS, masks::SLOW);
        while self.scheduler.expects_masks()
            && !self.device_share.is_due()
            && self.scheduler.mask_threads.wait(inbox, deadline)
        {
            self.is_stalled &= !self.scheduler.receive_masks();
        }
        self.scheduler.stop_expecting_masks();
        if self.is_stalled {
            self.device_share.want(None);
            self.health.allow_time_for(0, &self.device_share);
            self.scheduler.mask_threads.wait(inbox, Instant::now() + CANCELLATION_POLL);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_empty() && self.launched == 0
    }

    /// Runs one iteration of the loop: queues `arrivals`, then launches a step, collects one, or
    /// both.
    pub fn turn(&mut self, arrivals: impl Iterator<Item = Vec<Sequence>>) {
        let turn = catch_unwind(AssertUnwindSafe(|| {
            // Drop cancelled requests first, so that a keystroke is not ranked behind the one that
            // it replaced.
            self.scheduler.drop_cancelled();
            arrivals.flatten().for_each(|sequence| self.scheduler.add(sequence));
            if self.health.fault.get().is_none() {
                self.advance();
            }
        }));
        if let Err(panic) = turn {
            self.drain();
            self.scheduler.reset(&panicked("scheduler", &*panic));
        }
        if let Some(fault) = self.health.fault.get() {
            self.launched = 0;
            self.scheduler.reset(fault);
        }
    }

    fn advance(&mut self) {
        self.scheduler.drop_cancelled();
        self.scheduler.receive_masks();
        self.scheduler.request_masks();
        self.is_stalled = false;
        let started = self.may_launch() && self.launch();
        // While the device runs one step, the host prepares the next instead of waiting.
        let run_ahead = started && self.asynchronous && self.launched == 1;
        if self.launched > 0 && !run_ahead && self.health.fault.get().is_none() {
            self.collect();
            self.scheduler.request_masks();
        }
    }

    /// Waits for this model's turn on a shared device. The turn can only pass to another model
    /// while no step is in flight.
    fn may_launch(&mut self) -> bool {
        if let Some(tier) = self.scheduler.best_tier() {
            self.device_share.want(Some(tier.device_priority()));
        }
        if self.launched == 0 {
            self.device_share.take_turn();
        }
        // A GPU cannot pause within a step, so steps must be short while another model is serving
        // keystrokes.
        if self.asynchronous && self.device_share.editor_was_near() {
            self.scheduler.expect_keystrokes();
        }
        self.launched == 0 || (!self.device_share.is_due() && self.scheduler.can_run_ahead())
    }

    fn launch(&mut self) -> bool {
        self.scheduler.schedule(&mut self.step);
        if self.step.rows() == 0 {
            let will_change = self.launched > 0 || self.scheduler.has_claim();
            self.is_stalled = !will_change && self.scheduler.awaits_masks();
            assert!(
                will_change || self.is_stalled || self.scheduler.is_empty(),
                "no request can go on"
            );
            return false;
        }
        self.health.allow_time_for(self.step.rows(), &self.device_share);
        let result = guard(&self.health.fault, || self.runner.launch(&self.step));
        match &result {
            Ok(()) => self.launched += 1,
            Err(error) => self.scheduler.fail_newest_step(error),
        }
        result.is_ok()
    }

    fn collect(&mut self) {
        self.launched -= 1;
        self.outcome.clear();
        match guard(&self.health.fault, || self.runner.collect(&mut self.outcome)) {
            Ok(()) => self.scheduler.commit(&self.outcome),
            Err(error) => self.scheduler.fail_oldest_step(&error),
        }
    }

    /// Waits for the steps in flight and discards them. `guard` logs any errors.
    fn drain(&mut self) {
        for _ in 0..std::mem::take(&mut self.launched) {
            if self.health.fault.get().is_none() {
                guard(&self.health.fault, || self.runner.collect(&mut self.outcome)).ok();
            }
        }
    }
}

/// Calls the runner. A panic fails only that step, but an error means that the device is lost.
fn guard(fault: &OnceLock<Error>, call: impl FnOnce() -> anyhow::Result<()>) -> Result<(), Error> {
    let result = catch_unwind(AssertUnwindSafe(call)).map_err(|panic| panicked("step", &*panic))?;
    result.map_err(|error| {
        let message = format!("the device has failed, and the server must be restarted: {error:#}");
        log::error!("{message}");
        fault.get_or_init(|| Error::Unavailable(message)).clone()
    })
}

fn panicked(place: &str, panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let message = format!("an internal error in the {place} ended the request: {text}");
    log::error!("{message}");
    Error::Internal(message)
}
