//! A checkpoint's weights by name, whatever files they lie in.

mod pickle;
mod raw;
mod safetensors;
mod scope;
mod torch;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

pub use raw::{Element, tensor as raw_tensor};
pub use scope::Scope;

use super::config::{Config, MAX_SIZE};
use super::files::Files;
use super::read::read_json;
use super::watch::WatchedFile;
use super::{Dtype, Tensor};

type ReadEntries = fn(&File, &Arc<WatchedFile>) -> Result<Vec<(String, Entry)>>;

/// In order of preference. Each may instead be an index of shards.
const FORMATS: [(&str, ReadEntries); 2] =
    [("model.safetensors", safetensors::entries), ("pytorch_model.bin", torch::entries)];

pub struct Store {
    entries: BTreeMap<String, Entry>,
    /// The rows and columns that share a scale in an FP8 matrix.
    scale_block: Option<[usize; 2]>,
}

pub struct Entry {
    shape: Vec<usize>,
    /// With all but the last axis as rows; or what the entry holds, if we cannot read that.
    values: Result<(Element, Tensor), String>,
    used: Cell<bool>,
}

impl Entry {
    pub fn new(shape: Vec<usize>, dtype: Dtype, tensor: Tensor) -> Self {
        Self { shape, values: Ok((Element::Float(dtype), tensor)), used: Cell::new(false) }
    }

    fn in_file(
        source: &Arc<WatchedFile>,
        start: u64,
        element: Result<Element, String>,
        shape: Vec<usize>,
    ) -> Self {
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        let rows = outer.iter().fold(1usize, |rows, &size| rows.saturating_mul(size));
        let tensor =
            |element| (element, raw::tensor(source.clone(), start, element, rows, columns));
        Self { values: element.map(tensor), shape, used: Cell::new(false) }
    }

    fn transposed(mut self) -> Self {
        self.shape.reverse();
        Self { values: self.values.map(|(element, tensor)| (element, tensor.transposed())), ..self }
    }
}

impl Store {
    pub fn new(entries: BTreeMap<String, Entry>) -> Self {
        Self { entries, scale_block: None }
    }

    /// Whether `files` has weights that `open` reads.
    pub fn is_in(files: &Files) -> bool {
        FORMATS.iter().any(|(name, _)| files.has(name) || files.has(&format!("{name}.index.json")))
    }

    pub fn open(files: &Files, config: &Config) -> Result<Self> {
        let scale_block = scale_block(config)?;
        for (name, read) in FORMATS {
            let mut entries = BTreeMap::new();
            let Some(paths) = shards(files, name)? else { continue };
            for path in paths {
                let source = files.watch.add(&path)?;
                let unusable =
                    || format!("{} is unusable; delete it and download it again", path.display());
                let found = source.read(|file| read(file, &source).with_context(unusable))?;
                for (name, entry) in found {
                    ensure!(!entries.contains_key(&name), "two shards hold the weight {name}");
                    entries.insert(name, entry);
                }
            }
            return Ok(Self { entries, scale_block });
        }
        Err(files.lacks("model.safetensors, pytorch_model.bin or index of their shards"))
    }

    pub fn root(&self) -> Scope<'_> {
        Scope::new(self)
    }

    /// The weights that no scope has taken.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().filter(|(_, entry)| !entry.used.get()).map(|(name, _)| name.as_str())
    }

    /// The type of the largest share of the weights. FP8 is widened to bf16.
    pub fn dtype(&self) -> Dtype {
        let values = self.entries.values().filter_map(|entry| entry.values.as_ref().ok());
        let count = |dtype: &Dtype| -> u128 {
            let own = values.clone().filter(|(element, _)| match element {
                Element::Float(stored) => stored == dtype,
                Element::Fp8 => *dtype == Dtype::Bf16,
            });
            own.map(|(_, tensor)| tensor.rows as u128 * tensor.columns as u128).sum()
        };
        [Dtype::F32, Dtype::F16, Dtype::Bf16].into_iter().max_by_key(count).unwrap_or(Dtype::F32)
    }

    fn take(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (element, tensor) = self.take_stored(name, shape)?;
        if element != Element::Fp8 {
            return Ok(tensor);
        }
        let (Some(block), &[rows, columns]) = (self.scale_block, shape) else {
            bail!(
                "the weight {name} is FP8, but not a block-scaled matrix that config.json describes"
            );
        };
        let blocks = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
        let (_, scales) = self.take_stored(&format!("{name}_scale_inv"), &blocks)?;
        Ok(raw::block_scaled(tensor, scales, block))
    }

    fn take_stored(&self, name: &str, shape: &[usize]) -> Result<(Element, Tensor)> {
        let advice = "check that config.json and the weights are of the same model";
        let entry = self.entries.get(name);
        let entry = entry.with_context(|| format!("the weight {name} is missing; {advice}"))?;
        entry.used.set(true);
        let values = entry.values.clone().map_err(|what| {
            anyhow!(
                "the weight {name} is stored as {what}; use an f32, f16, bf16 or FP8 checkpoint"
            )
        })?;
        ensure!(
            entry.shape == shape,
            "the weight {name} has the shape {:?}, not {shape:?}; {advice}",
            entry.shape
        );
        Ok(values)
    }
}

fn shards(files: &Files, name: &str) -> Result<Option<Vec<PathBuf>>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    if let Some(path) = files.get(name)? {
        return Ok(Some(vec![path]));
    }
    let Some(index) = files.get(&format!("{name}.index.json"))? else { return Ok(None) };
    let names: BTreeSet<String> = read_json::<Index>(&index)?.weight_map.into_values().collect();
    names.iter().map(|name| files.require(name)).collect::<Result<_>>().map(Some)
}

fn scale_block(config: &Config) -> Result<Option<[usize; 2]>> {
    let Some(quantization) = config.section("quantization_config")? else { return Ok(None) };
    let advice = "the only quantised checkpoints read here are block-scaled FP8; use the model's \
                  unquantised checkpoint, with --quantize if memory is short";
    let method = quantization.get::<String>("quant_method")?;
    // Its first checkpoints name no method.
    ensure!(
        !["load_in_4bit", "load_in_8bit"].iter().any(|key| quantization.states(key)),
        "its weights are quantised by bitsandbytes; {advice}"
    );
    ensure!(method.as_deref() == Some("fp8"), quantization.fault("quant_method", advice));
    match quantization.get::<[usize; 2]>("weight_block_size")? {
        Some(block) if block.iter().all(|size| (1..=MAX_SIZE).contains(size)) => Ok(Some(block)),
        _ => Err(quantization.fault("weight_block_size", advice)),
    }
}
