//! The order in which sequences are served: by tier, and within a tier by fair queueing.
//!
//! A tier's prompts go in the order in which they would finish if its clients shared the device
//! equally. A short one passes a long one, yet no stream of short ones holds a long one back for
//! ever. The same order decides who waits when rows or pages are too few for all.

use wingbeat_core::Priority;
use wingbeat_device::DevicePriority;

/// The clock divides a row into this many ticks, so that a row shared by many clients still counts.
const TICKS_PER_ROW: u64 = 1 << 20;

/// A class of requests. Lower tiers are served first.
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

    /// The same order, by which models take turns.
    pub fn device_priority(self) -> DevicePriority {
        2 * u64::from(self.priority) + u64::from(self.is_background)
    }
}

/// A sequence's place in the order. Lower ranks are served first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub tier: Tier,
    /// What the tier's clock will show when the sequence's prompt has had its share.
    pub finish_time: u64,
    /// How many sequences had been ranked, this one included. It breaks ties.
    pub arrival: u64,
}

/// All that the scheduler notes of a sequence.
#[derive(Clone, Copy, Default)]
pub struct SchedulingState {
    pub rank: Rank,
    /// This is equal for the sequences of one client's request.
    pub client: u64,
    /// Whether it arrived behind another sequence of its client.
    pub is_sibling: bool,
    /// Whether it waits for a step in flight to end, to take pages from sequences in that step.
    pub claims_pages: bool,
    /// How far it had come when that was last checked.
    pub progress: usize,
    /// For how many steps better tiers have had rows since then.
    pub passed_over: usize,
    /// If it has been promoted, it returns to its own tier once it has come this far.
    pub promoted_until: Option<usize>,
}

impl SchedulingState {
    /// Whether this may take the pages of `other` just to start. Within a tier it may only take
    /// those of siblings, because computing a client's one sequence again would help nobody.
    pub fn displaces(&self, other: &Self) -> bool {
        self.rank < other.rank && (self.rank.tier < other.rank.tier || other.is_sibling)
    }
}

/// Counts the rows that a client would have had by now, had it been waiting from the start.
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

/// What a clock that shows `time` will show once each client has had `rows` more rows.
pub fn after_rows(time: u64, rows: usize) -> u64 {
    time.saturating_add((rows as u64).saturating_mul(TICKS_PER_ROW))
}
