//! The memory layout of the two operands of a product with quantised weights. [`super::layout`]
//! defines panels and tiles, and [`wingbeat_model::coding`] groups, spans and steps.
//!
//! A panel is two vectors of columns wide. It is cut along the depth into groups, which are
//! assigned to the streams round-robin. 8-bit codes are stored in the order that the dot-product
//! instruction needs. Smaller codes are split into bit planes of 4, 2 and 1 bits: a lane's word
//! covers four consecutive depths, and a group's eight words share each plane's bytes. Scales,
//! offsets and steps are stored separately, in the order in which they are read.

use std::array::from_fn;

use half::f16;
use wingbeat_model::coding::{Coding, GROUP, Group, Levels, Offsets, Steps};

use super::layout::Instruction;

pub const GROUP_WORDS: usize = GROUP / 4;
/// Each block of activations is followed by its scale, and by a correction term for each half that
/// is derived from the half's sum.
pub const TRAILER_WORDS: usize = 4;
pub const MOST_BLOCK_GROUPS: usize = Coding::ROTATED.span;

/// How many groups of activations share a scale. Those groups are called a block.
pub const fn block_groups(levels: Levels) -> usize {
    if matches!(levels, Levels::Rotated) { MOST_BLOCK_GROUPS } else { 1 }
}

/// The words in one block of one row, including its trailer. A row's last block is padded to this
/// size.
pub const fn block_words(levels: Levels, instruction: Instruction) -> usize {
    block_groups(levels) * GROUP / instruction.products() + TRAILER_WORDS
}

/// The kind of 8-bit dot product that an instruction set has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteDot {
    /// It adds two products into an `i16`, which 8-bit codes would overflow.
    Pairs,
    /// It adds four products of an unsigned code and a signed byte to an `i32`.
    Unsigned,
    /// Like `Unsigned`, but the codes are signed too.
    Signed,
}

impl ByteDot {
    pub const fn instruction(self, levels: Levels) -> Instruction {
        match (levels, self) {
            (Levels::Fp8, _) => Instruction::F32,
            // gpt-oss is published in MXFP4, so its users have not chosen to give up accuracy. int8
            // activations alone would add as much error as all of bf16's rounding.
            (Levels::Fp4, _) => Instruction::I16,
            (Levels::Iq4 | Levels::Integer { bits: 8, .. } | Levels::Rotated, Self::Pairs) => {
                Instruction::I16
            }
            _ => Instruction::I8,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct CodedPanels {
    pub coding: Coding,
    /// The width of one panel, in columns.
    pub width: usize,
    /// The number of groups in one column.
    pub groups: usize,
    /// The number of memory streams, which is a power of two.
    pub streams: usize,
    pub stream_bytes: usize,
    pub byte_dot: ByteDot,
}

impl CodedPanels {
    pub fn instruction(&self) -> Instruction {
        self.byte_dot.instruction(self.coding.levels)
    }

    /// The level minus the stored byte that the kernel multiplies.
    pub fn lowest(&self) -> i8 {
        match (self.coding.levels, self.byte_dot) {
            (Levels::Iq4, ByteDot::Signed)
            | (
                Levels::Integer { bits: 8, .. } | Levels::Rotated,
                ByteDot::Signed | ByteDot::Pairs,
            )
            | (Levels::Fp8, _) => 0,
            (Levels::Iq4 | Levels::Rotated, _) => i8::MIN,
            (Levels::Fp4, _) => Levels::Fp4.table()[0],
            (Levels::Integer { lowest, .. }, _) => lowest,
        }
    }

    /// The same levels, counted from [`CodedPanels::lowest`].
    fn stored_levels(&self) -> Levels {
        match self.coding.levels {
            Levels::Integer { bits, .. } => Levels::Integer { bits, lowest: self.lowest() },
            Levels::Rotated => Levels::Integer { bits: 8, lowest: self.lowest() },
            other => other,
        }
    }

    /// The bytes of one group of a panel.
    pub fn group_bytes(&self) -> usize {
        self.width * GROUP * self.coding.levels.bits() / 8
    }

    /// The bytes of one panel's scales, offsets and steps.
    pub fn scaling_bytes(&self) -> usize {
        self.width * self.coding.scaling_bytes(self.groups)
    }

    /// Where the codes of a panel's group start. `index` counts through all of a matrix's panels.
    #[inline(always)]
    pub fn group_start(&self, index: usize) -> usize {
        let (stream, turn) = (index & (self.streams - 1), index >> self.streams.trailing_zeros());
        stream * self.stream_bytes + turn * self.group_bytes()
    }

    /// The words in one row of a tile.
    pub fn row_words(&self) -> usize {
        self.groups.div_ceil(block_groups(self.coding.levels)) * self.block_words()
    }

    pub fn block_words(&self) -> usize {
        block_words(self.coding.levels, self.instruction())
    }

    /// The offsets of one column's data within a group.
    fn group_offsets(&self, group: usize, column: usize) -> GroupOffsets {
        let coding = self.coding;
        let (panel, lane) = (column / self.width, column % self.width);
        let span_start = coding.scaling_bytes(group / coding.span * coding.span);
        let scaling = |bytes| panel * self.scaling_bytes() + self.width * bytes;
        GroupOffsets {
            index: panel * self.groups + group,
            lane,
            factors: scaling(span_start) + lane * coding.factor_bytes(),
            steps: scaling(coding.scaling_bytes(group + 1) - coding.step_bytes()) + lane,
        }
    }

    /// The offset of an 8-bit code within its group.
    #[inline(always)]
    fn byte_offset(&self, k: usize, lane: usize) -> usize {
        let run = self.instruction().products();
        (k & !(run - 1)) * self.width + lane * run + (k & (run - 1))
    }

    /// For table-lookup codes, the kernel builds pairs of `i16` from a word's even bytes and from
    /// its odd bytes, so the middle two are swapped.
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
            // SAFETY: every offset belongs to this column.
            unsafe { base.add(at).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
        };
        // Within a span, only the offsets of the codes and the steps advance.
        let in_spans = (0..).step_by(coding.span).zip(groups.chunks(coding.span));
        let placed = in_spans.flat_map(|(first, groups)| {
            let start = self.group_offsets(first, column);
            groups.iter().enumerate().map(move |(within, group)| {
                let steps = start.steps + within * width * coding.step_bytes();
                (within, group, GroupOffsets { index: start.index + within, steps, ..start })
            })
        });
        for (within, group, at) in placed {
            let (start, own) = (self.group_start(at.index), levels.codes(&group.levels));
            if levels.bits() == 8 {
                macro_rules! runs_of {
                    ($run:literal) => {
                        for (k, run) in (0..).step_by($run).zip(own.as_chunks::<$run>().0) {
                            put(codes, start + k * width + at.lane * $run, run);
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
                    put(codes, start + 4 * (line * width + at.lane), &word.to_le_bytes());
                }
            }
            if within == 0 {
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
        let at = self.group_offsets(index, column);
        let codes = &codes[self.group_start(at.index)..];
        let word = |word: usize| {
            let plane = |(size, low): (usize, usize)| {
                let bit = 8 * low + word * size;
                let line = &codes[4 * (bit / 8 * width + at.lane)..][..4];
                (bytemuck::pod_read_unaligned::<u32>(line) >> (bit % 8) & byte_masks(size)) << low
            };
            self.arranged(levels.planes().map(plane).sum::<u32>().to_le_bytes())
        };
        let own = match levels.bits() {
            8 => from_fn(|k| codes[self.byte_offset(k, at.lane)]),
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
}

#[derive(Clone, Copy)]
struct GroupOffsets {
    /// The group's index across all panels, for [`CodedPanels::group_start`].
    index: usize,
    lane: usize,
    factors: usize,
    steps: usize,
}

/// The low `bits` bits of each byte.
pub const fn byte_masks(bits: usize) -> u32 {
    0x0101_0101 * ((1 << bits) - 1)
}
