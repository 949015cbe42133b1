//! Shares one device among several models, which divide its memory and take turns to compute.
//!
//! The turn goes to the model that has used the least time. A model's time is charged at a higher
//! rate while another model has a higher-priority request. So that model gets most of the device,
//! and no model starves.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use wingbeat_system::sync::lock;

use crate::Kind;

/// A model keeps its turn until it has used this many seconds more than a waiting model.
const LEAD: f64 = 0.02;
/// The rate at which time is charged while another model has higher priority. It leaves the
/// lower-priority model an eighth of the time.
const LOW_PRIORITY_COST: u32 = 7;
/// After waiting this long a model runs out of turn, in case the current holder has hung.
const TURN_TIMEOUT: Duration = Duration::from_secs(2);

/// Lower values are served first. Editor requests have 0.
pub type DevicePriority = u64;

/// A model's share of a device's time and memory. The default value has the whole device.
#[derive(Clone, Debug, Default)]
pub struct DeviceShare(Option<Arc<Occupant>>);

#[derive(Debug)]
struct Occupant {
    id: u64,
    device: Arc<SharedDevice>,
    memory: MemoryShare,
}

#[derive(Debug, Default)]
struct SharedDevice {
    accounts: Mutex<Vec<Account>>,
    turn_passed: Condvar,
    /// How many models have work. This can be read without taking the lock.
    busy: AtomicUsize,
}

#[derive(Debug, Default)]
struct Account {
    id: u64,
    percent: usize,
    /// This is `None` while the model has no work.
    priority: Option<DevicePriority>,
    /// While the model has the turn, the moment up to which its time has been charged. Otherwise
    /// `None`.
    counted: Option<Instant>,
    spent: f64,
    editor_was_near: bool,
}

/// A model's share of memory, in percent of what was free before the first model was loaded.
#[derive(Clone, Copy, Debug)]
pub struct MemoryShare {
    own: usize,
    /// The percentage that earlier models have not claimed, including this model's own share.
    unclaimed: usize,
}

impl MemoryShare {
    const ALL: Self = Self { own: 100, unclaimed: 100 };

    pub fn is_all(self) -> bool {
        self.own == 100
    }

    /// The bytes left for the KV cache, if `free` bytes were free before this model's weights took
    /// `taken`.
    pub fn cache_room(self, free: usize, taken: usize) -> usize {
        (free as u128 * self.own as u128 / self.unclaimed as u128).saturating_sub(taken as u128)
            as usize
    }

    /// Like [`Self::cache_room`], for memory in which earlier models' caches count as free until
    /// they are touched.
    pub fn lazy_cache_room(self, free: usize, taken: usize) -> usize {
        (self.cache_room(free, taken) as u128 * self.unclaimed as u128 / 100) as usize
    }
}

impl DeviceShare {
    /// Registers a model on a device, until the last clone is dropped. Without `percent`, the model
    /// may take all free memory.
    pub fn at(kind: Kind, percent: Option<usize>) -> Self {
        static DEVICES: Mutex<Vec<(Kind, Arc<SharedDevice>)>> = Mutex::new(Vec::new());
        let mut devices = lock(&DEVICES);
        let known = devices.iter().position(|(other, _)| *other == kind);
        let index = known.unwrap_or_else(|| {
            devices.push((kind, Arc::default()));
            devices.len() - 1
        });
        Self::join(&devices[index].1, percent)
    }

    fn join(device: &Arc<SharedDevice>, percent: Option<usize>) -> Self {
        let (id, mut accounts) = (fastrand::u64(..), lock(&device.accounts));
        let unclaimed =
            100usize.saturating_sub(accounts.iter().map(|account| account.percent).sum());
        let memory = percent
            .map_or(MemoryShare::ALL, |own| MemoryShare { own, unclaimed: unclaimed.max(own) });
        accounts.push(Account { id, percent: percent.unwrap_or(0), ..Account::default() });
        Self(Some(Arc::new(Occupant { id, device: device.clone(), memory })))
    }

    pub fn memory(&self) -> MemoryShare {
        self.0.as_ref().map_or(MemoryShare::ALL, |occupant| occupant.memory)
    }

    /// The largest factor by which the other models can slow down a step.
    pub fn most_slowdown(&self) -> u32 {
        self.with(|accounts, _| 1 + LOW_PRIORITY_COST * (accounts.len() as u32 - 1)).unwrap_or(1)
    }

    /// Sets the priority of the model's work. `None` means that it has none, and gives up its turn.
    pub fn want(&self, priority: Option<DevicePriority>) {
        self.with(|accounts, own| set_priority(accounts, own, priority));
    }

    /// Raises a busy model's priority for a new request. The model's own thread may be waiting for
    /// its turn, and so cannot have seen the request yet.
    pub fn raise_priority(&self, priority: DevicePriority) {
        self.with(|accounts, own| {
            if accounts[own].priority > Some(priority) {
                set_priority(accounts, own, Some(priority));
            }
        });
    }

    /// Whether another model has had an editor request since the last call.
    pub fn editor_was_near(&self) -> bool {
        self.with(|accounts, own| std::mem::take(&mut accounts[own].editor_was_near))
            .unwrap_or(false)
    }

    /// Whether the model has the turn and should yield it. This takes no lock if no other model has
    /// work.
    pub fn is_due(&self) -> bool {
        self.0.as_ref().is_some_and(|occupant| occupant.device.busy.load(Ordering::Relaxed) > 1)
            && self.with(|accounts, own| is_due(accounts, own)) == Some(true)
    }

    /// Yields the turn if that is due. Then, if this model has work, waits until it has the turn.
    pub fn take_turn(&self) {
        let Some(occupant) = &self.0 else { return };
        self.with(|accounts, own| {
            if is_due(accounts, own) {
                accounts[own].counted = None;
            }
        });
        let SharedDevice { accounts, turn_passed, .. } = &*occupant.device;
        let waits = |accounts: &mut Vec<Account>| accounts[occupant.index(accounts)].is_waiting();
        let waited = turn_passed.wait_timeout_while(lock(accounts), TURN_TIMEOUT, waits);
        let (mut accounts, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() {
            let own = occupant.index(&accounts);
            accounts[own].counted = Some(Instant::now());
        }
    }

    fn with<T>(&self, change: impl FnOnce(&mut Vec<Account>, usize) -> T) -> Option<T> {
        self.0.as_ref().map(|occupant| occupant.with(change))
    }
}

impl Occupant {
    fn index(&self, accounts: &[Account]) -> usize {
        accounts
            .iter()
            .position(|account| account.id == self.id)
            .expect("an occupant has an account")
    }

    /// Charges the time used so far, applies `change`, and hands out the turn if nobody holds it.
    fn with<T>(&self, change: impl FnOnce(&mut Vec<Account>, usize) -> T) -> T {
        let (mut accounts, now) = (lock(&self.device.accounts), Instant::now());
        let most_urgent = accounts.iter().filter_map(|account| account.priority).min();
        for account in accounts.iter_mut() {
            if let Some(counted) = &mut account.counted {
                let cost = if account.priority > most_urgent { LOW_PRIORITY_COST } else { 1 };
                account.spent += ((now - std::mem::replace(counted, now)) * cost).as_secs_f64();
            }
        }
        let own = self.index(&accounts);
        let result = change(&mut accounts, own);
        if accounts.iter().all(|account| account.counted.is_none()) {
            let waiting = accounts.iter_mut().filter(|account| account.is_waiting());
            if let Some(next) = waiting.min_by(|a, b| a.spent.total_cmp(&b.spent)) {
                next.counted = Some(now);
                self.device.turn_passed.notify_all();
            }
        }
        let busy = accounts.iter().filter(|account| account.priority.is_some()).count();
        self.device.busy.store(busy, Ordering::Relaxed);
        result
    }
}

impl Drop for Occupant {
    fn drop(&mut self) {
        self.with(|accounts, own| accounts.remove(own));
    }
}

impl Account {
    fn is_waiting(&self) -> bool {
        self.priority.is_some() && self.counted.is_none()
    }
}

fn is_due(accounts: &[Account], own: usize) -> bool {
    // This includes a model whose wait timed out. It is running out of turn, but is still owed the
    // device.
    let is_owed =
        |other: &Account| other.priority.is_some() && other.spent + LEAD <= accounts[own].spent;
    accounts[own].counted.is_some() && accounts.iter().any(is_owed)
}

fn set_priority(accounts: &mut [Account], own: usize, priority: Option<DevicePriority>) {
    let (id, before) = (accounts[own].id, std::mem::replace(&mut accounts[own].priority, priority));
    if priority.is_none() {
        accounts[own].counted = None;
    } else if before.is_none() || priority < before {
        // A model earns no credit while idle. But work that outranks every other model's starts at
        // once.
        let rivals = || accounts.iter().filter(|other| other.id != id && other.priority.is_some());
        let least = rivals().map(|rival| rival.spent).reduce(f64::min).unwrap_or(0.0);
        let is_first = rivals().all(|rival| rival.priority > priority);
        accounts[own].spent = if is_first { least - LEAD } else { least };
    }
    for other in accounts.iter_mut().filter(|other| other.id != id) {
        other.editor_was_near |= priority == Some(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Moves the holder's clock back, as if it had computed for `time`.
    fn compute(share: &DeviceShare, time: Duration) {
        share.with(|accounts, own| *accounts[own].counted.as_mut().unwrap() -= time);
    }

    fn has_turn(share: &DeviceShare) -> bool {
        share.with(|accounts, own| accounts[own].counted.is_some()).unwrap()
    }

    fn pass_if_due(share: &DeviceShare) {
        share.with(|accounts, own| is_due(accounts, own).then(|| accounts[own].counted = None));
    }

    #[test]
    fn an_editor_goes_first_at_once_and_leaves_others_an_eighth() {
        for (priority, share) in [(0, 0.125), (1, 0.5)] {
            let device = Arc::default();
            let shares = [(); 2].map(|()| DeviceShare::join(&device, None));
            let [chat, other] = &shares;
            chat.want(Some(1));
            compute(chat, Duration::from_secs(1));
            assert!(!chat.is_due());
            other.want(Some(priority));
            assert!(chat.is_due() || priority > 0);
            assert_eq!(chat.editor_was_near(), priority == 0);
            let mut turns = [0.0_f64; 2];
            for _ in 0..800 {
                let holder = shares.iter().position(has_turn).unwrap();
                compute(&shares[holder], Duration::from_secs(1));
                turns[holder] += 1.0;
                pass_if_due(&shares[holder]);
            }
            assert!((turns[0] / 800.0 - share).abs() < 0.01, "{turns:?}");
            other.want(None);
            assert!(has_turn(chat));
        }
    }

    #[test]
    fn a_hung_or_dropped_holder_does_not_block_other_models() {
        let device = Arc::default();
        let [hung, second, third] = [(); 3].map(|()| DeviceShare::join(&device, None));
        [&hung, &second].iter().for_each(|share| share.want(Some(1)));
        assert!(!has_turn(&second));
        second.take_turn();
        assert!(has_turn(&second));
        compute(&hung, TURN_TIMEOUT);
        assert!(hung.is_due(), "both compute at once from now on");
        third.want(Some(1));
        drop((hung, second));
        assert!(has_turn(&third));
    }

    #[test]
    fn shares_of_memory_do_not_depend_on_the_order_of_loading() {
        for order in [[10, 30, 60], [60, 10, 30]] {
            let device = Arc::default();
            let (mut free, mut untouched, mut shares) = (10_000, 10_000, Vec::new());
            for percent in order {
                shares.push(DeviceShare::join(&device, Some(percent)));
                let (memory, weights) = (shares.last().unwrap().memory(), 50 * percent);
                assert_eq!(memory.cache_room(free, weights), 50 * percent);
                assert!(memory.lazy_cache_room(untouched, weights).abs_diff(50 * percent) <= 1);
                (free, untouched) = (free - 100 * percent, untouched - weights);
            }
        }
    }
}
