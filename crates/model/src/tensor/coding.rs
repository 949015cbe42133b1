//! The common representation that every quantised format is decoded into.
//!
//! A row is divided into groups of 32 weights. Each weight is a small integer, its level.
//! Consecutive groups form a span, which shares one float scale and offset. A group can refine
//! those with small integer multipliers, its steps. In llama.cpp's K-quants, a span is a
//! super-block and the steps are the sub-block scales and mins.

use std::sync::LazyLock;

use super::rotation::rotate_back;

/// The number of adjacent weights in a group. A row's last group is padded with arbitrary levels.
pub const GROUP: usize = 32;

/// The levels that the four bits of an IQ4 code stand for.
pub const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the values of FP4, which has two zeros.
pub const FP4_LEVELS: [i8; 16] = [-12, -8, -6, -4, -3, -2, -1, 0, 0, 1, 2, 3, 4, 6, 8, 12];

/// A weight is `scale * scale_step * level + offset * offset_step`, using the steps of its half of
/// the group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    /// With [`Levels::Fp8`], each entry holds the float's bits.
    pub levels: [i8; GROUP],
    pub scale: f32,
    pub offset: f32,
    /// The scale step and the offset step of each half of the group.
    pub steps: [[i8; 2]; 2],
}

impl Default for Group {
    fn default() -> Self {
        Self { levels: [0; GROUP], scale: 0.0, offset: 0.0, steps: [[1; 2]; 2] }
    }
}

impl Group {
    /// Builds a group from MXFP4's biased exponent and each weight's 4-bit code. A scale that is
    /// too small for an `f16` becomes zero. One that is too large becomes infinite, and is rejected
    /// later.
    pub fn of_mxfp4(exponent: u8, code: impl Fn(usize) -> u8) -> Self {
        let level =
            |at| FP4_LEVELS[8 + usize::from(code(at) & 7)] * if code(at) & 8 == 0 { 1 } else { -1 };
        let scale = half::f16::from_f32(f32::from_bits(u32::from(exponent) << 23) / 2.0).to_f32();
        Self { levels: std::array::from_fn(level), scale, ..Self::default() }
    }
}

/// A matrix's bit width and scale layout, which determine how compactly a device can store its
/// groups without loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Coding {
    pub levels: Levels,
    pub offsets: Offsets,
    pub steps: Steps,
    /// The number of consecutive groups that share one scale and offset.
    pub span: usize,
    /// Whether scales and offsets need `f32`. Otherwise `f16` holds them.
    pub wide: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    /// The `2^bits` integers starting at `lowest`. `bits` is 2 to 6, or 8.
    Integer { bits: usize, lowest: i8 },
    /// The values in [`IQ4_LEVELS`].
    Iq4,
    /// The values in [`FP4_LEVELS`].
    Fp4,
    /// FP8 E4M3: four exponent bits and three fraction bits, with no infinities. It has no offsets
    /// or steps.
    Fp8,
    /// Signed bytes that represent the group's weights after a Hadamard
    /// [rotation](super::rotation). Only [`Coding::ROTATED`] uses them.
    Rotated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Offsets {
    Zero = 0,
    Any = 1,
    /// The offset is `-scale * zero_point`, and the zero point is what is stored. It has no steps.
    ZeroPoints = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Steps {
    /// Every step is 1.
    Ones = 0,
    /// A group's two halves have the same steps.
    OfGroups = 1,
    OfHalves = 2,
}

impl Levels {
    pub const fn signed(bits: usize) -> Self {
        Self::Integer { bits, lowest: -1 << (bits - 1) }
    }

    pub const fn unsigned(bits: usize) -> Self {
        Self::Integer { bits, lowest: 0 }
    }

    pub const fn bits(self) -> usize {
        match self {
            Self::Integer { bits, .. } => bits,
            Self::Iq4 | Self::Fp4 => 4,
            Self::Fp8 | Self::Rotated => 8,
        }
    }

    /// The lookup table from codes to levels, for `Iq4` and `Fp4`.
    pub const fn table(self) -> &'static [i8; 16] {
        if matches!(self, Self::Fp4) { &FP4_LEVELS } else { &IQ4_LEVELS }
    }

    /// Devices split a code of under 8 bits into bit planes of 4, 2 and 1 bits. This yields each
    /// plane's width and its lowest bit.
    #[inline]
    pub fn planes(self) -> impl Iterator<Item = (usize, usize)> {
        let sizes = [4, 2, 1].into_iter().filter(move |size| self.bits() & size != 0);
        sizes.map(move |size| (size, self.bits() & !(2 * size - 1)))
    }

    /// The lowest and highest level, or `None` if levels are not integers that each represent one
    /// weight.
    pub fn ends(self) -> Option<(i32, i32)> {
        match self {
            Self::Integer { bits, lowest } => {
                Some((lowest.into(), i32::from(lowest) + (1 << bits) - 1))
            }
            Self::Iq4 | Self::Fp4 => Some((self.table()[0].into(), self.table()[15].into())),
            Self::Fp8 | Self::Rotated => None,
        }
    }

    /// Encodes each level in [`Levels::bits`] bits, as its index among the levels, or as its raw
    /// bits for `Fp8` and `Rotated`.
    pub fn codes(self, levels: &[i8; GROUP]) -> [u8; GROUP] {
        let place = |level| self.table()[..15].iter().map(|&own| u8::from(own < level)).sum();
        match self {
            Self::Integer { lowest, .. } => levels.map(|level| level.wrapping_sub(lowest) as u8),
            Self::Iq4 | Self::Fp4 => levels.map(place),
            Self::Fp8 | Self::Rotated => levels.map(i8::cast_unsigned),
        }
    }

    /// The reverse of [`Levels::codes`].
    pub fn of_codes(self, codes: &[u8; GROUP]) -> [i8; GROUP] {
        match self {
            Self::Integer { lowest, .. } => codes.map(|code| lowest.wrapping_add_unsigned(code)),
            Self::Iq4 | Self::Fp4 => codes.map(|code| self.table()[usize::from(code)]),
            Self::Fp8 | Self::Rotated => codes.map(u8::cast_signed),
        }
    }

    fn union(self, other: Self) -> Option<Self> {
        if self == other {
            return Some(self);
        }
        let (own, others) = (self.ends()?, other.ends()?);
        let (lowest, highest) = (own.0.min(others.0), own.1.max(others.1));
        let bits = (2..=6).find(|bits| highest - lowest < 1 << bits);
        Some(bits.map_or(Self::signed(8), |bits| Self::Integer { bits, lowest: lowest as i8 }))
    }
}

impl Coding {
    /// The CPU's int8 format. Activations are rotated too, and like the weights have one scale for
    /// every 128 values. So a kernel sums 128 products as integers before it has to scale the sum.
    pub const ROTATED: Self = Self { span: 4, ..Self::of(Levels::Rotated) };

    /// A coding with an `f16` scale for each group, and no offsets or steps.
    pub const fn of(levels: Levels) -> Self {
        Self { levels, offsets: Offsets::Zero, steps: Steps::Ones, span: 1, wide: false }
    }

    /// The smallest coding that holds the groups of both, if there is one.
    pub fn union(self, other: Self) -> Option<Self> {
        let (offsets, steps) = (self.offsets.max(other.offsets), self.steps.max(other.steps));
        let has_other_offsets = [self.offsets, other.offsets].contains(&Offsets::Any);
        if offsets == Offsets::ZeroPoints && (has_other_offsets || steps != Steps::Ones) {
            return None;
        }
        let shared =
            |&span: &usize| self.span.is_multiple_of(span) && other.span.is_multiple_of(span);
        Some(Self {
            levels: self.levels.union(other.levels)?,
            offsets,
            steps,
            span: (1..=self.span).rfind(shared)?,
            wide: self.wide || other.wide,
        })
    }

    /// How many factors a span stores: 1 for just a scale, or 2 with an offset.
    pub fn factors(self) -> usize {
        if self.offsets == Offsets::Zero { 1 } else { 2 }
    }

    pub fn factor_bytes(self) -> usize {
        if self.wide { 4 } else { 2 }
    }

    /// The bytes of one group's steps.
    pub fn step_bytes(self) -> usize {
        self.steps as usize * self.factors()
    }

    /// The bytes of the scales, offsets and steps of a row's first `groups` groups.
    pub fn scaling_bytes(self, groups: usize) -> usize {
        groups.div_ceil(self.span) * self.factors() * self.factor_bytes()
            + groups * self.step_bytes()
    }

    pub fn row_bytes(self, columns: usize) -> usize {
        let groups = columns.div_ceil(GROUP);
        groups * GROUP * self.levels.bits() / 8 + self.scaling_bytes(groups)
    }

    /// The values that are stored: the scale, and the offset or its zero point.
    pub fn kept_factors(self, group: &Group) -> [f32; 2] {
        match self.offsets {
            Offsets::ZeroPoints if group.scale == 0.0 => [0.0; 2],
            Offsets::ZeroPoints => [group.scale, (-group.offset / group.scale).round()],
            _ => [group.scale, group.offset],
        }
    }

    /// Dequantises a group. This is the definition that every device is tested against.
    pub fn widen(self, group: &Group) -> [f32; GROUP] {
        let mut weights = match self.levels {
            Levels::Fp8 => group.levels.map(|bits| FP8_VALUES[usize::from(bits as u8)]),
            _ => group.levels.map(f32::from),
        };
        for (half, steps) in weights.chunks_mut(GROUP / 2).zip(group.steps) {
            let (scale, offset) =
                (group.scale * f32::from(steps[0]), group.offset * f32::from(steps[1]));
            half.iter_mut().for_each(|level| *level = scale * *level + offset);
        }
        if self.levels == Levels::Rotated { rotate_back(&weights) } else { weights }
    }

    pub fn name(self) -> String {
        match self.levels {
            Levels::Fp8 => "FP8".into(),
            Levels::Fp4 => "MXFP4".into(),
            levels => format!("int{}", levels.bits()),
        }
    }
}

pub static FP8_VALUES: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| {
        let (exponent, fraction) = (byte as i32 >> 3 & 15, (byte & 7) as f32 / 8.0);
        let magnitude = match exponent {
            0 => fraction * 2f32.powi(-6),
            _ if byte & 127 == 127 => f32::NAN,
            _ => (1.0 + fraction) * 2f32.powi(exponent - 7),
        };
        if byte < 128 { magnitude } else { -magnitude }
    })
});
