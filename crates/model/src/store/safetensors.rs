//! The table of contents of a `.safetensors` file.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype as Stored;
use safetensors::tensor::Metadata;

use super::{Element, Entry};
use crate::Dtype;
use crate::checkpoint::watch::WatchedFile;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub fn entries(mut file: &File, source: &Arc<WatchedFile>) -> Result<Vec<(String, Entry)>> {
    let size = file.metadata()?.len();
    let mut length = [0; 8];
    file.read_exact(&mut length).ok().context("it is cut short")?;
    let length = u64::from_le_bytes(length);
    ensure!(length <= MAX_HEADER_BYTES, "it is not in the safetensors format");
    ensure!(8 + length <= size, "it is cut short, within its header");
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header).context("its header is malformed")?;
    let expected = (8 + length).saturating_add(metadata.data_len() as u64);
    ensure!(size >= expected, "it is cut short, at {size} bytes of {expected}");
    ensure!(size == expected, "it has {size} bytes where its header describes {expected}");

    let entries = metadata.tensors().into_iter().map(|(name, info)| {
        let element = match info.dtype {
            Stored::F32 => Ok(Element::Float(Dtype::F32)),
            Stored::F16 => Ok(Element::Float(Dtype::F16)),
            Stored::BF16 => Ok(Element::Float(Dtype::Bf16)),
            Stored::F8_E4M3 => Ok(Element::Fp8),
            Stored::I8 => Ok(Element::I8),
            Stored::U8 => Ok(Element::U8),
            Stored::I32 => Ok(Element::I32),
            other => Err(format!("{other:?}")),
        };
        let start = 8 + length + info.data_offsets.0 as u64;
        (name, Entry::in_file(source, start, element, info.shape.clone()))
    });
    Ok(entries.collect())
}
