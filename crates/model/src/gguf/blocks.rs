//! Decodes GGUF's quantised types. Each stores a row as blocks, in which a group of weights has
//! small integer codes, a scale and an offset.

use half::f16;

use super::grids;
use crate::tensor::coding::{Coding, GROUP, Group, IQ4_LEVELS, Levels, Offsets, Steps};

#[derive(Clone, Copy)]
pub struct BlockType {
    /// One GGUF block is one span of this coding.
    pub coding: Coding,
    pub bytes: usize,
    /// Fills a span's groups from `bytes` bytes.
    pub read: Read,
}

type Read = fn(&[u8], &mut [Group]);

/// This type's scale is an `f16` divided by two, which an `f16` cannot always represent.
const IQ3_XXS: u32 = 18;

impl BlockType {
    pub fn of(type_id: u32) -> Option<Self> {
        let (signed, unsigned) = (Levels::signed, Levels::unsigned);
        let (levels, steps, bytes, read): (_, _, _, Read) = match type_id {
            2 => (signed(4), Steps::Ones, 18, q4_0),
            3 => (unsigned(4), Steps::Ones, 20, q4_1),
            6 => (signed(5), Steps::Ones, 22, q5_0),
            7 => (unsigned(5), Steps::Ones, 24, q5_1),
            8 => (signed(8), Steps::Ones, 34, q8_0),
            10 => (unsigned(2), Steps::OfHalves, 84, q2_k),
            11 => (signed(3), Steps::OfHalves, 110, q3_k),
            12 => (unsigned(4), Steps::OfGroups, 144, q4_k),
            13 => (unsigned(5), Steps::OfGroups, 176, q5_k),
            14 => (signed(6), Steps::OfHalves, 210, q6_k),
            IQ3_XXS => (signed(6), Steps::OfGroups, 98, iq3_xxs),
            20 => (Levels::Iq4, Steps::Ones, 18, iq4_nl),
            21 => (signed(5), Steps::OfGroups, 110, iq3_s),
            23 => (Levels::Iq4, Steps::OfGroups, 136, iq4_xs),
            39 => (Levels::Fp4, Steps::Ones, 17, mxfp4),
            _ => return None,
        };
        let offsets = if levels == unsigned(levels.bits()) { Offsets::Any } else { Offsets::Zero };
        let span = if steps == Steps::Ones { 1 } else { 8 };
        let wide = type_id == IQ3_XXS;
        Some(Self { coding: Coding { levels, offsets, steps, span, wide }, bytes, read })
    }

    pub fn weights(self) -> usize {
        self.coding.span * GROUP
    }
}

/// The name of an unsupported type, and a supported one of similar size.
pub fn unread_type(type_id: u32) -> (String, &'static str) {
    let (name, instead) = match type_id {
        16 => ("IQ2_XXS", "Q2_K"),
        17 => ("IQ2_XS", "Q2_K"),
        19 => ("IQ1_S", "Q2_K"),
        22 => ("IQ2_S", "Q2_K"),
        29 => ("IQ1_M", "Q2_K"),
        34 => ("TQ1_0", "Q2_K"),
        35 => ("TQ2_0", "Q2_K"),
        40 => ("NVFP4", "Q4_K_M"),
        _ => return (format!("the type {type_id}"), "Q8_0"),
    };
    (name.into(), instead)
}

/// Fills a block's groups. `steps` takes the index of a half group within the block, and `level`
/// the index of a weight.
#[inline(always)]
fn fill(
    out: &mut [Group],
    (scale, offset): (f32, f32),
    steps: impl Fn(usize) -> [i32; 2],
    level: impl Fn(usize) -> i32,
) {
    for (index, group) in out.iter_mut().enumerate() {
        let steps = [0, 1].map(|half| steps(2 * index + half).map(|step| step as i8));
        let levels = std::array::from_fn(|at| level(index * GROUP + at) as i8);
        *group = Group { levels, scale, offset, steps };
    }
}

/// Fills a block that has one group and no sub-scales.
#[inline(always)]
fn fill_one(out: &mut [Group], factors: (f32, f32), level: impl Fn(usize) -> i32) {
    fill(&mut out[..1], factors, |_| [1; 2], level);
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// Extracts a `BITS`-bit field. The fields are packed in runs of `RUN` bytes: the lowest bits of a
/// run's bytes hold its first `RUN` fields, the next bits the next `RUN`, and so on.
#[inline(always)]
fn field<const BITS: usize, const RUN: usize>(bytes: &[u8], index: usize) -> i32 {
    let (run, within) = (index / (RUN * 8 / BITS), index % (RUN * 8 / BITS));
    i32::from(bytes[run * RUN + within % RUN] >> (within / RUN * BITS)) & ((1 << BITS) - 1)
}

fn five_bits(bytes: &[u8], at: usize) -> i32 {
    field::<1, 1>(bytes, at) << 4 | field::<4, 16>(&bytes[4..], at)
}

fn q4_0(block: &[u8], out: &mut [Group]) {
    fill_one(out, (half_at(block, 0), 0.0), |at| field::<4, 16>(&block[2..18], at) - 8);
}

fn q4_1(block: &[u8], out: &mut [Group]) {
    fill_one(out, (half_at(block, 0), half_at(block, 2)), |at| field::<4, 16>(&block[4..20], at));
}

fn q5_0(block: &[u8], out: &mut [Group]) {
    fill_one(out, (half_at(block, 0), 0.0), |at| five_bits(&block[2..22], at) - 16);
}

fn q5_1(block: &[u8], out: &mut [Group]) {
    fill_one(out, (half_at(block, 0), half_at(block, 2)), |at| five_bits(&block[4..24], at));
}

fn q8_0(block: &[u8], out: &mut [Group]) {
    fill_one(out, (half_at(block, 0), 0.0), |at| block[2..34][at].cast_signed().into());
}

fn q2_k(block: &[u8], out: &mut [Group]) {
    let steps = |half: usize| [block[half] & 15, block[half] >> 4].map(i32::from);
    let level = |at| field::<2, 32>(&block[16..], at);
    fill(out, (half_at(block, 80), -half_at(block, 82)), steps, level);
}

fn q3_k(block: &[u8], out: &mut [Group]) {
    let step = |half| field::<2, 4>(&block[104..], half) << 4 | field::<4, 8>(&block[96..], half);
    let level = |at| (field::<1, 32>(block, at) << 2 | field::<2, 32>(&block[32..], at)) - 4;
    fill(out, (half_at(block, 108), 0.0), |half| [step(half) - 32, 1], level);
}

/// Q4_K and Q5_K have eight 6-bit sub-scales and eight 6-bit sub-offsets. For the last four of
/// each, the top two bits are stored in the bytes of the first four.
#[inline(always)]
fn fill_with_six_bit_steps(block: &[u8], out: &mut [Group], level: impl Fn(usize) -> i32) {
    let step = |index: usize, which: usize| {
        let own = block[4 + 4 * which + index % 4];
        let low = block[12 + index % 4] >> (4 * which) & 15;
        i32::from(if index < 4 { own & 63 } else { own >> 6 << 4 | low })
    };
    let steps = |half| [0, 1].map(|which| step(half / 2, which));
    fill(out, (half_at(block, 0), -half_at(block, 2)), steps, level);
}

fn q4_k(block: &[u8], out: &mut [Group]) {
    fill_with_six_bit_steps(block, out, |at| field::<4, 32>(&block[16..], at));
}

fn q5_k(block: &[u8], out: &mut [Group]) {
    let level = |at| field::<1, 32>(&block[16..], at) << 4 | field::<4, 32>(&block[48..], at);
    fill_with_six_bit_steps(block, out, level);
}

fn q6_k(block: &[u8], out: &mut [Group]) {
    let steps = |half: usize| [block[192 + half].cast_signed().into(), 1];
    let level = |at| (field::<2, 32>(&block[128..], at) << 4 | field::<4, 64>(block, at)) - 32;
    fill(out, (half_at(block, 208), 0.0), steps, level);
}

/// Every eight weights have seven sign bits, and the eighth sign makes the number of negatives
/// even. A group's four sets of signs and its sub-scale share one word.
fn iq3_xxs(block: &[u8], out: &mut [Group]) {
    let word =
        |group: usize| u32::from_le_bytes(std::array::from_fn(|at| block[66 + 4 * group + at]));
    let level = |at: usize| {
        let seven = word(at / GROUP) >> (at % GROUP / 8 * 7) & 127;
        let signs = seven | (seven.count_ones() & 1) << 7;
        let size = [2, 6, 10, 14, 18, 22, 26, 31]
            [grids::digit(grids::IQ3_XXS[usize::from(block[2 + at / 4])], at % 4)];
        if signs >> (at % 8) & 1 == 0 { size } else { -size }
    };
    let steps = |half| [2 * (word(half / 2) >> 28) as i32 + 1, 1];
    fill(out, (half_at(block, 0) / 2.0, 0.0), steps, level);
}

fn iq3_s(block: &[u8], out: &mut [Group]) {
    let level = |at: usize| {
        let point = field::<1, 1>(&block[66..], at / 4) << 8 | i32::from(block[2 + at / 4]);
        let size = 2 * grids::digit(grids::IQ3_S[point as usize], at % 4) as i32 + 1;
        if field::<1, 1>(&block[74..], at) == 0 { size } else { -size }
    };
    let steps = |half| [2 * field::<4, 1>(&block[106..], half / 2) + 1, 1];
    fill(out, (half_at(block, 0), 0.0), steps, level);
}

fn iq4_level(bytes: &[u8], at: usize) -> i32 {
    IQ4_LEVELS[field::<4, 16>(bytes, at) as usize].into()
}

fn iq4_nl(block: &[u8], out: &mut [Group]) {
    fill_one(out, (half_at(block, 0), 0.0), |at| iq4_level(&block[2..], at));
}

fn iq4_xs(block: &[u8], out: &mut [Group]) {
    let step = |index| field::<2, 1>(&block[2..], index) << 4 | field::<4, 1>(&block[4..], index);
    let steps = |half| [step(half / 2) - 32, 1];
    fill(out, (half_at(block, 0), 0.0), steps, |at| iq4_level(&block[8..], at));
}

fn mxfp4(block: &[u8], out: &mut [Group]) {
    out[0] = Group::of_mxfp4(block[0], |at| field::<4, 16>(&block[1..17], at) as u8);
}
