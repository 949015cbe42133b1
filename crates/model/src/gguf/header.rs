//! Reads a GGUF's header: its metadata and its table of tensors. The file is untrusted, so each
//! count is checked against the remaining bytes before any memory is allocated for it.

use std::fs::File;
use std::io::{BufReader, Read, Take};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

const MAGIC: &[u8; 4] = b"GGUF";
/// For scale, the largest vocabularies take a fifth of `HEADER_BYTES` and two thirds of `VALUES`.
pub const HEADER_BYTES: u64 = 64 << 20;
const VALUES: u64 = 1 << 21;
const KEYS: u64 = 1 << 12;
const TENSORS: u64 = 1 << 16;
const AXES: u64 = 4;
const USUAL_ALIGNMENT: u64 = 32;

pub struct Header {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<Listed>,
    pub file_bytes: u64,
}

pub struct Listed {
    pub name: String,
    /// The outermost axis comes first, as in safetensors.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// The offset of the tensor's data from the start of the file.
    pub start: u64,
}

impl Header {
    pub fn read(file: &File) -> Result<Self> {
        let file_bytes = file.metadata()?.len();
        let limit = file_bytes.min(HEADER_BYTES);
        let mut reader = Reader { bytes: BufReader::new(file).take(limit), values_left: VALUES };
        ensure!(reader.array().is_ok_and(|magic| &magic == MAGIC), "it is not a GGUF file");
        let version = u32::from_le_bytes(reader.array()?);
        ensure!(matches!(version, 2 | 3), "only little-endian GGUF of version 2 or 3 is read");
        let (tensors, keys) = (reader.count(TENSORS, "tensors")?, reader.count(KEYS, "keys")?);

        let mut metadata = Map::new();
        for _ in 0..keys {
            let key = reader.string()?;
            let value = reader.typed_value().with_context(|| format!("at the key {key:.100?}"))?;
            metadata.insert(key, value);
        }
        let mut tensors = (0..tensors).map(|_| reader.listed()).collect::<Result<Vec<_>>>()?;
        let alignment =
            metadata.get("general.alignment").map_or(Some(USUAL_ALIGNMENT), Value::as_u64);
        let alignment = alignment.filter(|&bytes| bytes.is_power_of_two() && bytes <= HEADER_BYTES);
        let alignment = alignment.context("general.alignment is not a power of two")?;
        let data = (limit - reader.bytes.limit()).next_multiple_of(alignment);
        tensors.iter_mut().for_each(|tensor| tensor.start = tensor.start.saturating_add(data));
        Ok(Self { metadata, tensors, file_bytes })
    }
}

struct Reader<'a> {
    bytes: Take<BufReader<&'a File>>,
    values_left: u64,
}

const CUT: &str = "it is cut short, or its header is too large";

impl Reader<'_> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.bytes.read_exact(&mut bytes).ok().context(CUT)?;
        Ok(bytes)
    }

    fn count(&mut self, most: u64, of: &str) -> Result<u64> {
        let count = u64::from_le_bytes(self.array()?);
        ensure!(count <= most, "it claims {count} {of}, where at most {most} can be");
        ensure!(count <= self.bytes.limit(), CUT);
        Ok(count)
    }

    fn string(&mut self) -> Result<String> {
        let mut bytes = vec![0; self.count(HEADER_BYTES, "bytes of text")? as usize];
        self.bytes.read_exact(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    fn typed_value(&mut self) -> Result<Value> {
        const LIST: u32 = 9;
        let kind = u32::from_le_bytes(self.array()?);
        if kind != LIST {
            return self.value(kind);
        }
        let kind = u32::from_le_bytes(self.array()?);
        let count = self.count(self.values_left, "more values")?;
        self.values_left -= count;
        (0..count).map(|_| self.value(kind)).collect()
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => u32::from_le_bytes(self.array()?).into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            7 => (self.array()? != [0]).into(),
            8 => self.string()?.into(),
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            other => bail!("a value has the type {other}, which cannot stand there"),
        })
    }

    fn listed(&mut self) -> Result<Listed> {
        let name = self.string()?;
        let axes = u32::from_le_bytes(self.array()?).into();
        ensure!((1..=AXES).contains(&axes), "the tensor {name:.100?} has {axes} axes");
        let size = |_| Ok(usize::try_from(u64::from_le_bytes(self.array()?))?);
        let mut shape = (0..axes).map(size).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let type_id = u32::from_le_bytes(self.array()?);
        Ok(Listed { name, shape, type_id, start: u64::from_le_bytes(self.array()?) })
    }
}
