//! Guesses a sequence's next tokens from what followed the same tokens earlier in it.
//!
//! A guess is made, and marked, for every token whether or not it is drafted. Learning how good the
//! guesses are therefore costs no rows, and rows are spent only on those likely to repay them.

/// The most tokens drafted for one sequence in one step.
const MAX_DRAFT: usize = 15;
/// Below this chance a row is not worth even its sampling.
const MIN_CHANCE: f32 = 0.1;
/// How many earlier places with the same last two tokens are compared.
const MAX_CANDIDATES: usize = 16;

/// Repeats are classed by length. For each class: its shortest, and the chance that such a repeat
/// goes on for one more token, until the sequence's own record says otherwise.
const CLASSES: [(usize, f32); 6] = [(2, 0.3), (3, 0.45), (4, 0.55), (6, 0.7), (10, 0.8), (20, 0.9)];
/// How many guesses that first estimate counts for.
const PRIOR_WEIGHT: f32 = 3.0;
/// What is left of a class's record after each new guess.
const MEMORY: f32 = 0.95;

#[derive(Default)]
pub struct Drafter {
    /// By the hash of two tokens: the latest position that follows them, or 0.
    latest: Vec<u32>,
    /// By position: the one before it with the same hash, or 0.
    earlier: Vec<u32>,
    repeat: Option<Repeat>,
    /// By class: guesses right, and guesses made.
    records: [(f32, f32); CLASSES.len()],
}

/// The sequence ends with the same `length` tokens as come before position `next`.
#[derive(Clone, Copy)]
struct Repeat {
    next: usize,
    length: usize,
}

impl Drafter {
    /// Called after each new token. The first call indexes the prompt.
    pub fn observe(&mut self, tokens: &[u32], longest: usize) {
        if self.latest.is_empty() {
            self.latest = vec![0; longest.next_power_of_two().min(1 << 16)];
            self.earlier.reserve_exact(longest);
            self.earlier.extend([0, 0]);
        }
        for position in self.earlier.len()..tokens.len() {
            let slot = self.slot(&tokens[..position]);
            self.earlier.push(std::mem::replace(&mut self.latest[slot], position as u32));
        }
        let continued = self.repeat.and_then(|Repeat { next, length }| {
            let right = tokens.last() == Some(&tokens[next]);
            let (hits, tries) = &mut self.records[class(length)];
            *hits = *hits * MEMORY + f32::from(right);
            *tries = *tries * MEMORY + 1.0;
            right.then_some(Repeat { next: next + 1, length: length + 1 })
        });
        self.repeat = continued.or_else(|| self.search(tokens));
    }

    /// For each coming token: the position whose token is the guess, and the chance that it and
    /// all guesses before it are right. A position may be that of an earlier guess.
    pub fn guesses(&self) -> impl Iterator<Item = (usize, f32)> {
        self.repeat.into_iter().flat_map(move |Repeat { next, length }| {
            (0..MAX_DRAFT).scan(1.0, move |chance, ahead| {
                let class = class(length + ahead);
                let (hits, tries) = self.records[class];
                *chance *= (hits + CLASSES[class].1 * PRIOR_WEIGHT) / (tries + PRIOR_WEIGHT);
                Some((next + ahead, *chance))
            })
        })
    }

    /// The longest repeat, and of equals the latest.
    fn search(&self, tokens: &[u32]) -> Option<Repeat> {
        let (longest_class, _) = CLASSES[CLASSES.len() - 1];
        let latest = self.latest[self.slot(tokens)] as usize;
        std::iter::successors(Some(latest), |&next| Some(self.earlier[next] as usize))
            .take_while(|&next| next != 0)
            .take(MAX_CANDIDATES)
            .map(|next| {
                let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev());
                let length = pairs.take(2 * longest_class).take_while(|(a, b)| a == b).count();
                Repeat { next, length }
            })
            .filter(|repeat| repeat.length >= CLASSES[0].0)
            .max_by_key(|repeat| (repeat.length, repeat.next))
    }

    /// `tokens` holds at least two.
    fn slot(&self, tokens: &[u32]) -> usize {
        let pair = u64::from(tokens[tokens.len() - 2]) << 32 | u64::from(tokens[tokens.len() - 1]);
        let mixed = (pair ^ pair >> 15).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed >> 48) as usize & (self.latest.len() - 1)
    }
}

fn class(length: usize) -> usize {
    CLASSES.partition_point(|&(shortest, _)| shortest <= length) - 1
}

/// Decides which guesses get a row in one step.
///
/// A step takes about as long as `cheap_rows` rows, for reading the weights, plus its own rows. A
/// guess pays if its chance is above the tokens that the step already expects per row of that time.
/// So drafts are long when the device is idle and all but stop when it is busy.
pub struct DraftBudget {
    rows_left: usize,
    expected_tokens: f32,
    time: f32,
}

impl DraftBudget {
    pub fn new(decoding: usize, spare_rows: usize, cheap_rows: usize) -> Self {
        Self {
            rows_left: spare_rows,
            expected_tokens: decoding as f32,
            time: (cheap_rows + decoding) as f32,
        }
    }

    pub fn would_pay(&self, chance: f32) -> bool {
        self.rows_left > 0 && chance > MIN_CHANCE.max(self.expected_tokens / self.time)
    }

    pub fn spend(&mut self, chance: f32) {
        self.rows_left -= 1;
        self.expected_tokens += chance;
        self.time += 1.0;
    }
}
