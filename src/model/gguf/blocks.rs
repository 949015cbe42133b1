//! GGUF's quantised types. Each stores a row as blocks, in which a group of weights has small whole
//! codes, a scale and an offset.

use half::f16;

#[derive(Clone, Copy)]
pub struct BlockType {
    pub weights: usize,
    pub bytes: usize,
    /// Fills `weights` values from `bytes` bytes.
    pub widen: Widen,
}

type Widen = fn(&[u8], &mut [f32]);

/// The values that the four bits of an IQ4 code stand for.
const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

impl BlockType {
    pub fn of(type_id: u32) -> Option<Self> {
        let (weights, bytes, widen): (_, _, Widen) = match type_id {
            2 => (32, 18, q4_0),
            3 => (32, 20, q4_1),
            6 => (32, 22, q5_0),
            7 => (32, 24, q5_1),
            8 => (32, 34, q8_0),
            10 => (256, 84, q2_k),
            11 => (256, 110, q3_k),
            12 => (256, 144, q4_k),
            13 => (256, 176, q5_k),
            14 => (256, 210, q6_k),
            20 => (32, 18, iq4_nl),
            23 => (256, 136, iq4_xs),
            _ => return None,
        };
        Some(Self { weights, bytes, widen })
    }
}

/// The name of a type that is not read, and one of about its size that is.
pub fn unread_type(type_id: u32) -> (String, &'static str) {
    let (name, instead) = match type_id {
        16 => ("IQ2_XXS", "Q2_K"),
        17 => ("IQ2_XS", "Q2_K"),
        18 => ("IQ3_XXS", "Q3_K_S"),
        19 => ("IQ1_S", "Q2_K"),
        21 => ("IQ3_S", "Q3_K_M"),
        22 => ("IQ2_S", "Q2_K"),
        29 => ("IQ1_M", "Q2_K"),
        34 => ("TQ1_0", "Q2_K"),
        35 => ("TQ2_0", "Q2_K"),
        39 => ("MXFP4", "Q4_K_M"),
        40 => ("NVFP4", "Q4_K_M"),
        _ => return (format!("the type {type_id}"), "Q8_0"),
    };
    (name.into(), instead)
}

/// `group` gives a group's scale and offset, and `code` the code at an index within the block.
#[inline(always)]
fn fill<const GROUP: usize>(
    out: &mut [f32],
    group: impl Fn(usize) -> (f32, f32),
    code: impl Fn(usize) -> i32,
) {
    for (index, out) in out.chunks_exact_mut(GROUP).enumerate() {
        let (scale, offset) = group(index);
        for (at, value) in (index * GROUP..).zip(out) {
            *value = scale * code(at) as f32 + offset;
        }
    }
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// Fields of `BITS` bits lie in runs of `RUN` bytes. The lowest bits of a run's bytes hold its first
/// `RUN` fields, the next bits the next ones, and so on.
#[inline(always)]
fn field<const BITS: usize, const RUN: usize>(bytes: &[u8], index: usize) -> i32 {
    let (run, within) = (index / (RUN * 8 / BITS), index % (RUN * 8 / BITS));
    i32::from(bytes[run * RUN + within % RUN] >> (within / RUN * BITS)) & ((1 << BITS) - 1)
}

fn five_bits(bytes: &[u8], at: usize) -> i32 {
    field::<1, 1>(bytes, at) << 4 | field::<4, 16>(&bytes[4..], at)
}

fn q4_0(block: &[u8], out: &mut [f32]) {
    fill::<32>(out, |_| (half_at(block, 0), 0.0), |at| field::<4, 16>(&block[2..], at) - 8);
}

fn q4_1(block: &[u8], out: &mut [f32]) {
    let group = |_| (half_at(block, 0), half_at(block, 2));
    fill::<32>(out, group, |at| field::<4, 16>(&block[4..], at));
}

fn q5_0(block: &[u8], out: &mut [f32]) {
    fill::<32>(out, |_| (half_at(block, 0), 0.0), |at| five_bits(&block[2..], at) - 16);
}

fn q5_1(block: &[u8], out: &mut [f32]) {
    fill::<32>(out, |_| (half_at(block, 0), half_at(block, 2)), |at| five_bits(&block[4..], at));
}

fn q8_0(block: &[u8], out: &mut [f32]) {
    fill::<32>(out, |_| (half_at(block, 0), 0.0), |at| block[2 + at].cast_signed().into());
}

fn q2_k(block: &[u8], out: &mut [f32]) {
    let (scale, offset) = (half_at(block, 80), -half_at(block, 82));
    let group = |index: usize| {
        (scale * f32::from(block[index] & 15), offset * f32::from(block[index] >> 4))
    };
    fill::<16>(out, group, |at| field::<2, 32>(&block[16..], at));
}

fn q3_k(block: &[u8], out: &mut [f32]) {
    let steps =
        |index| field::<2, 4>(&block[104..], index) << 4 | field::<4, 8>(&block[96..], index);
    let group = |index| (half_at(block, 108) * (steps(index) - 32) as f32, 0.0);
    fill::<16>(out, group, |at| {
        (field::<1, 32>(block, at) << 2 | field::<2, 32>(&block[32..], at)) - 4
    });
}

/// Q4_K and Q5_K keep six bits for each of eight scales, and as many for each offset. The last four
/// of each borrow their top two bits from the bytes of the first four.
fn six_bit_group(block: &[u8], index: usize) -> (f32, f32) {
    let steps = |which: usize| {
        let own = block[4 + 4 * which + index % 4];
        let low = block[12 + index % 4] >> (4 * which) & 15;
        f32::from(if index < 4 { own & 63 } else { own >> 6 << 4 | low })
    };
    (half_at(block, 0) * steps(0), -half_at(block, 2) * steps(1))
}

fn q4_k(block: &[u8], out: &mut [f32]) {
    fill::<32>(out, |index| six_bit_group(block, index), |at| field::<4, 32>(&block[16..], at));
}

fn q5_k(block: &[u8], out: &mut [f32]) {
    let code = |at| field::<1, 32>(&block[16..], at) << 4 | field::<4, 32>(&block[48..], at);
    fill::<32>(out, |index| six_bit_group(block, index), code);
}

fn q6_k(block: &[u8], out: &mut [f32]) {
    let group =
        |index: usize| (half_at(block, 208) * f32::from(block[192 + index].cast_signed()), 0.0);
    fill::<16>(out, group, |at| {
        (field::<2, 32>(&block[128..], at) << 4 | field::<4, 64>(block, at)) - 32
    });
}

fn iq4_code(bytes: &[u8], at: usize) -> i32 {
    IQ4_LEVELS[field::<4, 16>(bytes, at) as usize].into()
}

fn iq4_nl(block: &[u8], out: &mut [f32]) {
    fill::<32>(out, |_| (half_at(block, 0), 0.0), |at| iq4_code(&block[2..], at));
}

fn iq4_xs(block: &[u8], out: &mut [f32]) {
    let steps = |index| field::<2, 1>(&block[2..], index) << 4 | field::<4, 1>(&block[4..], index);
    let group = |index| (half_at(block, 0) * (steps(index) - 32) as f32, 0.0);
    fill::<32>(out, group, |at| iq4_code(&block[8..], at));
}
