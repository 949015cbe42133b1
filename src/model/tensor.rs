//! A matrix that is read on demand, so that loading never holds a second copy of the weights.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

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

type Read = dyn Fn(Range<usize>, &mut [f32]) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub struct Tensor {
    pub rows: usize,
    pub columns: usize,
    read: Arc<Read>,
}

impl Tensor {
    pub fn new(
        rows: usize,
        columns: usize,
        read: impl Fn(Range<usize>, &mut [f32]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { rows, columns, read: Arc::new(read) }
    }

    pub fn from_values(columns: usize, values: Vec<f32>) -> Self {
        Self::new(values.len() / columns, columns, move |rows, out| {
            out.copy_from_slice(&values[rows.start * columns..rows.end * columns]);
            Ok(())
        })
    }

    /// Widens `rows` into `out`, row after row. Several threads may read at once.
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
