//! Writes weights in the order in which the tensor cores read them. `kernels/weights.cuh`
//! describes the layout.

use anyhow::Result;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use wingbeat_model::coding::{Coding, Group, Levels};
use wingbeat_model::{Dtype, Linear};

use super::record::{Record, STEP_INPUTS, TILE_OUTPUTS, place};

/// The numbers are those of `FormatName` in `kernels/embed.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightFormat {
    /// The 16-bit type itself.
    Plain = 0,
    /// Levels that take a byte.
    Bytes = 1,
    /// Integers of up to 6 bits.
    Planes = 2,
}

impl WeightFormat {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Bytes, Self::Planes];

    pub fn of(coding: Option<Coding>) -> Self {
        match coding.map(|coding| coding.levels) {
            None => Self::Plain,
            Some(Levels::Integer { bits: ..8, .. }) => Self::Planes,
            Some(_) => Self::Bytes,
        }
    }
}

/// What the choice of a matmul kernel knows of a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Dimensions {
    pub format: WeightFormat,
    pub record_bytes: usize,
    pub blocks: usize,
    /// These two count within one block of the matrix, such as one expert.
    pub tiles: usize,
    pub steps: usize,
}

/// How one matrix is packed.
#[derive(Clone, Copy)]
pub struct Packing<'a> {
    pub linear: &'a Linear,
    pub coding: Option<Coding>,
    pub dtype: Dtype,
}

impl<'a> Packing<'a> {
    pub fn new(linear: &'a Linear, dtype: Dtype) -> Self {
        Self { linear, coding: linear.coded().map(|coded| coded.coding), dtype }
    }

    pub fn dimensions(&self) -> Dimensions {
        Dimensions {
            format: WeightFormat::of(self.coding),
            record_bytes: self.record_bytes(),
            blocks: self.linear.blocks.len(),
            tiles: self.tiles(),
            steps: self.steps(),
        }
    }

    fn record_bytes(&self) -> usize {
        self.coding.map_or(2 * TILE_OUTPUTS * STEP_INPUTS, |coding| Record(coding).bytes())
    }

    /// The number of tiles in one block of the matrix.
    fn tiles(&self) -> usize {
        self.linear.blocks[0].rows.div_ceil(TILE_OUTPUTS)
    }

    fn steps(&self) -> usize {
        self.linear.inputs().div_ceil(STEP_INPUTS)
    }

    pub fn tile_bytes(&self) -> usize {
        self.steps() * self.record_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.linear.blocks.len() * self.tiles() * self.tile_bytes()
    }

    /// A gated matrix has two parts, whose rows are interleaved: each gate row, and then its up row.
    fn parts(&self) -> usize {
        if self.linear.gated { 2 } else { 1 }
    }

    pub fn bias(&self) -> Option<Vec<f32>> {
        let (bias, outputs) = (self.linear.bias.as_ref()?, self.linear.outputs());
        let (rows, padded) = (self.linear.blocks[0].rows, self.tiles() * TILE_OUTPUTS);
        let mut packed = vec![0.0; self.linear.blocks.len() * padded];
        for (bias, packed) in bias.chunks(rows).zip(packed.chunks_mut(padded)) {
            for (row, &value) in bias.iter().enumerate() {
                packed[row % outputs * self.parts() + row / outputs] = value;
            }
        }
        Some(packed)
    }

    /// Fills `out` with tiles from `first` on, counting through all blocks.
    pub fn write_tiles(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let (inputs, outputs) = (self.linear.inputs(), self.linear.outputs());
        let run = TILE_OUTPUTS / self.parts();
        let (mut values, mut groups) = (Vec::new(), Vec::new());
        out.fill(0);
        for (index, out) in (first..).zip(out.chunks_mut(self.tile_bytes())) {
            let (block, start) =
                (&self.linear.blocks[index / self.tiles()], index % self.tiles() * run);
            let count = run.min(outputs - start);
            for part in 0..self.parts() {
                let rows = part * outputs + start..part * outputs + start + count;
                let places = (part..).step_by(self.parts());
                if let Some(coding) = self.coding {
                    groups.resize(count * block.groups_per_row(), Group::default());
                    block.read_groups(rows, &mut groups)?;
                    for (output, row) in places.zip(groups.chunks(block.groups_per_row())) {
                        for (record, halves) in
                            out.chunks_mut(self.record_bytes()).zip(row.chunks(2))
                        {
                            Record(coding).write(record, output, halves);
                        }
                    }
                } else {
                    values.resize(count * inputs, 0.0);
                    block.read(rows, &mut values)?;
                    for (output, row) in places.zip(values.chunks(inputs)) {
                        for (record, step) in
                            out.chunks_mut(self.record_bytes()).zip(row.chunks(STEP_INPUTS))
                        {
                            self.write_plain(record, output, step);
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Writes one output's part of a record.
    fn write_plain(&self, record: &mut [u8], output: usize, values: &[f32]) {
        let mut bits = [0; STEP_INPUTS];
        narrow(self.dtype, values, &mut bits[..values.len()]);
        for (pair, both) in bits.as_chunks::<2>().0.iter().enumerate() {
            let (lane, register) = place(output, pair % 16);
            let at = 512 * (pair / 16 * 2 + register / 4) + 16 * lane + 4 * (register % 4);
            record[at..at + 4].copy_from_slice(bytemuck::cast_slice(both));
        }
    }
}

pub fn narrow(dtype: Dtype, values: &[f32], bits: &mut [u16]) {
    match dtype {
        Dtype::F16 => bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values),
        _ => bits.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(values),
    }
}
