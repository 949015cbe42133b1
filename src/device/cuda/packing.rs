//! Writes weights in the order in which the tensor cores read them. `kernels/weights.cuh`
//! describes the layout.

use anyhow::Result;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use crate::model::{Dtype, Linear};

pub const TILE_OUTPUTS: usize = 16;
/// Also the group of weights that share a scale.
pub const STEP_INPUTS: usize = 64;

/// The numbers are those of `FormatName` in `kernels/embed.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightFormat {
    /// The 16-bit type itself.
    Plain = 0,
    Int8 = 1,
    Int4 = 2,
}

impl WeightFormat {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Int8, Self::Int4];

    pub fn record_bytes(self) -> usize {
        let scales = if self == Self::Plain { 0 } else { 4 * TILE_OUTPUTS };
        self.code_bytes() + scales
    }

    fn code_bytes(self) -> usize {
        let bits = match self {
            Self::Plain => 16,
            Self::Int8 => 8,
            Self::Int4 => 4,
        };
        TILE_OUTPUTS * STEP_INPUTS * bits / 8
    }
}

/// What the choice of a matmul kernel knows of a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Dimensions {
    pub format: WeightFormat,
    pub blocks: usize,
    /// Both are of one block.
    pub tiles: usize,
    pub steps: usize,
}

/// How one matrix is packed.
#[derive(Clone, Copy)]
pub struct Packing<'a> {
    pub linear: &'a Linear,
    pub format: WeightFormat,
    pub dtype: Dtype,
}

impl Packing<'_> {
    pub fn dimensions(&self) -> Dimensions {
        let blocks = self.linear.blocks.len();
        Dimensions { format: self.format, blocks, tiles: self.tiles(), steps: self.steps() }
    }

    /// Of one block.
    fn tiles(&self) -> usize {
        self.linear.blocks[0].rows.div_ceil(TILE_OUTPUTS)
    }

    fn steps(&self) -> usize {
        self.linear.inputs().div_ceil(STEP_INPUTS)
    }

    pub fn tile_bytes(&self) -> usize {
        self.steps() * self.format.record_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.linear.blocks.len() * self.tiles() * self.tile_bytes()
    }

    /// A gate and its up row become neighbours.
    fn parts(&self) -> usize {
        if self.linear.gated { 2 } else { 1 }
    }

    pub fn bias(&self) -> Option<Vec<f32>> {
        let (bias, outputs) = (self.linear.bias.as_ref()?, self.linear.outputs());
        let mut packed = vec![0.0; self.tiles() * TILE_OUTPUTS];
        for (row, &value) in bias.iter().enumerate() {
            packed[row % outputs * self.parts() + row / outputs] = value;
        }
        Some(packed)
    }

    /// Fills `out` with tiles from `first` on, counting through all blocks.
    pub fn write_tiles(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let (inputs, outputs) = (self.linear.inputs(), self.linear.outputs());
        let run = TILE_OUTPUTS / self.parts();
        let mut values = vec![0.0; run * inputs];
        out.fill(0);
        for (index, out) in (first..).zip(out.chunks_mut(self.tile_bytes())) {
            let (block, start) = (index / self.tiles(), index % self.tiles() * run);
            let rows = run.min(outputs - start);
            for part in 0..self.parts() {
                let (start, values) = (part * outputs + start, &mut values[..rows * inputs]);
                self.linear.blocks[block].read(start..start + rows, values)?;
                for (row, values) in values.chunks(inputs).enumerate() {
                    let records = out.chunks_mut(self.format.record_bytes());
                    for (record, group) in records.zip(values.chunks(STEP_INPUTS)) {
                        self.write_group(record, row * self.parts() + part, group);
                    }
                }
            }
        }
        Ok(())
    }

    /// One output's share of a record.
    fn write_group(&self, record: &mut [u8], output: usize, group: &[f32]) {
        let mut codes = [0; STEP_INPUTS];
        let scales = match self.format {
            WeightFormat::Plain => {
                narrow(self.dtype, group, &mut codes[..group.len()]);
                None
            }
            WeightFormat::Int8 => Some(round_to_int8(group, &mut codes).to_bits()),
            WeightFormat::Int4 => Some(round_to_int4(self.dtype, group, &mut codes)),
        };
        if let Some(scales) = scales {
            let at = self.format.code_bytes() + 4 * output;
            record[at..at + 4].copy_from_slice(&scales.to_le_bytes());
        }
        for (pair, &[low, high]) in codes.as_chunks().0.iter().enumerate() {
            let (half, lane) = (pair / 16, output / 2 * 4 + pair / 4 % 4);
            let (mma, register) = (pair % 4 / 2, pair % 2 * 2 + output % 2);
            match self.format {
                WeightFormat::Plain => {
                    let at = 512 * (2 * half + mma) + 16 * lane + 4 * register;
                    let both = u32::from(low) | u32::from(high) << 16;
                    record[at..at + 4].copy_from_slice(&both.to_le_bytes());
                }
                WeightFormat::Int8 => {
                    let at = 512 * half + 16 * lane + 8 * mma + 2 * register;
                    record[at..at + 2].copy_from_slice(&[low as u8, high as u8]);
                }
                WeightFormat::Int4 => {
                    let at = 256 * half + 8 * lane + 4 * mma + register / 2;
                    record[at] |= (low as u8) << (register % 2 * 4);
                    record[at + 2] |= (high as u8) << (register % 2 * 4);
                }
            }
        }
    }
}

pub fn narrow(dtype: Dtype, values: &[f32], bits: &mut [u16]) {
    match dtype {
        Dtype::F16 => bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values),
        _ => bits.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(values),
    }
}

fn widen(dtype: Dtype, bits: u16) -> f32 {
    if dtype == Dtype::F16 { f16::from_bits(bits).into() } else { bf16::from_bits(bits).into() }
}

/// The nearest of the codes from 0 to `last`. NaN gives 0.
fn nearest(x: f32, last: f32) -> u16 {
    (x + 0.5).clamp(0.0, last) as u16
}

/// Returns the scale. The codes reach further below zero than above, so the extreme goes there.
fn round_to_int8(group: &[f32], codes: &mut [u16]) -> f32 {
    let (low, high) = range(group);
    let scale = if -low >= high { low } else { high } / -128.0;
    let inverse = scale.recip();
    codes.iter_mut().zip(group).for_each(|(code, x)| *code = nearest(x * inverse + 128.0, 255.0));
    scale
}

/// Returns the scale and the offset as a pair of 16-bit numbers. They start as the group's range
/// and are then fitted by least squares, which gives up the outliers for finer steps.
fn round_to_int4(dtype: Dtype, group: &[f32], codes: &mut [u16]) -> u32 {
    const FITS: usize = 3;
    let codes = &mut codes[..group.len()];
    let assign = |codes: &mut [u16], scale: f32, offset: f32| {
        let inverse = scale.recip();
        codes
            .iter_mut()
            .zip(group)
            .for_each(|(code, x)| *code = nearest((x - offset) * inverse, 15.0));
    };
    let (low, high) = range(group);
    let (mut scale, mut offset) = ((high - low) / 15.0, low);
    let (count, total) = (group.len() as f32, group.iter().sum::<f32>());
    for _ in 0..FITS {
        assign(codes, scale, offset);
        let sum = codes.iter().sum::<u16>() as f32;
        let squares = codes.iter().map(|code| code * code).sum::<u16>() as f32;
        let overlap: f32 = codes.iter().zip(group).map(|(&code, x)| f32::from(code) * x).sum();
        let spread = count * squares - sum * sum;
        if spread > 0.0 {
            scale = (count * overlap - sum * total) / spread;
            offset = (total - scale * sum) / count;
        }
    }
    let mut bits = [0; 2];
    narrow(dtype, &[scale, offset], &mut bits);
    assign(codes, widen(dtype, bits[0]), widen(dtype, bits[1]));
    u32::from(bits[0]) | u32::from(bits[1]) << 16
}

fn range(group: &[f32]) -> (f32, f32) {
    group.iter().fold((group[0], group[0]), |(low, high), &x| (low.min(x), high.max(x)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The root mean square of the error in bell-shaped weights whose deviation is 1.
    fn error(round_trip: impl Fn(&[f32], &mut [u16]) -> (f32, f32)) -> f32 {
        let mut random = fastrand::Rng::with_seed(1);
        let weights: Vec<f32> =
            (0..6400).map(|_| (0..12).map(|_| random.f32()).sum::<f32>() - 6.0).collect();
        let mut squares = 0.0;
        for group in weights.chunks(STEP_INPUTS) {
            let mut codes = [0; STEP_INPUTS];
            let (scale, offset) = round_trip(group, &mut codes);
            for (&code, x) in codes.iter().zip(group) {
                squares += (f32::from(code) * scale + offset - x).powi(2);
            }
        }
        (squares / weights.len() as f32).sqrt()
    }

    #[test]
    fn rounding_errs_less_than_even_steps_over_the_range() {
        let int8 = error(|group, codes| {
            let scale = round_to_int8(group, codes);
            (scale, -128.0 * scale)
        });
        assert!(int8 < 0.006, "{int8}");
        for dtype in [Dtype::Bf16, Dtype::F16] {
            let int4 = error(|group, codes| {
                let pair = round_to_int4(dtype, group, codes);
                (widen(dtype, pair as u16), widen(dtype, (pair >> 16) as u16))
            });
            assert!(int4 < 0.086, "{int4}");
        }
    }

    #[test]
    fn a_constant_group_keeps_its_value() {
        for value in [0.0, -1.5, 3.0] {
            let mut codes = [0; STEP_INPUTS];
            let scale = round_to_int8(&[value; 5], &mut codes);
            assert_eq!((f32::from(codes[4]) - 128.0) * scale, value);
            let pair = round_to_int4(Dtype::F16, &[value; 5], &mut codes);
            assert_eq!(
                [pair as u16, (pair >> 16) as u16].map(|x| widen(Dtype::F16, x)),
                [0.0, value]
            );
        }
    }
}
