//! A matrix that is read on demand, so that loading never holds a second copy of the weights.

pub mod coding;
pub mod rotation;
pub mod views;

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use coding::{Coding, GROUP, Group};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    F32,
    F16,
    Bf16,
}

impl Dtype {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        }
    }
}

type Read<T> = dyn Fn(Range<usize>, &mut [T]) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub struct Tensor {
    pub rows: usize,
    pub columns: usize,
    read: Arc<Read<f32>>,
    coded: Option<(Coded, Arc<Read<Group>>)>,
}

/// The format and column order of a quantised matrix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Coded {
    pub coding: Coding,
    /// For act-order, the true column of each stored weight in a row. `None` means the natural
    /// order.
    pub order: Option<Arc<[u32]>>,
}

impl Coded {
    /// A format that can hold all these matrices, if they are all quantised with the same column
    /// order.
    pub fn common(tensors: &[Tensor]) -> Option<Self> {
        let (first, rest) = tensors.split_first()?;
        rest.iter().try_fold(first.coded()?.clone(), |Self { coding, order }, tensor| {
            let other = tensor.coded().filter(|other| other.order == order)?;
            Some(Self { coding: coding.union(other.coding)?, order })
        })
    }

    /// Dequantises one row's groups and adds the weights to `row`.
    pub fn add_row(&self, groups: impl IntoIterator<Item = Group>, row: &mut [f32]) {
        let weights = groups.into_iter().map(|group| self.coding.widen(&group));
        if let Some(order) = &self.order {
            order.iter().zip(weights.flatten()).for_each(|(&at, x)| row[at as usize] += x);
        } else {
            for (sums, weights) in row.chunks_mut(GROUP).zip(weights) {
                sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += weight);
            }
        }
    }
}

impl From<Coding> for Coded {
    fn from(coding: Coding) -> Self {
        Self { coding, order: None }
    }
}

impl Tensor {
    pub fn new(
        rows: usize,
        columns: usize,
        read: impl Fn(Range<usize>, &mut [f32]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { rows, columns, read: Arc::new(read), coded: None }
    }

    pub fn of_groups(
        rows: usize,
        columns: usize,
        coded: impl Into<Coded>,
        read: impl Fn(Range<usize>, &mut [Group]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (coded, read): (Coded, Arc<Read<Group>>) = (coded.into(), Arc::new(read));
        let (kept, per_row) = (Some((coded.clone(), read.clone())), columns.div_ceil(GROUP));
        let widened = Self::new(rows, columns, move |rows, out| {
            out.fill(0.0);
            // Read a few rows at a time to bound the buffer, since some callers ask for a whole
            // matrix.
            let mut groups = vec![Group::default(); rows.len().min(64) * per_row];
            for (first, out) in rows.step_by(64).zip(out.chunks_mut(64 * columns)) {
                let count = out.len() / columns;
                read(first..first + count, &mut groups[..count * per_row])?;
                for (groups, row) in groups.chunks(per_row).zip(out.chunks_mut(columns)) {
                    coded.add_row(groups.iter().copied(), row);
                }
            }
            Ok(())
        });
        Self { coded: kept, ..widened }
    }

    pub fn coded(&self) -> Option<&Coded> {
        self.coded.as_ref().map(|(coded, _)| coded)
    }

    /// The same values as a dequantised tensor.
    pub fn widened(&self) -> Self {
        Self { coded: None, ..self.clone() }
    }

    pub fn groups_per_row(&self) -> usize {
        self.columns.div_ceil(GROUP)
    }

    /// As [`Tensor::read`], for a tensor that is [`Tensor::coded`].
    pub fn read_groups(&self, rows: Range<usize>, out: &mut [Group]) -> Result<()> {
        assert!(rows.end <= self.rows && out.len() == rows.len() * self.groups_per_row());
        (self.coded.as_ref().expect("the tensor has groups").1)(rows, out)
    }

    /// Wraps the tensor so that everything read is passed to `values` or `groups`, which may return
    /// an error.
    pub(crate) fn inspected(
        &self,
        values: impl Fn(&[f32]) -> Result<()> + Send + Sync + 'static,
        groups: impl Fn(&[Group]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let source = self.clone();
        match self.coded() {
            Some(coded) => {
                Self::of_groups(self.rows, self.columns, coded.clone(), move |rows, out| {
                    source.read_groups(rows, out).and_then(|()| groups(out))
                })
            }
            None => Self::new(self.rows, self.columns, move |rows, out| {
                source.read(rows, out).and_then(|()| values(out))
            }),
        }
    }

    pub fn from_values(columns: usize, values: Vec<f32>) -> Self {
        Self::new(values.len() / columns, columns, move |rows, out| {
            out.copy_from_slice(&values[rows.start * columns..rows.end * columns]);
            Ok(())
        })
    }

    /// Reads `rows` into `out` as `f32`, in row-major order. Several threads may read at once.
    pub fn read(&self, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        assert!(rows.end <= self.rows && out.len() == rows.len() * self.columns);
        (self.read)(rows, out)
    }

    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.read(0..self.rows, &mut values)?;
        Ok(values)
    }
}
