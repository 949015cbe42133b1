//! Turns a GGUF's table of tensors into matrices that are read on demand.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::blocks::{BlockType, unread_type};
use super::header::Listed;
use crate::checkpoint::config::MAX_SIZE;
use crate::checkpoint::watch::WatchedFile;
use crate::store::{Element, raw_tensor};
use crate::{Dtype, Tensor};

#[derive(Clone)]
pub struct Weight {
    pub shape: Vec<usize>,
    /// The float type that best suits these values.
    pub dtype: Dtype,
    /// The values as a matrix, with all axes but the last flattened into rows.
    pub tensor: Tensor,
}

/// How a tensor's values are stored in the file.
pub enum Storage {
    Floats(Dtype),
    Blocks(BlockType),
}

impl Storage {
    pub fn of(type_id: u32) -> Result<Self> {
        Ok(match (type_id, BlockType::of(type_id)) {
            (0, _) => Self::Floats(Dtype::F32),
            (1, _) => Self::Floats(Dtype::F16),
            (30, _) => Self::Floats(Dtype::Bf16),
            (_, Some(block)) => Self::Blocks(block),
            (_, None) => {
                let (name, instead) = unread_type(type_id);
                bail!("it is stored as {name}, which is not read; take the model's {instead} file");
            }
        })
    }
}

impl Weight {
    /// `unclaimed` counts the file's bytes not yet assigned to a tensor, so that the tensors cannot
    /// total more than the file's size.
    pub fn in_file(
        listed: &Listed,
        source: &Arc<WatchedFile>,
        file_bytes: u64,
        unclaimed: &mut u64,
    ) -> Result<Self> {
        let &Listed { ref shape, type_id, start, .. } = listed;
        ensure!(
            shape.iter().all(|size| (1..=MAX_SIZE).contains(size)),
            "it has the shape {shape:?}"
        );
        let (&columns, outer) = shape.split_last().context("it has no axes")?;
        let rows: usize = outer.iter().product();
        let mut check_end = |row_bytes: usize| {
            let end = u128::from(start) + rows as u128 * row_bytes as u128;
            ensure!(
                end <= file_bytes.into(),
                "the file is cut short, at {file_bytes} bytes of {end}"
            );
            let left = unclaimed.checked_sub((rows * row_bytes) as u64);
            left.map(|left| *unclaimed = left)
                .context("the tensors take more bytes than the file has")
        };
        let (dtype, tensor) = match Storage::of(type_id)? {
            Storage::Floats(dtype) => {
                check_end(columns * dtype.bytes())?;
                (dtype, raw_tensor(source.clone(), start, Element::Float(dtype), rows, columns))
            }
            Storage::Blocks(block) => {
                ensure!(
                    !outer.is_empty() && columns.is_multiple_of(block.weights()),
                    "it is no matrix of whole blocks"
                );
                check_end(columns / block.weights() * block.bytes)?;
                (Dtype::Bf16, in_blocks(source.clone(), start, block, rows, columns))
            }
        };
        Ok(Self { shape: shape.clone(), dtype, tensor })
    }

    /// Applies `rearrange` to a matrix's rows, or to a vector's values as if each were a row.
    pub fn with_rows(self, rearrange: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Self> {
        let tensor = match self.shape[..] {
            [size] => {
                let column = rearrange(Tensor::from_values(1, self.tensor.to_vec()?))?;
                Tensor::from_values(size, column.to_vec()?)
            }
            _ => rearrange(self.tensor)?,
        };
        Ok(Self { tensor, ..self })
    }
}

fn in_blocks(
    source: Arc<WatchedFile>,
    start: u64,
    block: BlockType,
    rows: usize,
    columns: usize,
) -> Tensor {
    let row_bytes = columns / block.weights() * block.bytes;
    Tensor::of_groups(rows, columns, block.coding, move |rows, out| {
        let mut bytes = vec![0; rows.len() * row_bytes];
        let unreadable = || format!("cannot read {}", source.path().display());
        let offset = start + (rows.start * row_bytes) as u64;
        source.read(|file| file.read_exact_at(&mut bytes, offset).with_context(unreadable))?;
        let blocks = out.chunks_exact_mut(block.coding.span);
        bytes
            .chunks_exact(block.bytes)
            .zip(blocks)
            .for_each(|(bytes, out)| (block.read)(bytes, out));
        Ok(())
    })
}
