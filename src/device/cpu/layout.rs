//! How the two operands of a product lie in memory.
//!
//! The *panel* side (weights, cached keys, cached values) is two vectors wide and runs down the
//! depth, so the kernel reads it as one stream. The *tile* side (activations) is a few rows, cut
//! into blocks of eight words with the rows interleaved block by block. A word is one `f32`, or
//! two neighbours in depth where the format multiplies pairs.

use half::{bf16, f16};

pub const BLOCK_WORDS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    /// Widened in registers and multiplied by `f32` activations.
    Bf16,
    /// Multiplied in pairs by activations rounded to `bf16`.
    Bf16Pairs,
    /// Multiplied in pairs by activations rounded to `i16`, with one scale for each row.
    Int8,
    Int4,
}

impl Format {
    pub const fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::Bf16 | Self::Bf16Pairs => 16,
            Self::Int8 => 8,
            Self::Int4 => 4,
        }
    }

    pub const fn is_integer(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4)
    }

    pub const fn values_per_word(self) -> usize {
        if matches!(self, Self::F32 | Self::F16 | Self::Bf16) { 1 } else { 2 }
    }

    /// Depth is padded to whole groups. An integer group is followed by an `f16` scale per column.
    pub const fn group(self) -> usize {
        match self {
            Self::Int8 => 64,
            Self::Int4 => 32,
            _ => BLOCK_WORDS * self.values_per_word(),
        }
    }

    pub const fn padded(self, depth: usize) -> usize {
        depth.next_multiple_of(self.group())
    }

    /// Of one row of a tile. An integer row ends with a block that holds its scale.
    pub const fn row_words(self, depth: usize) -> usize {
        self.padded(depth) / self.values_per_word()
            + if self.is_integer() { BLOCK_WORDS } else { 0 }
    }

    /// Of `columns` columns, a whole number of panels.
    pub const fn bytes(self, depth: usize, columns: usize) -> usize {
        let scale_bits = if self.is_integer() { 16 } else { 0 };
        depth.div_ceil(self.group()) * columns * (self.group() * self.bits() + scale_bits) / 8
    }
}

/// A run of panels.
#[derive(Clone, Copy, Debug)]
pub struct Panels {
    pub format: Format,
    /// Of one panel, in columns. A power of two.
    pub width: usize,
    pub depth: usize,
    /// Of one panel.
    pub bytes: usize,
}

impl Panels {
    pub fn new(format: Format, width: usize, depth: usize) -> Self {
        Self { format, width, depth, bytes: format.bytes(depth, width) }
    }

    /// An element's offset in bits is `column_offset + depth_offset`.
    #[inline(always)]
    fn column_offset(&self, column: usize) -> usize {
        let (panel, within) = (column >> self.width.trailing_zeros(), column & (self.width - 1));
        let (lane, vector) = (within & (self.width / 2 - 1), usize::from(within >= self.width / 2));
        let within = match self.format {
            Format::F32 | Format::F16 => within * self.format.bits(),
            Format::Bf16 => lane * 32 + vector * 16,
            Format::Bf16Pairs | Format::Int8 => within * 2 * self.format.bits(),
            Format::Int4 => lane * 16 + vector * 4,
        };
        panel * self.bytes * 8 + within
    }

    #[inline(always)]
    fn depth_offset(&self, k: usize) -> usize {
        let (row_bits, scale_bits) = (self.width * self.format.bits(), self.width * 16);
        match self.format {
            Format::F32 | Format::F16 | Format::Bf16 => k * row_bits,
            Format::Bf16Pairs => (k & !1) * row_bits + (k & 1) * 16,
            Format::Int8 | Format::Int4 => {
                (k & !1) * row_bits + (k & 1) * 8 + k / self.format.group() * scale_bits
            }
        }
    }

    fn scale_offset(&self, group: usize, column: usize) -> usize {
        let group_end = (group + 1) * self.format.bytes(1, self.width);
        column / self.width * self.bytes + group_end - 2 * (self.width - column % self.width)
    }

    /// Writes `values` down a column, in a floating-point format.
    ///
    /// # Safety
    ///
    /// `base` must point to panels that hold these elements, and no other thread may use them.
    pub unsafe fn write_column(&self, base: *mut u8, column: usize, values: &[f32]) {
        let start = self.column_offset(column);
        // SAFETY: the caller vouches for these elements.
        unsafe { self.scatter(base, values, |panels, k| start + panels.depth_offset(k)) }
    }

    /// The same across the columns, at depth `k`.
    ///
    /// # Safety
    ///
    /// As for [`Panels::write_column`].
    pub unsafe fn write_row(&self, base: *mut u8, k: usize, values: &[f32]) {
        let start = self.depth_offset(k);
        // SAFETY: the caller vouches for these elements.
        unsafe { self.scatter(base, values, |panels, column| start + panels.column_offset(column)) }
    }

    #[inline(always)]
    unsafe fn scatter(
        &self,
        base: *mut u8,
        values: &[f32],
        offset: impl Fn(&Self, usize) -> usize,
    ) {
        // One loop for each format, in which the offsets' `match` folds away.
        macro_rules! each {
            ($format:ident, $narrow:expr) => {
                for (i, &value) in values.iter().enumerate() {
                    let at = offset(&Self { format: Format::$format, ..*self }, i) / 8;
                    // SAFETY: the caller vouches for the element at this offset.
                    unsafe { std::ptr::write_unaligned(base.add(at).cast(), $narrow(value)) }
                }
            };
        }
        match self.format {
            Format::F32 => each!(F32, std::convert::identity),
            Format::F16 => each!(F16, |value: f32| f16::from_f32(value.clamp(-65504.0, 65504.0))),
            Format::Bf16 => each!(Bf16, to_bf16),
            Format::Bf16Pairs => each!(Bf16Pairs, to_bf16),
            Format::Int8 | Format::Int4 => unreachable!("integers are written by the group"),
        }
    }

    /// Writes one group of a column, in an integer format, into zeroed panels.
    pub fn write_group(
        &self,
        panels: &mut [u8],
        group: usize,
        column: usize,
        scale: f16,
        levels: &[i8],
    ) {
        let start = self.column_offset(column) + self.depth_offset(group * self.format.group());
        let mask = u8::MAX >> (8 - self.format.bits());
        for (k, &level) in levels.iter().enumerate() {
            let bit = start + (k & !1) * self.width * self.format.bits() + (k & 1) * 8;
            panels[bit / 8] |= (level as u8 & mask) << (bit % 8);
        }
        panels[self.scale_offset(group, column)..][..2].copy_from_slice(&scale.to_le_bytes());
    }

    pub fn read(&self, panels: &[u8], k: usize, column: usize) -> f32 {
        let bit = self.column_offset(column) + self.depth_offset(k);
        let two = |at: usize| [panels[at], panels[at + 1]];
        let scale =
            || f16::from_le_bytes(two(self.scale_offset(k / self.format.group(), column))).to_f32();
        match self.format {
            Format::F32 => bytemuck::pod_read_unaligned(&panels[bit / 8..][..4]),
            Format::F16 => f16::from_le_bytes(two(bit / 8)).to_f32(),
            Format::Bf16 | Format::Bf16Pairs => bf16::from_le_bytes(two(bit / 8)).to_f32(),
            Format::Int8 => f32::from(panels[bit / 8] as i8) * scale(),
            Format::Int4 => f32::from((panels[bit / 8] as i8) << (4 - bit % 8) >> 4) * scale(),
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
pub struct Tiling {
    rows: usize,
    pub count: usize,
}

impl Tiling {
    pub fn new(rows: usize, most: usize) -> Self {
        Self { rows, count: rows.div_ceil(most) }
    }

    pub fn rows(self, tile: usize) -> std::ops::Range<usize> {
        tile * self.rows / self.count..(tile + 1) * self.rows / self.count
    }
}
