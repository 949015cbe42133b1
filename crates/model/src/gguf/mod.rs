//! Presents a GGUF, in one file or several, as a `transformers`-style config, weights and
//! tokenizer.

mod architectures;
mod blocks;
mod fields;
mod grids;
mod header;
mod layout;
pub mod names;
mod ollama;
mod tensors;
mod vocabulary;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use architectures::Architecture;
pub use header::HEADER_BYTES;
use header::Header;
use serde_json::Value;
use tensors::{Storage, Weight};

use crate::SamplingDefaults;
use crate::checkpoint::config::Config;
use crate::checkpoint::files::file_size;
use crate::checkpoint::watch::Watch;
use crate::store::{Entry, Store, WeightFile, WeightFiles};

type Weights = BTreeMap<String, Weight>;

pub struct Gguf {
    metadata: Config,
    /// The tensors, keyed by their GGUF names.
    weights: Weights,
    pub parts: WeightFiles,
}

/// Rejects a file whose header shows that it cannot be served. `start` needs only the file's first
/// `HEADER_BYTES`, so this can run before the rest is downloaded.
pub fn check_header(start: &File) -> Result<()> {
    let Header { metadata, tensors, .. } = ollama::as_in_llama_cpp(Header::read(start)?);
    let metadata = Config::new("its header", metadata);
    // Only the first part of a split model has the metadata.
    if metadata.get::<usize>("split.no")?.unwrap_or(0) == 0 {
        Architecture::of(&metadata)?;
        // The weights can still be served, with another tokenizer.
        if let Err(why) = vocabulary::splitting(&metadata) {
            log::warn!("the GGUF's tokenizer will be refused: {why:#}");
        }
    }
    tensors.iter().try_for_each(|listed| {
        Storage::of(listed.type_id)
            .map(drop)
            .with_context(|| format!("at the tensor {:.100?}", listed.name))
    })
}

impl Gguf {
    /// Reads the headers of all the parts. The first has the metadata.
    pub fn open(parts: &[PathBuf], watch: &Watch) -> Result<Self> {
        let (mut metadata, mut weights) = (None, Weights::new());
        let mut files = Vec::new();
        for path in parts {
            let (source, failed) = (watch.add(path)?, || format!("cannot use {}", path.display()));
            file_size(path)?;
            let header = ollama::as_in_llama_cpp(source.read(Header::read).with_context(failed)?);
            let origin = path.file_name().unwrap_or_default().to_string_lossy();
            metadata.get_or_insert_with(|| Config::new(&origin, header.metadata));
            let mut unclaimed = header.file_bytes;
            for listed in &header.tensors {
                let (name, weight) = (
                    &listed.name,
                    Weight::in_file(listed, &source, header.file_bytes, &mut unclaimed),
                );
                let weight =
                    weight.with_context(|| format!("{}: at the tensor {name:.100?}", failed()))?;
                ensure!(
                    weights.insert(name.clone(), weight).is_none(),
                    "{}: it has {name:.100?} twice",
                    failed()
                );
            }
            let tensor_starts = header.tensors.iter().map(|listed| listed.start).collect();
            files.push(WeightFile { file: source, tensor_starts });
        }
        let metadata = metadata.context("a GGUF has at least one part")?;
        ensure!(
            metadata.get::<usize>("split.count")?.is_none_or(|count| count.max(1) == parts.len()),
            metadata.fault(
                "split.count",
                "give a part under the name that it was published with, beside the others"
            )
        );
        Ok(Self { metadata, weights, parts: WeightFiles(files) })
    }

    /// The equivalent of `config.json`.
    pub fn config(&self) -> Result<Config> {
        let mut fields = Architecture::of(&self.metadata)?.fields(&self.metadata, &self.weights)?;
        fields.extend(vocabulary::special_fields(&self.metadata)?);
        Ok(Config::new("the config that follows from the GGUF", fields))
    }

    pub fn sampling(&self) -> Result<SamplingDefaults> {
        SamplingDefaults::read(&self.metadata, "general.sampling.", ["temp", "penalty_repeat"])
    }

    pub fn store(&self, config: &Config) -> Result<Store> {
        let architecture = Architecture::of(&self.metadata)?;
        let weights = layout::as_in_transformers(architecture, config, self.weights.clone())?;
        let entry =
            |(name, Weight { shape, dtype, tensor })| (name, Entry::new(shape, dtype, tensor));
        Ok(Store::new(weights.into_iter().map(entry).collect()))
    }

    pub fn tokenizer(&self) -> Result<Value> {
        vocabulary::tokenizer(&self.metadata)
    }

    pub fn tokenizer_config(&self) -> Result<Value> {
        vocabulary::tokenizer_config(&self.metadata)
    }
}
