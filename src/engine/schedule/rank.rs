//! The order in which sequences are served.
//!
//! Prompts go in the order in which they would finish if all shared the device equally (fair
//! queueing). A short one passes a long one, yet no stream of short ones holds a long one back for
//! ever. The same order decides who waits when rows or pages are too few for all.

/// The clock divides a row into this many ticks, so that a row shared by many prompts still counts.
const TICKS_PER_ROW: u64 = 1 << 20;

/// A sequence's place in the order. Lower ranks are served first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// What the fair clock will show when the sequence's prompt has had its share.
    pub finish_time: u64,
    /// How many sequences had arrived, this one included. It breaks ties.
    pub arrival: u64,
}

/// Counts the rows that a prompt would have had by now, had it been waiting from the start.
#[derive(Default)]
pub struct FairClock {
    ticks: u64,
}

impl FairClock {
    /// What the clock will show once a prompt that arrives now has had `rows` rows.
    pub fn finish_time(&self, rows: usize) -> u64 {
        self.ticks.saturating_add((rows as u64).saturating_mul(TICKS_PER_ROW))
    }

    /// Records a step of `rows` rows, for which `prompts` prompts competed.
    pub fn advance(&mut self, rows: usize, prompts: usize) {
        self.ticks += rows as u64 * TICKS_PER_ROW / prompts.max(1) as u64;
    }
}
