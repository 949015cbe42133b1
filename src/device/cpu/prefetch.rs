//! While a product runs, it fetches memory that a later one will read.

use std::sync::LazyLock;

use super::simd::Simd;

pub const CACHE_LINE: usize = 64;

/// Intel's cores read a fifth faster from several places at once; AMD's do best with one stream.
static INTERLEAVE: LazyLock<bool> = LazyLock::new(super::host::is_intel);

/// Memory that will be read soon. It is never dereferenced, so any address will do.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub start: usize,
    pub bytes: usize,
}

impl Ahead {
    pub fn new(start: *const u8, bytes: usize) -> Self {
        Self { start: start.addr(), bytes }
    }

    /// The share of one of `count` products that fetch it between them.
    pub fn part(self, index: usize, count: usize) -> Part {
        Part { whole: self, index, count }
    }
}

#[derive(Clone, Copy)]
pub struct Part {
    whole: Ahead,
    index: usize,
    count: usize,
}

/// Covers a [`Part`] in so many rounds of `lines` requests each.
pub struct Prefetcher {
    at: usize,
    lines: usize,
    between_lines: usize,
    between_rounds: usize,
}

impl Prefetcher {
    #[inline(always)]
    pub fn new(Part { whole, index, count }: Part, rounds: usize, lines: usize) -> Self {
        let each = whole.bytes / (count * rounds * lines);
        let (between_lines, between_rounds) =
            if *INTERLEAVE { (whole.bytes / lines, each) } else { (each, each * lines) };
        let at = whole.start + index * rounds * between_rounds;
        Self { at, lines, between_lines, between_rounds }
    }

    #[inline(always)]
    pub fn round<S: Simd>(&mut self) {
        for line in 0..self.lines {
            S::prefetch(std::ptr::without_provenance(self.at + line * self.between_lines));
        }
        self.at += self.between_rounds;
    }
}
