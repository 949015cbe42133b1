//! How the two operands of a product with quantised weights lie in memory.
//!
//! A panel is two vectors of columns, cut along the depth into groups, which go to the streams in
//! turn. Codes of 8 bits lie as the instruction multiplies them. Smaller ones are cut into planes of
//! 4, 2 and 1 bits: a lane's word stands for four neighbours in depth, and a group's eight words
//! share each plane's bytes. Scales, offsets and steps lie apart, in the order in which they are read.

use std::array::from_fn;

use half::f16;

use super::layout::{Instruction, STREAMS};
use super::math::max_magnitude;
use crate::device::quantize::ROUNDER;
use crate::model::coding::{Coding, GROUP, Group, Levels, Offsets, Steps};

pub const GROUP_WORDS: usize = GROUP / 4;
/// After a group of activations: their scale, and a term for each half that stands for their sum.
pub const TRAILER_WORDS: usize = 4;

/// What an instruction set can do with bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteDot {
    /// It adds two products to an `i16`, which codes of 8 bits would overflow.
    Pairs,
    /// It adds four products of an unsigned code and a signed byte to an `i32`.
    Unsigned,
    /// The same, but the codes are signed too.
    Signed,
}

impl ByteDot {
    pub const fn instruction(self, levels: Levels) -> Instruction {
        match (levels, self) {
            (Levels::Fp8, _) => Instruction::F32,
            (Levels::Iq4 | Levels::Integer { bits: 8, .. }, Self::Pairs) => Instruction::I16,
            _ => Instruction::I8,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct CodedPanels {
    pub coding: Coding,
    /// Of one panel, in columns.
    pub width: usize,
    /// Of one column.
    pub groups: usize,
    pub stream_bytes: usize,
    pub byte_dot: ByteDot,
}

impl CodedPanels {
    pub fn instruction(&self) -> Instruction {
        self.byte_dot.instruction(self.coding.levels)
    }

    /// What the kernel must add to the byte that it multiplies, to make it the level.
    pub fn lowest(&self) -> i8 {
        match (self.coding.levels, self.byte_dot) {
            (Levels::Iq4 | Levels::Fp4, ByteDot::Signed)
            | (Levels::Integer { bits: 8, .. }, ByteDot::Signed | ByteDot::Pairs)
            | (Levels::Fp8, _) => 0,
            (Levels::Iq4, _) => i8::MIN,
            (Levels::Fp4, _) => Levels::Fp4.table()[0],
            (Levels::Integer { lowest, .. }, _) => lowest,
        }
    }

    /// The same levels, counted from [`CodedPanels::lowest`].
    fn stored_levels(&self) -> Levels {
        match self.coding.levels {
            Levels::Integer { bits, .. } => Levels::Integer { bits, lowest: self.lowest() },
            other => other,
        }
    }

    /// Of one group of a panel.
    pub fn group_bytes(&self) -> usize {
        self.width * GROUP * self.coding.levels.bits() / 8
    }

    /// Of one panel.
    pub fn scaling_bytes(&self) -> usize {
        self.width * self.coding.scaling_bytes(self.groups)
    }

    /// Where the codes of a panel's group start. `index` counts through all of a matrix's panels.
    #[inline(always)]
    pub fn group_start(&self, index: usize) -> usize {
        index % STREAMS * self.stream_bytes + index / STREAMS * self.group_bytes()
    }

    /// Of one row of a tile.
    pub fn row_words(&self) -> usize {
        self.groups * self.instruction().group_words()
    }

    /// Where one column's share of a group lies.
    fn places(&self, group: usize, column: usize) -> Places {
        let (coding, width) = (self.coding, self.width);
        let (panel, lane) = (column / width, column % width);
        let scaling = |bytes| panel * self.scaling_bytes() + width * bytes;
        let span_start = coding.scaling_bytes(group / coding.span * coding.span);
        Places {
            codes: self.group_start(panel * self.groups + group),
            lane,
            factors: scaling(span_start) + lane * coding.factor_bytes(),
            steps: scaling(coding.scaling_bytes(group + 1) - coding.step_bytes()) + lane,
        }
    }

    /// Of an 8-bit code within its group.
    #[inline(always)]
    fn byte_place(&self, k: usize, lane: usize) -> usize {
        let run = self.instruction().products();
        (k & !(run - 1)) * self.width + lane * run + (k & (run - 1))
    }

    /// IQ4's pairs of `i16` are made from a word's even bytes and from its odd ones.
    fn arranged(&self, [a, b, c, d]: [u8; 4]) -> [u8; 4] {
        if self.instruction() == Instruction::I16 { [a, c, b, d] } else { [a, b, c, d] }
    }

    /// Writes one row of the original matrix as a column.
    ///
    /// # Safety
    ///
    /// `codes` and `scaling` must be the starts of a matrix that has this column, and no other
    /// thread may use the column.
    pub unsafe fn write(&self, codes: *mut u8, scaling: *mut u8, column: usize, groups: &[Group]) {
        let (coding, width, levels) = (self.coding, self.width, self.stored_levels());
        assert_eq!(groups.len(), self.groups);
        let put = |base: *mut u8, at: usize, bytes: &[u8]| {
            // SAFETY: each place is one of this column's.
            unsafe { base.add(at).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
        };
        for (index, group) in groups.iter().enumerate() {
            let (at, own) = (self.places(index, column), levels.codes(&group.levels));
            if levels.bits() == 8 {
                macro_rules! runs_of {
                    ($run:literal) => {
                        for (k, run) in (0..).step_by($run).zip(own.as_chunks::<$run>().0) {
                            put(codes, at.codes + self.byte_place(k, at.lane), run);
                        }
                    };
                }
                match self.instruction().products() {
                    1 => runs_of!(1),
                    2 => runs_of!(2),
                    _ => runs_of!(4),
                }
            } else {
                let words = bytemuck::cast::<_, [[u8; 4]; GROUP_WORDS]>(own);
                let words = words.map(|word| u32::from_le_bytes(self.arranged(word)));
                let mut packed = [0; GROUP_WORDS];
                for (size, low) in levels.planes() {
                    for (word, codes) in words.into_iter().enumerate() {
                        let bit = 8 * low + word * size;
                        packed[bit / 8] |= (codes >> low & byte_masks(size)) << (bit % 8);
                    }
                }
                for (line, word) in packed[..levels.bits()].iter().enumerate() {
                    put(codes, at.codes + 4 * (line * width + at.lane), &word.to_le_bytes());
                }
            }
            if index % coding.span == 0 {
                for (which, &factor) in
                    coding.kept_factors(group)[..coding.factors()].iter().enumerate()
                {
                    let at = at.factors + which * width * coding.factor_bytes();
                    match coding.wide {
                        true => put(scaling, at, &factor.to_le_bytes()),
                        false => put(scaling, at, &f16::from_f32(factor).to_le_bytes()),
                    }
                }
            }
            let steps = group.steps[..coding.steps as usize].iter();
            for (line, step) in steps.flat_map(|steps| &steps[..coding.factors()]).enumerate() {
                put(scaling, at.steps + line * width, &step.to_le_bytes());
            }
        }
    }

    /// The reverse of [`CodedPanels::write`], for one group.
    pub fn read(&self, codes: &[u8], scaling: &[u8], column: usize, index: usize) -> Group {
        let (coding, width, levels) = (self.coding, self.width, self.stored_levels());
        let at = self.places(index, column);
        let word = |word: usize| {
            let plane = |(size, low): (usize, usize)| {
                let bit = 8 * low + word * size;
                let line = &codes[at.codes + 4 * (bit / 8 * width + at.lane)..][..4];
                (bytemuck::pod_read_unaligned::<u32>(line) >> (bit % 8) & byte_masks(size)) << low
            };
            self.arranged(levels.planes().map(plane).sum::<u32>().to_le_bytes())
        };
        let own = match levels.bits() {
            8 => from_fn(|k| codes[at.codes + self.byte_place(k, at.lane)]),
            _ => bytemuck::cast(from_fn::<_, GROUP_WORDS, _>(word)),
        };
        let factor = |which: usize| {
            let bytes = &scaling[at.factors + which * width * coding.factor_bytes()..];
            match coding.wide {
                true => bytemuck::pod_read_unaligned(&bytes[..4]),
                false => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            }
        };
        let step = |half: usize, which: usize| {
            let half = if coding.steps == Steps::OfHalves { half } else { 0 };
            let is_kept = coding.steps != Steps::Ones && which < coding.factors();
            if is_kept {
                scaling[at.steps + (half * coding.factors() + which) * width] as i8
            } else {
                1
            }
        };
        Group {
            levels: levels.of_codes(&own),
            scale: factor(0),
            offset: match coding.offsets {
                Offsets::Zero => 0.0,
                Offsets::Any => factor(1),
                Offsets::ZeroPoints => -factor(0) * factor(1),
            },
            steps: from_fn(|half| from_fn(|which| step(half, which))),
        }
    }

    /// Rounds a row of activations, each group with a scale of its own. Nothing but the row itself
    /// decides the result. Its groups go `stride` words apart from `to` on.
    ///
    /// # Safety
    ///
    /// Those words must be valid, and no other thread may use them.
    #[inline(always)]
    pub unsafe fn pack_row(&self, values: &[f32], to: *mut u32, stride: usize) {
        let (whole, rest) = values.as_chunks::<GROUP>();
        let mut last = [0.0; GROUP];
        last[..rest.len()].copy_from_slice(rest);
        let instruction = self.instruction();
        let (lowest, has_halves) = (i32::from(self.lowest()), self.coding.steps == Steps::OfHalves);
        for index in 0..self.groups {
            let (values, to) = (whole.get(index).unwrap_or(&last), to.wrapping_add(index * stride));
            // Not a closure, which may be left out of line and lose the instruction set.
            macro_rules! round_to {
                ($narrow:ty) => {{
                    let (largest, reach) = (max_magnitude(values), f32::from(<$narrow>::MAX));
                    let inverse = if largest > 1e-20 { reach / largest } else { 0.0 };
                    let scale = largest * reach.recip();
                    let (mut levels, mut narrow) = ([0; GROUP], [0 as $narrow; GROUP]);
                    for at in 0..GROUP {
                        let bits = (values[at] * inverse + ROUNDER).to_bits();
                        levels[at] = bits.wrapping_sub(ROUNDER.to_bits()) as i32;
                        narrow[at] = bits as $narrow;
                    }
                    let sums = match has_halves {
                        true => [sum(&levels[..GROUP / 2]), sum(&levels[GROUP / 2..])],
                        false => [sum(&levels), 0],
                    };
                    let mut trailer = [scale.to_bits(), 0, 0, 0];
                    for half in 0..2 {
                        trailer[1 + half] = match self.coding.offsets {
                            Offsets::Zero => lowest.wrapping_mul(sums[half]) as u32,
                            _ => (scale * sums[half] as f32).to_bits(),
                        };
                    }
                    to.cast::<[$narrow; GROUP]>().write(narrow);
                    to.add(size_of_val(&narrow) / 4).cast::<[u32; TRAILER_WORDS]>().write(trailer);
                }};
            }
            // SAFETY: each arm writes at most one group's words, which the caller vouches for.
            unsafe {
                match instruction {
                    Instruction::I8 => round_to!(i8),
                    Instruction::I16 => round_to!(i16),
                    _ => to.cast::<[f32; GROUP]>().write(*values),
                }
            }
        }
    }
}

struct Places {
    /// Of the whole panel's group.
    codes: usize,
    lane: usize,
    factors: usize,
    steps: usize,
}

/// The low `bits` bits of each byte.
pub const fn byte_masks(bits: usize) -> u32 {
    0x0101_0101 * ((1 << bits) - 1)
}

/// It wraps only where a value is not finite, and then the scale says so.
#[inline(always)]
fn sum(levels: &[i32]) -> i32 {
    levels.iter().fold(0, |sum, &level| sum.wrapping_add(level))
}
