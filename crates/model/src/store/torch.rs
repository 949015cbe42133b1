//! The table of contents of a `pytorch_model.bin`: a zip archive of raw numbers, with a pickle that
//! says which belong to which weight.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rawzip::{CompressionMethod, ZipArchive};

use super::pickle::{Id, Pickle, Value};
use super::{Element, Entry};
use crate::Dtype;
use crate::checkpoint::watch::WatchedFile;

const MAX_PICKLE_BYTES: u64 = 100 << 20;
const MAX_WEIGHTS: usize = 200_000;
const MAX_NAME_BYTES: usize = 512;
const MAX_AXES: usize = 8;

pub fn entries(file: &File, source: &Arc<WatchedFile>) -> Result<Vec<(String, Entry)>> {
    let members = members(file.try_clone()?)?;
    let read = |place: &Range<u64>| {
        ensure!(place.end - place.start <= MAX_PICKLE_BYTES, "its pickle is too large");
        let mut bytes = vec![0; (place.end - place.start) as usize];
        file.read_exact_at(&mut bytes, place.start)?;
        Ok(bytes)
    };
    let order = members.get("byteorder").map(read).transpose()?;
    ensure!(order.is_none_or(|order| order == b"little"), "its numbers are big-endian");
    let bytes = read(members.get("data.pkl").context("it has no data.pkl")?)?;
    let (pickle, root) = Pickle::parse(&bytes)?;
    let contents = Contents { source, members, pickle };
    let entry = |pair: &[Id]| {
        let name = contents.pickle.text(pair[0])?;
        ensure!(name.len() <= MAX_NAME_BYTES, "a weight's name is too long");
        Ok((name.into(), contents.entry(pair[1]).with_context(|| format!("the weight {name}"))?))
    };
    let pairs = contents.pickle.items(root)?;
    ensure!(pairs.len() <= 2 * MAX_WEIGHTS, "it holds over {MAX_WEIGHTS} weights");
    pairs.chunks_exact(2).map(entry).collect()
}

/// The byte range of each member, keyed by its name within the archive's single top folder.
fn members(file: File) -> Result<HashMap<String, Range<u64>>> {
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let archive = ZipArchive::from_file(file, &mut buffer).context(
        "it is cut short, or older than PyTorch 1.6 (then load and save it with `transformers`)",
    )?;
    let (mut members, mut records) = (HashMap::new(), archive.entries(&mut buffer));
    while let Some(record) = records.next_entry()? {
        let name = String::from_utf8_lossy(record.file_path().as_ref()).into_owned();
        ensure!(
            record.compression_method() == CompressionMethod::STORE,
            "its member {name} is compressed, which `torch.save` never does"
        );
        let (start, end) = archive.get_entry(record.wayfinder())?.compressed_data_range();
        ensure!(start <= end && end <= archive.end_offset(), "its member {name} is cut short");
        members.extend(name.split_once('/').map(|(_, name)| (name.into(), start..end)));
    }
    Ok(members)
}

struct Contents<'a> {
    source: &'a Arc<WatchedFile>,
    members: HashMap<String, Range<u64>>,
    pickle: Pickle<'a>,
}

impl Contents<'_> {
    fn entry(&self, mut id: Id) -> Result<Entry> {
        if let ("_rebuild_parameter", &[tensor, ..]) = self.call(id)? {
            id = tensor;
        }
        let (storage, offset, shape, strides) = match self.call(id)? {
            ("_rebuild_tensor_v2", &[storage, offset, shape, strides, ..]) => {
                (storage, self.pickle.size(offset)?, self.sizes(shape)?, self.sizes(strides)?)
            }
            (other, _) => bail!("it is made by {other:.100}, and is not a plain tensor"),
        };
        ensure!(shape.len() == strides.len(), "its shape and strides disagree");
        let (element, place) = self.storage(storage)?;
        let Ok(bytes) = element.as_ref().map(|element| element.bytes() as u64) else {
            return Ok(Entry::in_file(self.source, 0, element, shape));
        };
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        let end = count.and_then(|count| count.checked_add(offset));
        let fits = end.is_some_and(|end| end as u64 <= (place.end - place.start) / bytes);
        let start = place.start.saturating_add((offset as u64).saturating_mul(bytes));
        Ok(match (&shape[..], &strides[..]) {
            _ if fits && is_row_major(&shape, &strides) => {
                Entry::in_file(self.source, start, element, shape)
            }
            // Converters often save a transposed view without making it contiguous.
            (&[rows @ (1..), columns @ (1..)], &[1, stride]) if fits && stride == rows => {
                Entry::in_file(self.source, start, element, vec![columns, rows]).transposed()
            }
            _ => Entry::in_file(self.source, 0, Err("scattered or missing numbers".into()), shape),
        })
    }

    /// The name of one of PyTorch's own constructors, and its arguments.
    fn call(&self, id: Id) -> Result<(&str, &[Id])> {
        let Value::Call { function, arguments } = self.pickle.values[id] else {
            bail!("it is not a tensor");
        };
        match self.pickle.values[function] {
            Value::Global("torch._utils", name) => Ok((name, self.pickle.items(arguments)?)),
            Value::Global(module, name) => {
                bail!("it would call {module:.100}.{name:.100}, and pickled code is never run")
            }
            _ => bail!("it is not a tensor"),
        }
    }

    fn storage(&self, id: Id) -> Result<(Result<Element, String>, Range<u64>)> {
        let Value::External(description) = self.pickle.values[id] else {
            bail!("it has no storage")
        };
        let &[_, kind, key, ..] = self.pickle.items(description)? else {
            bail!("it has no storage")
        };
        let element = match self.pickle.values[kind] {
            Value::Global("torch", "FloatStorage") => Ok(Element::Float(Dtype::F32)),
            Value::Global("torch", "HalfStorage") => Ok(Element::Float(Dtype::F16)),
            Value::Global("torch", "BFloat16Storage") => Ok(Element::Float(Dtype::Bf16)),
            Value::Global(_, other) => Err(format!("{other:.100}")),
            _ => bail!("its storage has no type"),
        };
        let member = format!("data/{:.100}", self.pickle.text(key)?);
        let place = self.members.get(&member).with_context(|| format!("{member} is missing"))?;
        Ok((element, place.clone()))
    }

    fn sizes(&self, id: Id) -> Result<Vec<usize>> {
        let items = self.pickle.items(id)?;
        ensure!(items.len() <= MAX_AXES, "it has too many axes");
        items.iter().map(|&size| self.pickle.size(size)).collect()
    }
}

fn is_row_major(shape: &[usize], strides: &[usize]) -> bool {
    let mut step = 1usize;
    shape.iter().zip(strides).rev().all(|(&size, &stride)| {
        let in_step = size == 1 || stride == step;
        step = step.saturating_mul(size);
        in_step
    })
}
