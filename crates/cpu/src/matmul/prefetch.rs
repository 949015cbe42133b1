//! Software prefetching: while a product runs, it prefetches the memory that a later one will read.

use super::layout::MOST_STREAMS;
use crate::simd::Simd;

pub const CACHE_LINE: usize = 64;
pub const RUNS: usize = MOST_STREAMS / 2;

/// The memory to prefetch, as [`RUNS`] runs of two halves each. It is never dereferenced, so any
/// address is safe.
#[derive(Clone, Copy)]
pub struct Ahead {
    runs: [usize; RUNS],
    between_halves: usize,
    half_bytes: usize,
    /// The total number of cache lines.
    lines: usize,
    jump: Jump,
}

/// After `at` bytes of each half, prefetching skips ahead by `by` bytes.
#[derive(Clone, Copy)]
pub struct Jump {
    pub at: usize,
    pub by: isize,
}

impl Jump {
    const NONE: Self = Self { at: usize::MAX, by: 0 };
}

impl Ahead {
    pub fn runs(runs: [usize; RUNS], run_bytes: usize) -> Self {
        let (half_bytes, lines) = (run_bytes / 2, RUNS * run_bytes / CACHE_LINE);
        Self { runs, between_halves: half_bytes, half_bytes, lines, jump: Jump::NONE }
    }

    /// [`MOST_STREAMS`] pieces of `bytes`, whose starts are `stride` apart.
    pub fn strided(start: usize, stride: usize, bytes: usize) -> Self {
        let runs = std::array::from_fn(|run| start + 2 * run * stride);
        let lines = MOST_STREAMS * bytes / CACHE_LINE;
        Self { runs, between_halves: stride, half_bytes: bytes, lines, jump: Jump::NONE }
    }

    /// One contiguous range that is prefetched in order. The runs and their halves are adjacent
    /// cache lines.
    pub fn sequential(start: usize, bytes: usize) -> Self {
        let runs = std::array::from_fn(|run| start + run * CACHE_LINE);
        Self {
            runs,
            between_halves: RUNS * CACHE_LINE,
            half_bytes: bytes,
            lines: bytes / CACHE_LINE,
            jump: Jump::NONE,
        }
    }

    pub fn with(self, jump: Jump) -> Self {
        Self { jump, ..self }
    }

    /// The part that product `index` prefetches, when `count` products share the work.
    pub fn part(&self, index: usize, count: usize) -> Part<'_> {
        Part { whole: self, index, count }
    }
}

#[derive(Clone, Copy)]
pub struct Part<'a> {
    whole: &'a Ahead,
    index: usize,
    count: usize,
}

/// Prefetches a [`Part`] over a given number of rounds. Each round issues `passes` prefetches for
/// each run.
pub struct Prefetcher {
    places: [usize; RUNS],
    passes: usize,
    offset: usize,
    /// The two offset increments, which alternate from pass to pass.
    steps: [usize; 2],
    jump: Jump,
    /// For [`Prefetcher::tick`].
    ticks_per_round: usize,
    ticks_left: usize,
}

impl Prefetcher {
    #[inline(always)]
    pub fn new(Part { whole, index, count }: Part, rounds: usize) -> Self {
        let Ahead { runs, between_halves, half_bytes, lines, jump } = *whole;
        let passes = lines.div_ceil(RUNS * count * rounds).max(1);
        let each = 2 * half_bytes / (count * rounds * passes);
        Self {
            places: runs,
            passes,
            offset: index * rounds * passes * each / 2,
            steps: [between_halves, each.wrapping_sub(between_halves)],
            jump,
            ticks_per_round: 1,
            ticks_left: 1,
        }
    }

    /// Spreads the rounds over a loop that runs `times` times as often, and calls `tick`.
    #[inline(always)]
    pub fn slow_down(&mut self, times: usize) {
        self.ticks_per_round = times;
    }

    #[inline(always)]
    pub fn tick<S: Simd>(&mut self) {
        self.ticks_left -= 1;
        if self.ticks_left == 0 {
            self.ticks_left = self.ticks_per_round;
            self.round::<S>();
        }
    }

    #[inline(always)]
    pub fn round<S: Simd>(&mut self) {
        if self.offset >= self.jump.at {
            self.offset = self.offset.wrapping_add_signed(self.jump.by);
            self.jump.at = usize::MAX;
        }
        for _ in 0..self.passes {
            for place in self.places {
                S::prefetch(std::ptr::without_provenance(place.wrapping_add(self.offset)));
            }
            self.offset = self.offset.wrapping_add(self.steps[0]);
            self.steps = [self.steps[1], self.steps[0]];
        }
    }
}
