//! The memory layout of the two operands of a float product. The depth is the reduction (K)
//! dimension.
//!
//! A *panel* (of weights, cached keys or cached values) is two vectors of columns wide and spans
//! the whole depth. A *tile* is a few rows of activations. Both are cut along the depth into blocks
//! of eight words, and a tile's rows are interleaved block by block. A word is one `f32`, or two
//! consecutive depths in formats that multiply pairs.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

pub const BLOCK_WORDS: usize = 8;
/// Weights are stored as one sequential memory stream, or as this many that a core reads in
/// parallel. In the second case each word of a block of floats goes to a different stream.
pub const MOST_STREAMS: usize = BLOCK_WORDS;

/// The operand type of the multiply instruction, which activations are therefore rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    F32,
    Bf16,
    I16,
    I8,
}

impl Instruction {
    /// The number of products in each 32-bit word.
    pub const fn products(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 | Self::I16 => 2,
            Self::I8 => 4,
        }
    }

    pub const fn largest_integer(self) -> Option<i16> {
        match self {
            Self::F32 | Self::Bf16 => None,
            Self::I16 => Some(i16::MAX),
            Self::I8 => Some(i8::MAX as i16),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PanelFormat {
    F32,
    F16,
    /// Stored as `bf16`, converted to `f32` in registers, and multiplied by `f32` activations.
    Bf16,
    /// Stored as `bf16`, and multiplied in pairs by activations rounded to `bf16`.
    Bf16Pairs,
}

impl PanelFormat {
    pub const fn bits(self) -> usize {
        if matches!(self, Self::F32) { 32 } else { 16 }
    }

    pub const fn instruction(self) -> Instruction {
        if matches!(self, Self::Bf16Pairs) { Instruction::Bf16 } else { Instruction::F32 }
    }

    pub const fn values_per_word(self) -> usize {
        self.instruction().products()
    }

    /// Depth is padded to whole blocks.
    pub const fn padded(self, depth: usize) -> usize {
        depth.next_multiple_of(BLOCK_WORDS * self.values_per_word())
    }

    /// The words in one row of a tile.
    pub const fn row_words(self, depth: usize) -> usize {
        self.padded(depth) / self.values_per_word()
    }

    /// The bytes of one word of depth across `columns` columns.
    pub const fn word_bytes(self, columns: usize) -> usize {
        columns * self.values_per_word() * self.bits() / 8
    }

    pub const fn blocks(self, depth: usize) -> usize {
        self.padded(depth) / (BLOCK_WORDS * self.values_per_word())
    }

    /// The bytes of the panels for `columns` columns.
    pub const fn bytes(self, depth: usize, columns: usize) -> usize {
        self.blocks(depth) * BLOCK_WORDS * self.word_bytes(columns)
    }
}

/// In bytes: from a word to the next in its block, from block to block, and from panel to panel.
#[derive(Clone, Copy, Debug)]
pub struct Strides {
    pub word: usize,
    pub block: usize,
    pub panel: usize,
}

/// A run of panels.
#[derive(Clone, Copy, Debug)]
pub struct Panels {
    pub format: PanelFormat,
    /// The width of one panel in columns, which is a power of two.
    pub width: usize,
    pub depth: usize,
    pub strides: Strides,
}

impl Panels {
    pub fn sequential(format: PanelFormat, width: usize, depth: usize) -> Self {
        let word = format.word_bytes(width);
        Self::new(format, width, depth, word, BLOCK_WORDS * word)
    }

    pub fn interleaved(
        format: PanelFormat,
        width: usize,
        depth: usize,
        stream_bytes: usize,
    ) -> Self {
        Self::new(format, width, depth, stream_bytes, format.word_bytes(width))
    }

    fn new(format: PanelFormat, width: usize, depth: usize, word: usize, block: usize) -> Self {
        let strides = Strides { word, block, panel: format.blocks(depth) * block };
        Self { format, width, depth, strides }
    }

    /// An element's offset in bits is `column_offset + depth_offset`.
    #[inline(always)]
    fn column_offset(&self, column: usize) -> usize {
        let (panel, within) = (column >> self.width.trailing_zeros(), column & (self.width - 1));
        let (lane, vector) = (within & (self.width / 2 - 1), usize::from(within >= self.width / 2));
        let within = match self.format {
            PanelFormat::F32 | PanelFormat::F16 => within * self.format.bits(),
            PanelFormat::Bf16 => lane * 32 + vector * 16,
            PanelFormat::Bf16Pairs => within * 2 * self.format.bits(),
        };
        panel * self.strides.panel * 8 + within
    }

    #[inline(always)]
    fn depth_offset(&self, k: usize) -> usize {
        let (word, second) = (k / self.format.values_per_word(), k % self.format.values_per_word());
        let bytes =
            word / BLOCK_WORDS * self.strides.block + word % BLOCK_WORDS * self.strides.word;
        bytes * 8 + second * self.format.bits()
    }

    /// Writes `values` down a column from depth `k`, which starts a block.
    ///
    /// # Safety
    ///
    /// `base` must point to panels that hold these elements, and no other thread may use them.
    pub unsafe fn write_column(&self, base: *mut u8, column: usize, k: usize, values: &[f32]) {
        let start = self.column_offset(column) + self.depth_offset(k);
        // SAFETY: the caller guarantees exclusive access to these elements.
        unsafe { self.scatter(base, values, |panels, k| start + panels.depth_offset(k)) }
    }

    /// Writes `values` across the columns at depth `k`.
    ///
    /// # Safety
    ///
    /// As for [`Panels::write_column`].
    pub unsafe fn write_row(&self, base: *mut u8, k: usize, values: &[f32]) {
        let start = self.depth_offset(k);
        // SAFETY: the caller guarantees exclusive access to these elements.
        unsafe { self.scatter(base, values, |panels, column| start + panels.column_offset(column)) }
    }

    #[inline(always)]
    unsafe fn scatter(
        &self,
        base: *mut u8,
        values: &[f32],
        offset: impl Fn(&Self, usize) -> usize,
    ) {
        // Generate one loop for each format, so that the `match` in the offsets is folded away.
        // Values are converted a vector at a time, and only stored individually.
        macro_rules! each {
            ($format:ident, $narrow:expr) => {{
                let panels = Self { format: PanelFormat::$format, ..*self };
                let put = |index: usize, value| {
                    let at = offset(&panels, index) / 8;
                    // SAFETY: the caller guarantees exclusive access to this element.
                    unsafe { std::ptr::write_unaligned(base.add(at).cast(), value) }
                };
                let (runs, rest) = values.as_chunks::<RUN>();
                for (run, &values) in runs.iter().enumerate() {
                    let narrow: [_; RUN] = $narrow(values);
                    (0..RUN).for_each(|index| put(run * RUN + index, narrow[index]));
                }
                if !rest.is_empty() {
                    let mut last = [0.0; RUN];
                    last[..rest.len()].copy_from_slice(rest);
                    let narrow: [_; RUN] = $narrow(last);
                    (0..rest.len()).for_each(|index| put(runs.len() * RUN + index, narrow[index]));
                }
            }};
        }
        const RUN: usize = 2 * BLOCK_WORDS;
        let all_to_bf16 = |values: [f32; RUN]| {
            let mut narrow = [0; RUN];
            narrow.iter_mut().zip(values).for_each(|(narrow, value)| *narrow = to_bf16(value));
            narrow
        };
        let all_to_f16 = |mut values: [f32; RUN]| {
            let mut narrow = [f16::ZERO; RUN];
            values.iter_mut().for_each(|value| *value = value.clamp(-65504.0, 65504.0));
            narrow.convert_from_f32_slice(&values);
            narrow
        };
        match self.format {
            PanelFormat::F32 => each!(F32, std::convert::identity),
            PanelFormat::F16 => each!(F16, all_to_f16),
            PanelFormat::Bf16 => each!(Bf16, all_to_bf16),
            PanelFormat::Bf16Pairs => each!(Bf16Pairs, all_to_bf16),
        }
    }

    pub fn read(&self, panels: &[u8], k: usize, column: usize) -> f32 {
        let bit = self.column_offset(column) + self.depth_offset(k);
        let two = |at: usize| [panels[at], panels[at + 1]];
        match self.format {
            PanelFormat::F32 => bytemuck::pod_read_unaligned(&panels[bit / 8..][..4]),
            PanelFormat::F16 => f16::from_le_bytes(two(bit / 8)).to_f32(),
            PanelFormat::Bf16 | PanelFormat::Bf16Pairs => {
                bf16::from_le_bytes(two(bit / 8)).to_f32()
            }
        }
    }
}

/// Rounds to nearest, ties to even, without the branches that would keep a loop scalar.
#[inline(always)]
pub fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
}

/// Cuts `rows` into the fewest tiles of at most `most` rows, as evenly as possible: a tile of one
/// row takes nearly as long as a tile of four.
#[derive(Clone, Copy)]
pub struct Partition {
    rows: usize,
    pub count: usize,
}

impl Partition {
    pub fn new(rows: usize, most: usize) -> Self {
        Self { rows, count: rows.div_ceil(most) }
    }

    pub fn rows(self, tile: usize) -> std::ops::Range<usize> {
        tile * self.rows / self.count..(tile + 1) * self.rows / self.count
    }
}
