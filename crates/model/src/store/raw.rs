//! Row-major arrays in a file. They are read with `pread` and not mapped, so the file's pages stay
//! out of the process's memory. No file stays open, since a checkpoint may have thousands.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use crate::checkpoint::watch::WatchedFile;
use crate::tensor::coding::FP8_VALUES;
use crate::{Dtype, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Float(Dtype),
    /// FP8 E4M3: four exponent bits and three fraction bits, with no infinities.
    Fp8,
    I8,
    U8,
    I32,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.bytes(),
            Self::Fp8 | Self::I8 | Self::U8 => 1,
            Self::I32 => 4,
        }
    }
}

#[derive(Clone)]
pub struct Matrix {
    pub source: Arc<WatchedFile>,
    pub start: u64,
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    pub fn tensor(&self) -> Tensor {
        tensor(self.source.clone(), self.start, self.element, self.rows, self.columns)
    }

    pub fn bytes(&self) -> Result<Vec<u8>> {
        self.bytes_of(0..self.rows)
    }

    pub fn bytes_of(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let row_bytes = self.columns * self.element.bytes();
        let (mut bytes, start) =
            (vec![0; rows.len() * row_bytes], self.start + (rows.start * row_bytes) as u64);
        let unreadable = || format!("cannot read {}", self.source.path().display());
        self.source.read(|file| file.read_exact_at(&mut bytes, start).with_context(unreadable))?;
        Ok(bytes)
    }
}

pub fn tensor(
    source: Arc<WatchedFile>,
    start: u64,
    element: Element,
    rows: usize,
    columns: usize,
) -> Tensor {
    Tensor::new(rows, columns, move |rows, out| {
        let offset = start + (rows.start * columns * element.bytes()) as u64;
        let unreadable = || format!("cannot read {}", source.path().display());
        source.read(|file| read(file, offset, element, out).with_context(unreadable))
    })
}

fn read(file: &File, offset: u64, element: Element, out: &mut [f32]) -> std::io::Result<()> {
    /// A chunk is small enough to be converted to `f32` while it is still in the CPU's cache.
    const CHUNK: usize = 16 << 10;
    if element.bytes() == 4 {
        file.read_exact_at(bytemuck::cast_slice_mut(out), offset)?;
        if element == Element::I32 {
            out.iter_mut().for_each(|value| *value = value.to_bits().cast_signed() as f32);
        }
        return Ok(());
    }
    let mut bits = [0u16; CHUNK];
    for (index, out) in out.chunks_mut(CHUNK).enumerate() {
        let bytes = &mut bytemuck::cast_slice_mut(&mut bits)[..out.len() * element.bytes()];
        file.read_exact_at(bytes, offset + (index * CHUNK * element.bytes()) as u64)?;
        match element {
            Element::Fp8 => {
                let values = &*FP8_VALUES;
                out.iter_mut().zip(bytes).for_each(|(to, byte)| *to = values[usize::from(*byte)]);
            }
            Element::I8 => {
                out.iter_mut().zip(bytes).for_each(|(to, byte)| *to = byte.cast_signed().into());
            }
            Element::U8 => out.iter_mut().zip(bytes).for_each(|(to, byte)| *to = (*byte).into()),
            Element::Float(Dtype::F16) => {
                bits[..out.len()].reinterpret_cast::<f16>().convert_to_f32_slice(out);
            }
            _ => {
                for (to, &bits) in out.iter_mut().zip(&bits) {
                    *to = f32::from_bits(u32::from(bits) << 16);
                }
            }
        }
    }
    Ok(())
}

/// Multiplies each block of `values` by its entry in `scales`.
pub fn block_scaled(values: Tensor, scales: Tensor, [height, width]: [usize; 2]) -> Tensor {
    Tensor::new(values.rows, values.columns, move |rows, out| {
        values.read(rows.clone(), out)?;
        let first = rows.start / height;
        let factors = scales.slice(first..rows.end.div_ceil(height)).to_vec()?;
        for (row, out) in rows.zip(out.chunks_mut(values.columns)) {
            let factors = &factors[(row / height - first) * scales.columns..];
            for (block, factor) in out.chunks_mut(width).zip(factors) {
                block.iter_mut().for_each(|value| *value *= factor);
            }
        }
        Ok(())
    })
}
