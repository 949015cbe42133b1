//! A thread pool for work whose cost depends on the client, such as compiling a grammar or
//! computing its token masks.
//!
//! Clients are served round-robin, and each has at most one task running. Slow tasks may use only
//! some of the threads, so that quick tasks never queue behind them. All the clients of one sender
//! together get half of the threads, and half of the threads for slow tasks, so that sending many
//! requests at once gains nothing. The threads run at a low OS priority, so that they do not take
//! cores from the model.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use wingbeat_system::os;
use wingbeat_system::sync::lock;

use crate::generation::Priority;

const THREADS: usize = 8;
const STACK_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    Quick,
    Slow,
}

/// The client and the sender that a task is charged to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Owner {
    pub client: u64,
    /// The user or the address that the client belongs to.
    pub sender: u64,
}

impl Owner {
    /// A request with no `group` counts as a separate client, and one with no `sender` as a
    /// separate sender.
    pub fn of(priority: Priority) -> Self {
        let given = |number: u64| Some(number).filter(|&number| number != 0);
        let client = given(priority.group).unwrap_or_else(|| fastrand::u64(..));
        Self { client, sender: given(priority.sender).unwrap_or(client) }
    }
}

/// A task is passed the pace at which it was queued. It returns `Some(pace)` to be queued again, or
/// `None` when it is done.
type Task = Box<dyn FnMut(Pace) -> Option<Pace> + Send>;

/// Threads start when they are first needed. Dropping the pool waits for its remaining tasks.
pub struct FairPool {
    name: &'static str,
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The clients that have tasks, in round-robin order.
    clients: Vec<Client>,
    /// The sender and the pace of each task that is running.
    running: Vec<(u64, Pace)>,
    slow_threads: usize,
    is_closed: bool,
}

struct Client {
    owner: Owner,
    is_running: bool,
    tasks: VecDeque<(Pace, Task)>,
}

impl FairPool {
    /// Slow tasks may have `slow_threads` of its eight threads.
    pub fn new(name: &'static str, slow_threads: usize) -> Self {
        let state = State { slow_threads, ..State::default() }.into();
        Self {
            name,
            shared: Arc::new(Shared { state, changed: Condvar::new() }),
            threads: Mutex::default(),
        }
    }

    /// Queues a task. The task is dropped if it panics, or if the system cannot start any thread.
    pub fn submit(
        &self,
        owner: Owner,
        pace: Pace,
        task: impl FnMut(Pace) -> Option<Pace> + Send + 'static,
    ) {
        let (mut threads, mut state) = (lock(&self.threads), lock(&self.shared.state));
        let known = state.clients.iter().position(|each| each.owner == owner);
        if threads.len() < THREADS.min(state.clients.len() + usize::from(known.is_none())) {
            let shared = self.shared.clone();
            let builder = thread::Builder::new().name(self.name.into()).stack_size(STACK_BYTES);
            match builder.spawn(move || shared.serve()) {
                Ok(thread) => threads.push(thread),
                Err(error) if threads.is_empty() => {
                    return log::error!("cannot start the thread {}: {error}", self.name);
                }
                Err(_) => {}
            }
        }
        let index = known.unwrap_or_else(|| {
            state.clients.push(Client { owner, is_running: false, tasks: VecDeque::new() });
            state.clients.len() - 1
        });
        state.clients[index].tasks.push_back((pace, Box::new(task)));
        // A known client needs no wake-up: the thread that runs its earlier task will find this
        // one.
        if known.is_none() {
            drop(state);
            self.shared.changed.notify_one();
        }
    }
}

impl Drop for FairPool {
    fn drop(&mut self) {
        lock(&self.shared.state).is_closed = true;
        self.shared.changed.notify_all();
        for thread in lock(&self.threads).drain(..) {
            // A task may hold the last reference to the pool, and a thread cannot join itself.
            if thread.thread().id() != thread::current().id() {
                thread.join().ok();
            }
        }
    }
}

impl Shared {
    fn serve(&self) {
        os::lower_thread_priority();
        while let Some((owner, pace, mut task)) = self.next_task() {
            let again = catch_unwind(AssertUnwindSafe(|| task(pace))).unwrap_or(None);
            let again = again.map(|pace| (pace, task));
            lock(&self.state).end_turn(owner, pace, again);
        }
    }

    fn next_task(&self) -> Option<(Owner, Pace, Task)> {
        let mut state = lock(&self.state);
        loop {
            if let Some(next) = state.begin_turn() {
                if state.next_client().is_some() {
                    self.changed.notify_one();
                }
                return Some(next);
            }
            if state.is_closed {
                return None;
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

impl State {
    /// Among the clients whose next task may start, picks the first whose sender has the fewest
    /// tasks running.
    fn next_client(&self) -> Option<usize> {
        let is_slow = |(_, pace): &&(u64, Pace)| *pace == Pace::Slow;
        let has_slow_thread = self.running.iter().filter(is_slow).count() < self.slow_threads;
        let candidates = self.clients.iter().enumerate().filter_map(|(index, client)| {
            let (pace, _) = client.tasks.front().filter(|_| !client.is_running)?;
            let own = self.running.iter().filter(|(sender, _)| *sender == client.owner.sender);
            let (all, slow) = (own.clone().count(), own.filter(is_slow).count());
            let may_be_slow = has_slow_thread && slow < self.slow_threads.div_ceil(2);
            (all < THREADS / 2 && (*pace == Pace::Quick || may_be_slow)).then_some((all, index))
        });
        candidates.min().map(|(_, index)| index)
    }

    fn begin_turn(&mut self) -> Option<(Owner, Pace, Task)> {
        let index = self.next_client()?;
        let client = &mut self.clients[index];
        let (pace, task) = client.tasks.pop_front()?;
        client.is_running = true;
        self.running.push((client.owner.sender, pace));
        Some((client.owner, pace, task))
    }

    fn end_turn(&mut self, owner: Owner, pace: Pace, again: Option<(Pace, Task)>) {
        let place = self.running.iter().position(|&each| each == (owner.sender, pace));
        self.running.swap_remove(place.expect("a running task is listed"));
        let index = self.clients.iter().position(|client| client.owner == owner);
        let mut client = self.clients.remove(index.expect("a running client is listed"));
        client.is_running = false;
        client.tasks.extend(again);
        if !client.tasks.is_empty() {
            self.clients.push(client);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crossbeam_channel::unbounded;

    use super::*;

    fn alone(client: u64) -> Owner {
        Owner { client, sender: client }
    }

    #[test]
    fn one_senders_many_clients_hold_up_no_task_of_another() {
        for pace in [Pace::Quick, Pace::Slow] {
            let pool = FairPool::new("test", 2);
            let ((release, gate), (report, reports)) = (unbounded::<()>(), unbounded());
            for client in 0..20 {
                let gate = gate.clone();
                pool.submit(Owner { client, sender: 0 }, pace, move |_| gate.recv().ok().and(None));
            }
            pool.submit(alone(99), pace, move |pace| report.send(pace).ok().and(None));
            let served = reports.recv_timeout(Duration::from_secs(60));
            drop(release);
            assert_eq!(served, Ok(pace));
        }
    }

    #[test]
    fn neither_one_clients_tasks_nor_many_slow_ones_hold_up_a_quick_task() {
        let pool = FairPool::new("test", 4);
        let ((release, gate), (report, reports)) = (unbounded::<()>(), unbounded());
        let blockers = [(0, Pace::Quick); 20].into_iter().chain((1..20).map(|id| (id, Pace::Slow)));
        for (client, pace) in blockers {
            let (gate, report) = (gate.clone(), report.clone());
            pool.submit(alone(client), pace, move |_| {
                gate.recv().ok();
                report.send("blocked").unwrap();
                None
            });
        }
        pool.submit(alone(99), Pace::Quick, |_| panic!("planted"));
        pool.submit(alone(99), Pace::Quick, move |pace| {
            report.send(if pace == Pace::Quick { "quick" } else { "queued again" }).unwrap();
            (pace == Pace::Quick).then_some(Pace::Slow)
        });
        let first = reports.recv_timeout(Duration::from_secs(60));
        drop(release);
        drop(pool);
        assert_eq!(first, Ok("quick"));
        let rest: Vec<_> = reports.try_iter().collect();
        assert_eq!((rest.len(), rest.contains(&"queued again")), (40, true));
    }
}
