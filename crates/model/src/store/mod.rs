//! A checkpoint's weights by name, regardless of which files they are in.

mod method;
mod mxfp4;
mod pickle;
mod quantised;
mod raw;
mod safetensors;
mod scope;
mod torch;
mod weight_files;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
pub use method::Method;
pub use raw::{Element, tensor as raw_tensor};
pub use scope::Scope;
use serde::Deserialize;
pub use weight_files::{WeightFile, WeightFiles};

use crate::checkpoint::config::Config;
use crate::checkpoint::files::Files;
use crate::checkpoint::read::read_json;
use crate::checkpoint::watch::WatchedFile;
use crate::{Dtype, Tensor};

type ReadEntries = fn(&File, &Arc<WatchedFile>) -> Result<Vec<(String, Entry)>>;

/// The weight files in order of preference. Each may instead be an index of shards.
const FORMATS: [(&str, ReadEntries); 2] =
    [("model.safetensors", safetensors::entries), ("pytorch_model.bin", torch::entries)];

const MISMATCH: &str = "check that config.json and the weights are of the same model";
/// These tensors are for quantising activations and the KV cache in other servers, and are ignored.
const CALIBRATION: [&str; 12] = [
    ".activation_scale",
    ".input_scale",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    ".q_scale",
    ".q_zero_point",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".k_zero_point",
    ".v_zero_point",
];

pub struct Store {
    entries: BTreeMap<String, Entry>,
    method: Option<Method>,
}

pub struct Entry {
    shape: Vec<usize>,
    /// The values, with all axes but the last flattened into rows, or a description of their
    /// unsupported type.
    values: Result<(Element, Tensor), String>,
    /// The location in the file, if the rows are stored there contiguously.
    raw: Option<raw::Matrix>,
    used: Cell<bool>,
}

impl Entry {
    pub fn new(shape: Vec<usize>, dtype: Dtype, tensor: Tensor) -> Self {
        Self {
            shape,
            values: Ok((Element::Float(dtype), tensor)),
            raw: None,
            used: Cell::new(false),
        }
    }

    fn in_file(
        source: &Arc<WatchedFile>,
        start: u64,
        element: Result<Element, String>,
        shape: Vec<usize>,
    ) -> Self {
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        let rows = outer.iter().fold(1usize, |rows, &size| rows.saturating_mul(size));
        let raw = element.map(|element| raw::Matrix {
            source: source.clone(),
            start,
            element,
            rows,
            columns,
        });
        let values = raw.clone().map(|raw| (raw.element, raw.tensor()));
        Self { values, raw: raw.ok(), shape, used: Cell::new(false) }
    }

    fn transposed(mut self) -> Self {
        self.shape.reverse();
        let values = self.values.map(|(element, tensor)| (element, tensor.transposed()));
        Self { values, raw: None, ..self }
    }
}

impl Store {
    pub fn new(entries: BTreeMap<String, Entry>) -> Self {
        Self { entries, method: None }
    }

    /// Whether `files` has weights that `open` reads.
    pub fn is_in(files: &Files) -> bool {
        FORMATS.iter().any(|(name, _)| files.has(name) || files.has(&format!("{name}.index.json")))
    }

    pub fn open(files: &Files, config: &Config) -> Result<Self> {
        let method = Method::of(config)?;
        for (name, read) in FORMATS {
            let mut entries = BTreeMap::new();
            let Some(paths) = shards(files, name, Files::require)? else { continue };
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
            return Ok(Self { entries, method });
        }
        Err(files.lacks("model.safetensors, pytorch_model.bin or index of their shards"))
    }

    /// The files that `open` reads. This fails if one of them has yet to be downloaded.
    pub fn weight_files(files: &Files) -> Result<WeightFiles> {
        for (name, read) in FORMATS {
            let Some(paths) = shards(files, name, Files::require_present)? else { continue };
            let open = |path: &PathBuf| {
                let file = files.watch.add(path)?;
                let entries = file.read(|opened| read(opened, &file))?;
                let starts = entries.into_iter().filter_map(|(_, entry)| Some(entry.raw?.start));
                Ok(WeightFile { file, tensor_starts: starts.collect() })
            };
            return paths.iter().map(open).collect::<Result<_>>().map(WeightFiles);
        }
        Err(files.lacks("weights"))
    }

    pub fn root(&self) -> Scope<'_> {
        Scope::new(self)
    }

    /// The weights that have been neither read nor ignored.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        let is_calibration =
            |name: &str| self.method.is_some() && CALIBRATION.iter().any(|end| name.ends_with(end));
        let unused = self.entries.iter().filter(|(_, entry)| !entry.used.get());
        unused.map(|(name, _)| name.as_str()).filter(move |name| !is_calibration(name))
    }

    /// The float type that most of the weights have. FP8 counts as bf16.
    pub fn dtype(&self) -> Dtype {
        let values = self.entries.values().filter_map(|entry| entry.values.as_ref().ok());
        let count = |dtype: &Dtype| -> u128 {
            let own = values.clone().filter(|(element, _)| match element {
                Element::Float(stored) => stored == dtype,
                Element::Fp8 => *dtype == Dtype::Bf16,
                Element::I8 | Element::U8 | Element::I32 => false,
            });
            own.map(|(_, tensor)| tensor.rows as u128 * tensor.columns as u128).sum()
        };
        [Dtype::F32, Dtype::F16, Dtype::Bf16].into_iter().max_by_key(count).unwrap_or(Dtype::F32)
    }

    fn take(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        match self.take_stored(name, shape)? {
            (Element::Float(_), tensor) => Ok(tensor),
            (Element::Fp8, _) => {
                bail!("the weight {name} is FP8, with no scales that config.json describes")
            }
            _ => {
                bail!("the weight {name} holds integers, with no scales that config.json describes")
            }
        }
    }

    fn take_raw(&self, name: &str, shape: &[usize]) -> Result<raw::Matrix> {
        self.take_stored(name, shape)?;
        self.entries[name]
            .raw
            .clone()
            .with_context(|| format!("the weight {name} is stored transposed"))
    }

    fn take_stored(&self, name: &str, shape: &[usize]) -> Result<(Element, Tensor)> {
        let entry = self.entries.get(name);
        let entry = entry.with_context(|| format!("the weight {name} is missing; {MISMATCH}"))?;
        entry.used.set(true);
        let values = entry.values.clone().map_err(|what| {
            anyhow!(
                "the weight {name} is stored as {what}; use an f32, f16, bf16 or FP8 checkpoint"
            )
        })?;
        ensure!(
            entry.shape == shape,
            "the weight {name} has the shape {:?}, not {shape:?}; {MISMATCH}",
            entry.shape
        );
        Ok(values)
    }
}

fn shards(
    files: &Files,
    name: &str,
    require: fn(&Files, &str) -> Result<PathBuf>,
) -> Result<Option<Vec<PathBuf>>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    // `get` also reports a dangling link, which `has` takes for an absent file.
    let find = |name: &str| match files.has(name) {
        true => require(files, name).map(Some),
        false => files.get(name),
    };
    if let Some(path) = find(name)? {
        return Ok(Some(vec![path]));
    }
    let Some(index) = find(&format!("{name}.index.json"))? else { return Ok(None) };
    let names: BTreeSet<String> = read_json::<Index>(&index)?.weight_map.into_values().collect();
    names.iter().map(|name| require(files, name)).collect::<Result<_>>().map(Some)
}
