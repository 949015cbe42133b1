//! Numbers that lie in a file, row after row. Positioned reads keep the file's pages out of the
//! process's memory, and no file stays open, since a checkpoint may have thousands.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use anyhow::Context;
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use crate::model::watch::WatchedFile;
use crate::model::{Dtype, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Float(Dtype),
    /// Four bits of exponent and three of fraction, with no infinities.
    Fp8,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.bytes(),
            Self::Fp8 => 1,
        }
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
    /// Small enough to be widened while it is still in the cache.
    const CHUNK: usize = 16 << 10;
    if element == Element::Float(Dtype::F32) {
        return file.read_exact_at(bytemuck::cast_slice_mut(out), offset);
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
            Element::Float(Dtype::F16) => {
                bits[..out.len()].reinterpret_cast::<f16>().convert_to_f32_slice(out);
            }
            Element::Float(_) => {
                for (to, &bits) in out.iter_mut().zip(&bits) {
                    *to = f32::from_bits(u32::from(bits) << 16);
                }
            }
        }
    }
    Ok(())
}

static FP8_VALUES: LazyLock<[f32; 256]> = LazyLock::new(|| {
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
