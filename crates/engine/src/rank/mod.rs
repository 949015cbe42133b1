//! The order in which sequences are served: by priority tier, and within a tier by fair queueing.
//!
//! A tier's prompts are ordered by virtual finish time, which is when they would finish if the
//! tier's clients shared the device equally. A short prompt overtakes a long one, but a stream of
//! short ones cannot starve it. The same order decides who waits when rows or pages run short.

use wingbeat_core::Priority;
use wingbeat_device::DevicePriority;

/// The clock's ticks per row. They keep the fraction when a row is divided among many clients.
const TICKS_PER_ROW: u64 = 1 << 20;

/// A request at this priority level only fills the cache. It gets the steps that nothing else wants,
/// and is never promoted.
pub const IDLE_LEVEL: u32 = u32::MAX;

/// A priority class. Lower values are served first, and at each priority level editor requests come
/// before the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tier {
    priority: u32,
    is_background: bool,
}

impl Tier {
    pub const EDITORS: Self = Self { priority: 0, is_background: false };

    pub fn of(priority: Priority) -> Self {
        Self { priority: priority.level, is_background: !priority.is_editor }
    }

    pub fn is_idle(self) -> bool {
        self.priority == IDLE_LEVEL
    }

    /// The tier as one number in the same order, for sharing a device among several models.
    pub fn device_priority(self) -> DevicePriority {
        2 * u64::from(self.priority) + u64::from(self.is_background)
    }
}

/// A sequence's position in the scheduling order. Lower ranks are served first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub tier: Tier,
    /// The virtual time, on the tier's [`FairClock`], at which the sequence's prefill would finish.
    pub finish_time: u64,
    /// A serial number, which breaks ties.
    pub arrival: u64,
}

/// The scheduler's bookkeeping for one sequence.
#[derive(Clone, Copy, Default)]
pub struct SchedulingState {
    pub rank: Rank,
    /// The sequences of one client request have the same value here.
    pub client: u64,
    /// Whether its client already had another sequence in the tier when this one arrived.
    pub is_sibling: bool,
    /// Whether it is waiting for a step in flight to end, so that it can preempt sequences in it.
    pub claims_pages: bool,
    /// Its progress in tokens at the last starvation check.
    pub progress: usize,
    /// How many steps have passed without any progress.
    pub stalled_steps: usize,
    /// If it has been promoted, the length at which it returns to its own tier.
    pub promoted_until: Option<usize>,
}

impl SchedulingState {
    /// Whether this sequence may preempt `other` in order to be admitted. Within a tier it may only
    /// preempt a client's additional sequences, since recomputing a client's only sequence would
    /// help nobody.
    pub fn may_preempt(&self, other: &Self) -> bool {
        self.rank < other.rank && (self.rank.tier < other.rank.tier || other.is_sibling)
    }
}

/// The virtual clock of fair queueing. It counts the rows that a client would have received by now
/// if it had been waiting from the start.
#[derive(Default)]
pub struct FairClock {
    ticks: u64,
}

impl FairClock {
    pub fn now(&self) -> u64 {
        self.ticks
    }

    /// Records a step of `rows` rows, for which `clients` clients competed.
    pub fn advance(&mut self, rows: usize, clients: usize) {
        self.ticks += rows as u64 * TICKS_PER_ROW / clients.max(1) as u64;
    }
}

/// The virtual time at which each client will have had `rows` more rows than at `time`.
pub fn after_rows(time: u64, rows: usize) -> u64 {
    time.saturating_add((rows as u64).saturating_mul(TICKS_PER_ROW))
}
