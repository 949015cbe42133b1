//! Reads FasterTransformer's weight files: raw arrays with no header, stored as inputs by outputs
//! and split into tensor-parallel shards.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Folder;
use crate::checkpoint::config::Config;
use crate::checkpoint::files::file_size;
use crate::checkpoint::watch::Watch;
use crate::store::{Element, Entry, Store, raw_tensor};
use crate::{Dtype, Tensor};

impl Folder {
    /// `config` is the result of [`Folder::config`], with its family's defaults and field names.
    pub fn store(&self, config: &Config, watch: &Watch) -> Result<Store> {
        let parameters = &self.parameters;
        let shards = parameters.optional_size("tensor_para_size")?.unwrap_or(1);
        let (hidden, inner) = (config.size("hidden_size")?, config.size("intermediate_size")?);
        ensure!(
            hidden.is_multiple_of(shards) && inner.is_multiple_of(shards),
            parameters.fault("tensor_para_size", format!("it must divide {hidden} and {inner}"))
        );
        let folder = self.weights_folder(shards)?;
        let dtype = file_dtype(&folder, hidden);
        let mut reader =
            Reader { watch, folder, dtype, shards, hidden, inner, weights: Vec::new() };
        reader.outer_weights(config.size("vocab_size")?)?;
        for layer in 0..config.size("num_hidden_layers")? {
            reader.layer(layer)?;
        }
        // With `is_half`, f32 files hold values that came from f16 and are meant to run in f16.
        let stored = if parameters.get("is_half")? == Some(1) { Dtype::F16 } else { dtype };
        let entry = |(name, shape, tensor)| (name, Entry::new(shape, stored, tensor));
        Ok(Store::new(BTreeMap::from_iter(reader.weights.into_iter().map(entry))))
    }
}

/// The files do not state their type, so it is inferred from their sizes. A majority of three norm
/// files decides, in case one is damaged.
fn file_dtype(folder: &std::path::Path, hidden: usize) -> Dtype {
    let norms = ["final_layernorm.weight", "final_layernorm.bias", "layers.0.input_layernorm.bias"];
    let sizes = norms.map(|name| file_size(&folder.join(format!("model.{name}.bin"))).ok());
    let halves = sizes.iter().filter(|&&size| size == Some(2 * hidden as u64)).count();
    if halves >= 2 { Dtype::F16 } else { Dtype::F32 }
}

struct Reader<'a> {
    watch: &'a Watch,
    folder: PathBuf,
    dtype: Dtype,
    shards: usize,
    hidden: usize,
    inner: usize,
    weights: Vec<(String, Vec<usize>, Tensor)>,
}

impl Reader<'_> {
    /// Reads the embedding, the output layer and the final norm. The files may be longer than
    /// `vocab` rows, since a config may state the tokenizer's unpadded size.
    fn outer_weights(&mut self, vocab: usize) -> Result<()> {
        self.matrix("wte.weight", self.open("wte", vocab, self.hidden, true)?);
        self.matrix("lm_head.weight", self.open("lm_head.weight", vocab, self.hidden, true)?);
        self.vector("lm_head.bias", self.open("lm_head.bias", 1, vocab, true)?);
        self.norm("ln_f", "final_layernorm")
    }

    fn layer(&mut self, layer: usize) -> Result<()> {
        let (hidden, inner) = (self.hidden, self.inner);
        let (hidden_share, inner_share) = (hidden / self.shards, inner / self.shards);
        let (ours, file) =
            (|name| format!("h.{layer}.{name}"), |name| format!("layers.{layer}.{name}"));
        self.norm(&ours("ln_1"), &file("input_layernorm"))?;

        let qkv = self.transposed_shards(
            &file("attention.query_key_value.weight"),
            hidden,
            3 * hidden_share,
        )?;
        let names = ["attn.q_proj.weight", "attn.k_proj.weight", "attn.v_proj.weight"];
        for (part, name) in names.into_iter().enumerate() {
            let rows = part * hidden_share..(part + 1) * hidden_share;
            let shards = qkv.iter().map(|shard| shard.slice(rows.clone()));
            self.matrix(&ours(name), Tensor::stack(shards.collect()));
        }
        let output =
            self.transposed_shards(&file("attention.dense.weight"), hidden_share, hidden)?;
        self.matrix(&ours("attn.out_proj.weight"), Tensor::join(output));

        let up = self.transposed_shards(&file("mlp.dense_h_to_4h.weight"), hidden, inner_share)?;
        self.matrix(&ours("mlp.fc_in.weight"), Tensor::stack(up));
        let bias = self.shards(&file("mlp.dense_h_to_4h.bias"), 1, inner_share)?;
        self.vector(&ours("mlp.fc_in.bias"), Tensor::join(bias));
        let down =
            self.transposed_shards(&file("mlp.dense_4h_to_h.weight"), inner_share, hidden)?;
        self.matrix(&ours("mlp.fc_out.weight"), Tensor::join(down));
        let bias = self.open(&file("mlp.dense_4h_to_h.bias"), 1, hidden, false)?;
        self.vector(&ours("mlp.fc_out.bias"), bias);
        Ok(())
    }

    fn norm(&mut self, name: &str, file: &str) -> Result<()> {
        for part in ["weight", "bias"] {
            let values = self.open(&format!("{file}.{part}"), 1, self.hidden, false)?;
            self.vector(&format!("{name}.{part}"), values);
        }
        Ok(())
    }

    fn matrix(&mut self, name: &str, tensor: Tensor) {
        self.weights.push((name.into(), vec![tensor.rows, tensor.columns], tensor));
    }

    fn vector(&mut self, name: &str, tensor: Tensor) {
        self.weights.push((name.into(), vec![tensor.columns], tensor));
    }

    /// Each shard, transposed to outputs by inputs.
    fn transposed_shards(&self, name: &str, inputs: usize, outputs: usize) -> Result<Vec<Tensor>> {
        Ok(self.shards(name, inputs, outputs)?.iter().map(Tensor::transposed).collect())
    }

    fn shards(&self, name: &str, rows: usize, columns: usize) -> Result<Vec<Tensor>> {
        let shard = |rank| self.open(&format!("{name}.{rank}"), rows, columns, false);
        (0..self.shards).map(shard).collect()
    }

    fn open(&self, name: &str, rows: usize, columns: usize, may_be_longer: bool) -> Result<Tensor> {
        let path = self.folder.join(format!("model.{name}.bin"));
        let expected = (rows * columns * self.dtype.bytes()) as u64;
        let (shown, dtype) = (path.display(), self.dtype.name());
        let due = format!("{expected} bytes ({rows} by {columns} in {dtype})");
        let advice = "unpack or convert the model again, and check config.pbtxt against it";
        ensure!(path.exists(), "{shown} is missing; it should have {due}; {advice}");
        let (file, size) = (self.watch.add(&path)?, file_size(&path)?);
        ensure!(
            size == expected || may_be_longer && size > expected,
            "{shown} has {size} bytes; it should have {due}; {advice}"
        );
        Ok(raw_tensor(file, 0, Element::Float(self.dtype), rows, columns))
    }
}
