//! A checkpoint's weight files as plain bytes, to tell whether two models are the same.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use anyhow::Result;
use ring::digest::{Context as Digest, SHA256};

use crate::checkpoint::identity::Fingerprint;
use crate::checkpoint::watch::WatchedFile;

const BLOCK_BYTES: u64 = 4096;
/// About this many evenly spaced blocks are read, whatever the size of the weights.
const SPREAD_BLOCKS: u64 = 1024;
const LEAST_BLOCKS_PER_FILE: u64 = 4;
/// Only a large mixture of experts has more tensors than this, and then every n-th is sampled.
const SAMPLED_TENSORS: usize = 4096;

/// A checkpoint's weight files, as they were when it was opened.
#[derive(Clone)]
pub struct WeightFiles(pub Vec<WeightFile>);

#[derive(Clone)]
pub struct WeightFile {
    pub file: Arc<WatchedFile>,
    /// The offset of each tensor, in any order.
    pub tensor_starts: Vec<u64>,
}

impl WeightFiles {
    /// `config` is the fingerprint of the config alone. Each tensor is sampled, because a merged
    /// LoRA may change only small ones, which evenly spread samples would miss.
    pub fn fingerprint(&self, config: Fingerprint) -> Result<Fingerprint> {
        let total_bytes = self.0.iter().map(|it| u128::from(it.file.bytes())).sum::<u128>().max(1);
        let tensors: usize = self.0.iter().map(|it| it.tensor_starts.len()).sum();
        let tensor_step = tensors.div_ceil(SAMPLED_TENSORS).max(1);
        let mut hash = Digest::new(&SHA256);
        hash.update(&config.to_bytes());
        for WeightFile { file, tensor_starts } in &self.0 {
            let size = file.bytes();
            let share = (u128::from(SPREAD_BLOCKS) * u128::from(size) / total_bytes) as u64;
            let blocks = size.div_ceil(BLOCK_BYTES);
            let count = share.max(LEAST_BLOCKS_PER_FILE).min(blocks);
            // The first and the last block are always among these.
            let spread = (0..count).map(|at| at * (blocks - 1) / (count - 1).max(1) * BLOCK_BYTES);
            let of_tensors = BTreeSet::from_iter(tensor_starts).into_iter().step_by(tensor_step);
            let starts = BTreeSet::from_iter(spread.chain(of_tensors.copied()));
            hash.update(&size.to_le_bytes());
            file.read(|file| {
                let mut buffer = [0; BLOCK_BYTES as usize];
                for &start in starts.range(..size) {
                    let block = &mut buffer[..BLOCK_BYTES.min(size - start) as usize];
                    file.read_exact_at(block, start)?;
                    hash.update(block);
                }
                Ok(())
            })?;
        }
        Ok(Fingerprint::from_hash(hash.finish().as_ref()))
    }

    /// Whether neither has changed since it was opened, and both hold the same bytes. A fingerprint
    /// only samples the weights, so this decides whether two models may share an engine.
    pub fn are_identical(&self, other: &Self) -> bool {
        let is_identical = |(own, others): (&WeightFile, &WeightFile)| {
            let compare = |own: &File| others.file.read(|others| have_same_bytes(own, others));
            own.file.read(compare).unwrap_or(false)
        };
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(is_identical)
    }
}

fn have_same_bytes(first: &File, second: &File) -> Result<bool> {
    const CHUNK_BYTES: usize = 1 << 20;
    let (own, others) = (first.metadata()?, second.metadata()?);
    let is_one_file = (own.dev(), own.ino()) == (others.dev(), others.ino());
    if is_one_file || own.len() != others.len() {
        return Ok(is_one_file);
    }
    let (mut left, mut right) = (vec![0; CHUNK_BYTES], vec![0; CHUNK_BYTES]);
    for start in (0..own.len()).step_by(CHUNK_BYTES) {
        let count = (own.len() - start).min(CHUNK_BYTES as u64) as usize;
        first.read_exact_at(&mut left[..count], start)?;
        second.read_exact_at(&mut right[..count], start)?;
        if left[..count] != right[..count] {
            return Ok(false);
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::checkpoint::watch::Watch;

    #[test]
    fn a_fingerprint_samples_the_weights_and_the_comparison_reads_them_all() {
        let folder = tempfile::tempdir().unwrap();
        let open = |name: &str, changed: Option<usize>| {
            let mut bytes = Vec::from_iter((0..9_000_001u32).map(|at| (at % 251) as u8));
            changed.into_iter().for_each(|at| bytes[at] ^= 1);
            std::fs::write(folder.path().join(name), bytes).unwrap();
            let file = Watch::default().add(&folder.path().join(name)).unwrap();
            WeightFiles(vec![WeightFile { file, tensor_starts: vec![9_000_001, 14_000] }])
        };
        let config = Fingerprint::of_config(json!({"a": 1, "b": {"c": 2, "d": 3}}));
        assert_eq!(config, Fingerprint::of_config(json!({"b": {"d": 3, "c": 2}, "a": 1})));
        let of = |files: &WeightFiles| files.fingerprint(config).unwrap();
        let (first, copy) = (open("first", None), open("copy", None));
        assert_eq!(of(&first).to_string(), "fp_e70c25e5e54ca935", "other releases compute this");
        assert!(of(&copy) == of(&first) && copy.are_identical(&first));
        assert_ne!(first.fingerprint(Fingerprint::of_config(json!({}))).unwrap(), of(&first));
        assert_ne!(of(&open("last", Some(9_000_000))), of(&first));
        assert_ne!(of(&open("tensor", Some(14_000))), of(&first));
        let between_samples = open("between", Some(5000));
        assert!(of(&between_samples) == of(&first) && !between_samples.are_identical(&first));
        std::fs::write(folder.path().join("first"), "replaced").unwrap();
        assert!(!first.are_identical(&copy));
    }
}
