//! A persistent work-stealing pool for the hundreds of short parallel loops in a step.
//!
//! Each thread starts with a contiguous share of the tasks, so that it reads the weights
//! sequentially, and then steals from the ends of the other shares. A loop waits for its tasks and
//! not for its threads, so it is not delayed by a thread that the OS had descheduled when the loop
//! began.
//!
//! Between two tasks the pool may pause for another model's turn, so that a keystroke does not wait
//! for a large step.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_utils::CachePadded;
use wingbeat_device::DeviceShare;
use wingbeat_system::os;
use wingbeat_system::sync::lock;

/// An idle thread spins for this long before it sleeps. It is longer than the gap between two
/// steps.
const SPIN: Duration = Duration::from_micros(300);

const FEWEST_SHARED_VALUES: usize = 16_384;

/// Takes the thread's index and some consecutive tasks.
type Body<'a> = &'a (dyn Fn(usize, Range<usize>) + Sync);

pub struct ThreadPool {
    state: Arc<State>,
    workers: Vec<JoinHandle<()>>,
    device_share: DeviceShare,
}

struct State {
    /// For each thread, a [`Share`] of the tasks left.
    shares: Vec<CachePadded<AtomicU64>>,
    /// Valid while any task is unfinished.
    body: AtomicPtr<Body<'static>>,
    loops_started: CachePadded<AtomicUsize>,
    unfinished: CachePadded<AtomicUsize>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    paused: CachePadded<AtomicBool>,
    closed: AtomicBool,
}

impl ThreadPool {
    /// The calling thread counts as one of `threads`.
    pub fn new(threads: usize, device_share: DeviceShare) -> Result<Self> {
        let state = Arc::new(State {
            shares: (0..threads).map(|_| CachePadded::default()).collect(),
            body: AtomicPtr::default(),
            loops_started: CachePadded::default(),
            unfinished: CachePadded::default(),
            panic: Mutex::default(),
            paused: CachePadded::default(),
            closed: AtomicBool::default(),
        });
        let mut pool = Self { state, workers: Vec::new(), device_share };
        for index in 1..threads {
            let state = pool.state.clone();
            pool.workers.push(thread::Builder::new().name(format!("compute-{index}")).spawn(
                move || {
                    os::prefer_performance_cores();
                    state.serve(index)
                },
            )?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.state.shares.len()
    }

    /// Calls `body(thread, task)` once for each task. A task's panic is resumed in the caller.
    pub fn run(&mut self, tasks: usize, body: &(dyn Fn(usize, usize) + Sync)) {
        self.run_in_runs(tasks, 1, &|thread, run| body(thread, run.start));
    }

    /// Like [`ThreadPool::run`], for a cheap pass over `values` values. If they are few, the
    /// calling thread runs all the tasks, which is faster.
    pub fn run_unless_small(
        &mut self,
        tasks: usize,
        values: usize,
        body: &(dyn Fn(usize, usize) + Sync),
    ) {
        match values < FEWEST_SHARED_VALUES {
            true => (0..tasks).for_each(|task| body(0, task)),
            false => self.run(tasks, body),
        }
    }

    /// As [`ThreadPool::run`], but each call takes up to `longest` (at most 255) consecutive tasks. Runs get shorter towards
    /// the end of a thread's share, so that the threads finish together.
    pub fn run_in_runs(&mut self, tasks: usize, longest: usize, body: Body) {
        assert!(tasks < 1 << Share::BITS && (1..256).contains(&longest));
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).step_by(longest).for_each(|first| {
                self.pause_if_due();
                body(0, first..tasks.min(first + longest));
            });
        }
        let state = &self.state;
        state.body.store((&raw const body).cast_mut().cast(), Relaxed);
        state.unfinished.store(tasks, Relaxed);
        for (thread, share) in state.shares.iter().enumerate() {
            let left = share_of(tasks, thread, self.threads());
            share.store(Share { left, longest }.to_bits(), Release);
        }
        self.wake_workers();

        // Nothing may unwind from here while a worker could still be using `body`.
        state.work(0, || {
            if !state.catch_panic(&|| self.pause_if_due()) {
                state.paused.store(false, Relaxed);
            }
            true
        });
        while !spin_until(|| state.unfinished.load(Acquire) == 0) {
            // The last task's thread has probably been descheduled. Sleeping frees this core for
            // it.
            thread::sleep(Duration::from_micros(50));
        }
        if let Some(panic) = lock(&state.panic).take() {
            resume_unwind(panic);
        }
    }

    fn wake_workers(&self) {
        self.state.loops_started.fetch_add(1, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }

    fn pause_if_due(&self) {
        if self.device_share.is_due() {
            self.state.paused.store(true, Relaxed);
            self.device_share.take_turn();
            self.state.paused.store(false, Relaxed);
            self.wake_workers();
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.state.closed.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl State {
    fn serve(&self, thread: usize) {
        let mut seen = 0;
        while !self.closed.load(Acquire) {
            let is_paused = || self.paused.load(Relaxed);
            if spin_until(|| is_paused() || self.loops_started.load(Relaxed) != seen)
                && !is_paused()
            {
                seen = self.loops_started.load(Acquire);
                self.work(thread, || !is_paused());
            } else {
                thread::park();
            }
        }
    }

    /// Runs and steals tasks. `should_continue` is checked before each run of tasks.
    fn work(&self, thread: usize, should_continue: impl Fn() -> bool) {
        let mut done = 0;
        for owner in (thread..self.shares.len()).chain(0..thread) {
            while should_continue()
                && let Some(run) = self.claim(owner, owner == thread)
            {
                // SAFETY: a claimed task counts as unfinished until the subtraction below, and
                // `run` keeps the body alive until all tasks have finished.
                let body = unsafe { *self.body.load(Relaxed) };
                done += run.len();
                self.catch_panic(&|| body(thread, run.clone()));
            }
        }
        if done > 0 {
            self.unfinished.fetch_sub(done, Release);
        }
    }

    /// Calls `work`, and saves any panic for the loop's caller. Returns whether it completed. It
    /// must not be inlined: inside the task loop, Rust 1.95 generated a handler that mistook a
    /// counter for the exception.
    #[inline(never)]
    fn catch_panic(&self, work: &dyn Fn()) -> bool {
        catch_unwind(AssertUnwindSafe(work))
            .map_err(|panic| *lock(&self.panic) = Some(panic))
            .is_ok()
    }

    /// A thread takes up to half of what is left of its own share, and single tasks from another's.
    fn claim(&self, owner: usize, from_front: bool) -> Option<Range<usize>> {
        let mut run = 0..0;
        let shrink = |bits| {
            let Share { mut left, longest } = Share::of_bits(bits);
            if left.is_empty() {
                return None;
            } else if from_front {
                run = left.start..left.start + left.len().div_ceil(2).min(longest);
                left.start = run.end;
            } else {
                run = left.end - 1..left.end;
                left.end = run.start;
            }
            Some(Share { left, longest }.to_bits())
        };
        self.shares[owner].fetch_update(AcqRel, Acquire, shrink).ok().map(|_| run)
    }
}

/// A thread's remaining tasks. It fits in one atomic word, so a late thread cannot mix values from
/// two loops.
struct Share {
    left: Range<usize>,
    /// The most tasks that the body takes at once.
    longest: usize,
}

impl Share {
    const BITS: u32 = 28;

    fn to_bits(&self) -> u64 {
        let fields = [self.longest, self.left.end, self.left.start];
        fields.into_iter().fold(0, |bits, field| bits << Self::BITS | field as u64)
    }

    fn of_bits(bits: u64) -> Self {
        let field = |index: u32| (bits >> (index * Self::BITS)) as usize & ((1 << Self::BITS) - 1);
        Self { left: field(0)..field(1), longest: field(2) }
    }
}

/// A thread's initial share of the tasks. It does them in order, unless others steal some from the
/// end.
pub fn share_of(tasks: usize, thread: usize, threads: usize) -> Range<usize> {
    (thread * tasks).div_ceil(threads)..((thread + 1) * tasks).div_ceil(threads)
}

/// Spins until `ready`, or returns false after [`SPIN`]. It periodically yields the core to other
/// threads.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    let mut started = None;
    loop {
        for _ in 0..512 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if started.get_or_insert_with(Instant::now).elapsed() > SPIN {
            return ready();
        }
        thread::yield_now();
    }
}

/// One value for each of a pool's threads.
pub struct PerThread<T>(Vec<CachePadded<Mutex<T>>>);

impl<T: Default> PerThread<T> {
    pub fn new(pool: &ThreadPool) -> Self {
        Self((0..pool.threads()).map(|_| CachePadded::default()).collect())
    }

    pub fn get(&self, thread: usize) -> MutexGuard<'_, T> {
        lock(&self.0[thread])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_after_a_panic_or_a_sleep() {
        let mut pool = ThreadPool::new(5, Default::default()).unwrap();
        for round in 0..3000 {
            let runs: Vec<AtomicUsize> = (0..round % 37).map(|_| AtomicUsize::new(0)).collect();
            let result = catch_unwind(AssertUnwindSafe(|| {
                let longest = 1 + round % 4;
                pool.run_in_runs(runs.len(), longest, &|_, run| {
                    assert!(run.len() <= longest);
                    runs[run.clone()].iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
                    assert!(round != 100 || !run.contains(&9), "planted");
                });
            }));
            assert_eq!(result.is_err(), round == 100);
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1), "round {round}");
            if round % 500 == 0 {
                thread::sleep(3 * SPIN);
            }
        }
    }
}
