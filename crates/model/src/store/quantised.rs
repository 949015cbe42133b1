//! Assembles a quantised matrix from its several tensors in a safetensors checkpoint.

use std::array::from_fn;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::method::Method;
use super::raw::Element;
use super::{MISMATCH, Store, raw};
use crate::tensor::coding::{Coding, GROUP, Group, Levels, Offsets};
use crate::tensor::views::Held;
use crate::{Coded, Dtype, Tensor};

/// How the values of a logical row are bit-packed into a matrix of 32-bit words.
#[derive(Clone, Copy)]
enum Packing {
    /// Logical row `i` is packed along row `i` of the words.
    Along,
    /// Logical row `i` is packed down column `i` of the words.
    Down,
    /// Logical row `i` is the `i`-th packed value in each row of words.
    Across,
    /// Like `Across`, but each word holds its four even-numbered values first (AWQ's order).
    AcrossEvenFirst,
    /// Logical row `i` is the `i`-th packed value in each column of words.
    AcrossColumns,
}

struct Packed {
    stored: raw::Matrix,
    packing: Packing,
    bits: usize,
}

impl Packed {
    /// Unpacks one value. `bytes` is the whole stored tensor.
    #[inline]
    fn number(&self, bytes: &[u8], row: usize, column: usize) -> u8 {
        let line = self.stored.columns * self.stored.element.bytes();
        let (start, between_words, index) = match self.packing {
            Packing::Along => (row * line, 4, column),
            Packing::Down => (4 * row, line, column),
            Packing::Across => (column * line, 4, row),
            Packing::AcrossEvenFirst => (column * line, 4, row / 8 * 8 + row % 2 * 4 + row % 8 / 2),
            Packing::AcrossColumns => (4 * column, line, row),
        };
        let byte = |bit: usize| bytes[start + bit / 32 * between_words + bit % 32 / 8];
        let first = index * self.bits;
        let both = u16::from_le_bytes([byte(first), byte(first + self.bits - 1)]);
        (both >> (first % 8)) as u8 & u8::MAX >> (8 - self.bits)
    }
}

enum ZeroPoints {
    /// The flag says whether each zero point is stored minus 1.
    Packed(Packed, bool),
    Plain(Tensor),
}

struct Parts {
    codes: Packed,
    levels: Levels,
    /// A stored code plus this is its level.
    to_level: i8,
    scales: Scales,
    zero_points: Option<ZeroPoints>,
    order: Option<Arc<[u32]>>,
}

struct Scales {
    /// One scale for each block of the matrix.
    values: Tensor,
    is_f16: bool,
    /// The rows and columns of a block.
    block: [usize; 2],
}

/// The tensors whose names begin with `prefix`.
pub struct Module<'a> {
    pub store: &'a Store,
    pub prefix: &'a str,
    pub rows: usize,
    pub columns: usize,
}

impl Module<'_> {
    /// Returns `None` if this matrix is not quantised.
    pub fn quantised(&self, method: Method) -> Result<Option<Tensor>> {
        let parts = match method {
            Method::Awq | Method::Gptq { .. } if self.shape("qweight").is_some() => {
                self.by_columns(method)?
            }
            Method::BlockFp8(block) if self.shape("weight_scale_inv").is_some() => {
                let grid = [self.rows.div_ceil(block[0]), self.columns.div_ceil(block[1])];
                let (_, values) = self.take("weight_scale_inv", &grid)?;
                let parts = self.in_bytes(Scales { values, is_f16: false, block })?;
                if !block[1].is_multiple_of(GROUP) {
                    let codes = parts.codes.stored.tensor();
                    return Ok(Some(raw::block_scaled(codes, parts.scales.values, block)));
                }
                parts
            }
            Method::CompressedTensors if self.shape("weight_scale").is_some() => self.by_rows()?,
            // Mistral uses one scale for a whole matrix, but stores it under the name for block
            // scales.
            Method::CompressedTensors
                if matches!(self.shape("weight_scale_inv"), Some([] | [1] | [1, 1])) =>
            {
                let (_, values) = self
                    .take("weight_scale_inv", self.shape("weight_scale_inv").unwrap_or_default())?;
                let block = [self.rows, self.columns.next_power_of_two().max(GROUP)];
                self.in_bytes(Scales { values, is_f16: false, block })?
            }
            _ => return Ok(None),
        };
        Ok(Some(parts.tensor(self.rows, self.columns)))
    }

    /// Reads the AWQ and GPTQ layouts, which store a matrix as inputs by outputs.
    fn by_columns(&self, method: Method) -> Result<Parts> {
        let Self { rows, columns, .. } = *self;
        let (codes, zero_packing, less_one) = if let Method::Gptq { zeros_less_one } = method {
            let bits = self.bits("qweight", 0)?;
            let shape = [(columns * bits).div_ceil(32), rows];
            (self.packed("qweight", shape, Packing::Down, bits)?, Packing::Across, zeros_less_one)
        } else {
            let packing = Packing::AcrossEvenFirst;
            (self.packed("qweight", [columns, rows.div_ceil(8)], packing, 4)?, packing, false)
        };
        let (bits, groups) = (codes.bits, self.size("scales", 0));
        let (element, values) = self.take("scales", &[groups, rows])?;
        let block = [1, self.share("scales", columns, groups, GROUP)?];
        let zeros =
            self.packed("qzeros", [groups, (rows * bits).div_ceil(32)], zero_packing, bits)?;
        // Early GPTQ tools added an all-zero bias to matrices that have none.
        if let Some(Ok((_, bias))) =
            self.store.entries.get(&self.name("bias")).map(|bias| &bias.values)
            && bias.rows * bias.columns == rows
            && bias.to_vec()?.iter().all(|&value| value == 0.0)
        {
            self.ignore("bias");
        }
        let (to_level, is_f16) = (-1 << (bits - 1), element == Element::Float(Dtype::F16));
        Ok(Parts {
            codes,
            levels: Levels::signed(bits),
            to_level,
            scales: Scales { values: values.transposed(), is_f16, block },
            zero_points: Some(ZeroPoints::Packed(zeros, less_one)),
            order: self.order("g_idx", block[1])?,
        })
    }

    /// The layouts of compressed-tensors.
    fn by_rows(&self) -> Result<Parts> {
        let Self { rows, columns, .. } = *self;
        let shape = self.shape("weight_scale").unwrap_or_default();
        let (element, values) = self.take("weight_scale", shape)?;
        let (grid, values) = match *shape {
            [] => ([1, 1], values),
            [height] => ([height, 1], values.transposed()),
            _ => ([values.rows, values.columns], values),
        };
        let share = |size, count, least| self.share("weight_scale", size, count, least);
        let block = [share(rows, grid[0], 1)?, share(columns, grid[1], GROUP)?];
        let scales = Scales { values, is_f16: element == Element::Float(Dtype::F16), block };
        let mut parts = if self.shape("weight_packed").is_some() {
            let bits = self.bits("weight_packed", 1)?;
            let shape = [rows, (columns * bits).div_ceil(32)];
            let codes = self.packed("weight_packed", shape, Packing::Along, bits)?;
            let (levels, to_level) = (Levels::signed(bits), -1 << (bits - 1));
            Parts { codes, levels, to_level, scales, zero_points: None, order: None }
        } else {
            self.in_bytes(scales)?
        };
        self.ignore("weight_shape");
        self.ignore("weight_zero_point");
        if self.shape("weight_zero_point").is_some() && parts.levels != Levels::Fp8 {
            let (name, bits) = ("weight_zero_point", parts.codes.bits);
            parts.zero_points = Some(if self.element(name) == Some(Element::I32) {
                let shape = [(grid[0] * bits).div_ceil(32), grid[1]];
                let packed = self.packed(name, shape, Packing::AcrossColumns, bits)?;
                ZeroPoints::Packed(packed, false)
            } else {
                ZeroPoints::Plain(self.take(name, shape)?.1)
            });
        }
        Ok(Parts { order: self.order("weight_g_idx", block[1])?, ..parts })
    }

    fn in_bytes(&self, scales: Scales) -> Result<Parts> {
        let stored = self.store.take_raw(&self.name("weight"), &[self.rows, self.columns])?;
        let levels = match stored.element {
            Element::Fp8 => Levels::Fp8,
            Element::I8 => Levels::signed(8),
            _ => {
                bail!("the weight {} has scales, but is not 8-bit; {MISMATCH}", self.name("weight"))
            }
        };
        let codes = Packed { stored, packing: Packing::Along, bits: 8 };
        Ok(Parts { codes, levels, to_level: 0, scales, zero_points: None, order: None })
    }

    /// With act-order, any column can belong to any group. This returns the columns sorted by
    /// group, or `None` if they are already in order.
    fn order(&self, name: &str, size: usize) -> Result<Option<Arc<[u32]>>> {
        if self.shape(name).is_none() {
            return Ok(None);
        }
        let groups = self.take(name, &[self.columns])?.1.to_vec()?;
        let mut order: Vec<u32> = (0..self.columns as u32).collect();
        order.sort_by(|&a, &b| groups[a as usize].total_cmp(&groups[b as usize]));
        ensure!(
            order.iter().enumerate().all(|(at, &from)| groups[from as usize] == (at / size) as f32),
            "the weight {} does not make groups of {size} columns; {MISMATCH}",
            self.name(name)
        );
        Ok((!order.is_sorted()).then(|| order.into()))
    }

    /// How many of `size` rows or columns share each of `count` scales.
    fn share(&self, name: &str, size: usize, count: usize, least: usize) -> Result<usize> {
        let share = size.div_ceil(count.max(1)).next_power_of_two().max(least);
        let name = self.name(name);
        ensure!(
            size.div_ceil(share) == count,
            "the weight {name} has {count} scales for {size} weights; {MISMATCH}"
        );
        Ok(share)
    }

    /// Infers the bits per code from the size of the axis along which a row is packed.
    fn bits(&self, name: &str, axis: usize) -> Result<usize> {
        let fits = |bits: &usize| (self.columns * bits).div_ceil(32) == self.size(name, axis);
        [4, 8, 2, 3, 5, 6].into_iter().find(fits).with_context(|| {
            format!(
                "the weight {} does not hold rows of {} codes of 2 to 6, or 8, bits; {MISMATCH}",
                self.name(name),
                self.columns
            )
        })
    }

    fn packed(
        &self,
        name: &str,
        shape: [usize; 2],
        packing: Packing,
        bits: usize,
    ) -> Result<Packed> {
        let name = self.name(name);
        let stored = self.store.take_raw(&name, &shape)?;
        ensure!(stored.element == Element::I32, "the weight {name} is not int32; {MISMATCH}");
        Ok(Packed { stored, packing, bits })
    }

    fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    fn shape(&self, name: &str) -> Option<&[usize]> {
        self.store.entries.get(&self.name(name)).map(|entry| &entry.shape[..])
    }

    fn size(&self, name: &str, axis: usize) -> usize {
        self.shape(name).and_then(|shape| shape.get(axis).copied()).unwrap_or(0)
    }

    fn element(&self, name: &str) -> Option<Element> {
        Some(self.store.entries.get(&self.name(name))?.values.as_ref().ok()?.0)
    }

    fn take(&self, name: &str, shape: &[usize]) -> Result<(Element, Tensor)> {
        self.store.take_stored(&self.name(name), shape)
    }

    fn ignore(&self, name: &str) {
        self.store.entries.get(&self.name(name)).inspect(|entry| entry.used.set(true));
    }
}

impl Parts {
    fn tensor(self, rows: usize, columns: usize) -> Tensor {
        let ([height, width], order) = (self.scales.block, self.order.clone());
        let coding = Coding {
            offsets: if self.zero_points.is_some() { Offsets::ZeroPoints } else { Offsets::Zero },
            span: width / GROUP,
            wide: !self.scales.is_f16,
            ..Coding::of(self.levels)
        };
        let (parts, grid_columns) = (Arc::new(self), columns.div_ceil(width));
        let held = Held::new(rows, {
            let parts = parts.clone();
            move || Ok((parts.codes.stored.bytes()?, parts.scales.values.to_vec()?, parts.zeros()?))
        });
        let per_row = columns.div_ceil(GROUP);
        Tensor::of_groups(rows, columns, Coded { coding, order }, move |rows, out| {
            let (bytes, scales, zeros) = &*held.borrow(rows.len())?;
            // Rows are the inner loop, since most layouts keep adjacent rows in one cache line.
            for index in 0..per_row {
                let places: [usize; GROUP] = from_fn(|at| {
                    let at = (index * GROUP + at).min(columns - 1);
                    parts.order.as_ref().map_or(at, |order| order[at] as usize)
                });
                for (row, group) in rows.clone().zip(out[index..].iter_mut().step_by(per_row)) {
                    let at = row / height * grid_columns + index * GROUP / width;
                    let code = |column| parts.codes.number(bytes, row, column);
                    *group = Group {
                        levels: places.map(|at| parts.to_level.wrapping_add_unsigned(code(at))),
                        scale: scales[at],
                        offset: zeros.get(at).map_or(0.0, |zero| -zero * scales[at]),
                        ..Group::default()
                    };
                }
            }
            Ok(())
        })
    }

    /// One zero point for each scale, or an empty list.
    fn zeros(&self) -> Result<Vec<f32>> {
        let Tensor { rows, columns, .. } = self.scales.values;
        match &self.zero_points {
            None => Ok(Vec::new()),
            Some(ZeroPoints::Plain(tensor)) => tensor.to_vec(),
            &Some(ZeroPoints::Packed(ref packed, less_one)) => {
                let (mut bytes, bits) = (packed.stored.bytes()?, packed.bits);
                let by_words = less_one && 32usize.is_multiple_of(bits);
                if by_words {
                    add_ones(&mut bytes, bits);
                }
                let level = |at| {
                    let code = packed.number(&bytes, at / columns, at % columns);
                    let code = if less_one && !by_words { (code + 1) % (1 << bits) } else { code };
                    f32::from(code) + f32::from(self.to_level)
                };
                Ok((0..rows * columns).map(level).collect())
            }
        }
    }
}

/// GPTQModel subtracts the ones from whole words, so a zero point of 0 borrows from its neighbour.
/// Adding them back to whole words undoes that.
fn add_ones(bytes: &mut [u8], bits: usize) {
    for word in bytes.as_chunks_mut().0 {
        *word = u32::from_le_bytes(*word).wrapping_add(u32::MAX / ((1 << bits) - 1)).to_le_bytes();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn adding_ones_undoes_the_borrow_of_a_zero_point_of_zero() {
        let mut bytes = (0x0888_f808u32.wrapping_sub(0x1111_1111)).to_le_bytes();
        super::add_ones(&mut bytes, 4);
        assert_eq!(u32::from_le_bytes(bytes), 0x0888_f808);
    }
}
