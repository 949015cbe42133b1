//! A tensor's name, shape and bytes, and typed access to one row of a request's tensors.

use std::ops::Range;

use wingbeat_core::Error;

use super::spec::{DataType, TensorSpec};

/// What a tensor's element can be read as, or written from.
pub trait Element: Sized {
    const TYPE: DataType;
    /// `bytes` is one element of `data_type`.
    fn read(data_type: DataType, bytes: &[u8]) -> Result<Self, String>;
    fn write(self, out: &mut Vec<u8>);
}

/// Configs differ in the integer types that they declare, so any is read if its value fits.
macro_rules! integer_elements {
    ($($integer:ty => $data_type:ident),*) => {$(
        impl Element for $integer {
            const TYPE: DataType = DataType::$data_type;

            fn read(data_type: DataType, bytes: &[u8]) -> Result<Self, String> {
                use bytemuck::pod_read_unaligned as read;
                let value: i128 = match data_type {
                    DataType::U32 => read::<u32>(bytes).into(),
                    DataType::U64 => read::<u64>(bytes).into(),
                    DataType::I32 => read::<i32>(bytes).into(),
                    DataType::I64 => read::<i64>(bytes).into(),
                    other => return Err(wrong_type(Self::TYPE, other)),
                };
                let range = || format!("must be from {} to {}, not {value}", Self::MIN, Self::MAX);
                value.try_into().map_err(|_| range())
            }

            fn write(self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

integer_elements!(u32 => U32, u64 => U64, i32 => I32, i64 => I64);

impl Element for f32 {
    const TYPE: DataType = DataType::F32;

    fn read(data_type: DataType, bytes: &[u8]) -> Result<Self, String> {
        expect_type::<Self>(data_type).map(|()| bytemuck::pod_read_unaligned(bytes))
    }

    fn write(self, out: &mut Vec<u8>) {
        out.extend(self.to_le_bytes());
    }
}

impl Element for bool {
    const TYPE: DataType = DataType::Bool;

    fn read(data_type: DataType, bytes: &[u8]) -> Result<Self, String> {
        expect_type::<Self>(data_type).map(|()| bytes[0] != 0)
    }

    fn write(self, out: &mut Vec<u8>) {
        out.push(self.into());
    }
}

impl Element for Vec<u8> {
    const TYPE: DataType = DataType::Bytes;

    fn read(data_type: DataType, bytes: &[u8]) -> Result<Self, String> {
        expect_type::<Self>(data_type).map(|()| bytes.to_vec())
    }

    fn write(self, out: &mut Vec<u8>) {
        out.extend((self.len() as u32).to_le_bytes());
        out.extend(self);
    }
}

fn expect_type<T: Element>(data_type: DataType) -> Result<(), String> {
    if data_type == T::TYPE { Ok(()) } else { Err(wrong_type(T::TYPE, data_type)) }
}

fn wrong_type(expected: DataType, found: DataType) -> String {
    format!("must be {}, not {}", expected.name(), found.name())
}

/// A tensor whose bytes are known to fill its shape. The first dimension counts rows.
#[derive(Clone, Debug, PartialEq)]
pub struct WireTensor {
    pub spec: &'static TensorSpec,
    pub data_type: DataType,
    pub shape: Vec<i64>,
    bytes: Vec<u8>,
    /// Where each string starts and ends.
    strings: Vec<(usize, usize)>,
}

impl WireTensor {
    /// Checks a tensor that has arrived, which must be one of `specs`.
    pub fn received(
        specs: &[&'static TensorSpec],
        name: &str,
        data_type: &str,
        shape: Vec<i64>,
        bytes: Vec<u8>,
    ) -> Result<Self, Error> {
        let spec = *specs.iter().find(|spec| spec.name == name).ok_or_else(|| {
            Error::invalid("inputs", format!("Wingbeat does not implement the tensor {name:?}"))
        })?;
        let data_type = (DataType::ALL.into_iter().find(|known| known.name() == data_type))
            .ok_or_else(|| {
                spec.invalid(format!("must be {}, not {data_type}", spec.data_type.name()))
            })?;
        let count = (shape.iter())
            .try_fold(1usize, |count, &size| count.checked_mul(size.try_into().ok()?))
            .filter(|_| shape.first().is_some_and(|&rows| rows > 0));
        let strings = match (count, data_type.size()) {
            (Some(count), Some(size)) => {
                (count.checked_mul(size) == Some(bytes.len())).then(Vec::new)
            }
            (Some(count), None) if count > MAX_STRINGS => {
                return Err(
                    spec.invalid(format!("has {count} strings; the limit is {MAX_STRINGS}"))
                );
            }
            (Some(count), None) => find_strings(&bytes, count),
            (None, _) => None,
        };
        let strings = strings.ok_or_else(|| {
            spec.invalid(format!("{} bytes are not rows of the shape {shape:?}", bytes.len()))
        })?;
        Ok(Self { spec, data_type, shape, bytes, strings })
    }

    pub fn new<T: Element>(
        spec: &'static TensorSpec,
        shape: &[usize],
        values: impl IntoIterator<Item = T>,
    ) -> Self {
        let (mut bytes, mut strings) = (Vec::new(), Vec::new());
        for value in values {
            let start = bytes.len();
            value.write(&mut bytes);
            if T::TYPE == DataType::Bytes {
                strings.push((start + 4, bytes.len()));
            }
        }
        let shape = shape.iter().map(|&size| size as i64).collect();
        Self { spec, data_type: T::TYPE, shape, bytes, strings }
    }

    /// Makes one row of one value.
    pub fn scalar<T: Element>(spec: &'static TensorSpec, value: T) -> Self {
        Self::new(spec, &[1, 1], [value])
    }

    /// Makes one row of any length.
    pub fn list<T: Element>(
        spec: &'static TensorSpec,
        values: impl IntoIterator<Item = T>,
    ) -> Self {
        let values: Vec<T> = values.into_iter().collect();
        Self::new(spec, &[1, values.len()], values)
    }

    /// All of its elements, whatever its shape.
    pub fn values<T: Element>(&self) -> Result<Vec<T>, Error> {
        self.read(0..self.rows() * self.width())
    }

    fn read<T: Element>(&self, indices: Range<usize>) -> Result<Vec<T>, Error> {
        let values = indices.map(|index| T::read(self.data_type, self.element(index)));
        values.collect::<Result<_, _>>().map_err(|problem| self.spec.invalid(problem))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn rows(&self) -> usize {
        self.shape[0] as usize
    }

    /// The number of elements in a row.
    pub fn width(&self) -> usize {
        self.shape[1..].iter().product::<i64>() as usize
    }

    fn element(&self, index: usize) -> &[u8] {
        let (start, end) = match self.data_type.size() {
            Some(size) => (index * size, (index + 1) * size),
            None => self.strings[index],
        };
        &self.bytes[start..end]
    }
}

/// No tensor has more than a few strings in a row.
const MAX_STRINGS: usize = 1 << 16;

fn find_strings(bytes: &[u8], count: usize) -> Option<Vec<(usize, usize)>> {
    let mut end = 0;
    let strings = (0..count).map(|_| {
        let start = end + 4;
        end = start + u32::from_le_bytes(*bytes.get(end..)?.first_chunk()?) as usize;
        Some((start, end))
    });
    strings.collect::<Option<Vec<_>>>().filter(|_| end == bytes.len())
}

/// One row across several tensors. An absent tensor reads as `None`.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    tensors: &'a [WireTensor],
    index: usize,
}

impl<'a> Row<'a> {
    /// Every row of the tensors, which must agree on how many there are.
    pub fn all(tensors: &'a [WireTensor]) -> Result<impl Iterator<Item = Self>, Error> {
        let rows = tensors.first().map_or(0, WireTensor::rows);
        if let Some(odd) = tensors.iter().find(|tensor| tensor.rows() != rows) {
            let first = tensors[0].spec.name;
            return Err(odd
                .spec
                .invalid(format!("has {} rows, but {first} has {rows}", odd.rows())));
        }
        Ok((0..rows).map(move |index| Self { tensors, index }))
    }

    pub fn tensor(self, spec: &TensorSpec) -> Option<&'a WireTensor> {
        self.tensors.iter().find(|tensor| tensor.spec.name == spec.name)
    }

    pub fn list<T: Element>(self, spec: &TensorSpec) -> Result<Option<Vec<T>>, Error> {
        let Some(tensor) = self.tensor(spec) else { return Ok(None) };
        let width = tensor.width();
        tensor.read(self.index * width..(self.index + 1) * width).map(Some)
    }

    pub fn scalar<T: Element>(self, spec: &TensorSpec) -> Result<Option<T>, Error> {
        match self.tensor(spec).map(WireTensor::width) {
            None | Some(1) => Ok(self.list(spec)?.and_then(|mut values| values.pop())),
            Some(width) => Err(spec.invalid(format!("must have one value in a row, not {width}"))),
        }
    }

    pub fn required<T: Element>(self, spec: &TensorSpec) -> Result<T, Error> {
        self.scalar(spec)?.ok_or_else(|| spec.invalid("is missing"))
    }

    /// A list of ids that [`PADDING`] fills to the tensor's width.
    pub fn padded_ids(self, spec: &TensorSpec) -> Result<Option<Vec<u32>>, Error> {
        self.list(spec)?.map(|ids| unpad(spec, &ids)).transpose()
    }
}

pub const PADDING: i32 = -1;

pub fn unpad(spec: &TensorSpec, ids: &[i32]) -> Result<Vec<u32>, Error> {
    let length = ids.iter().rposition(|&id| id != PADDING).map_or(0, |last| last + 1);
    ids[..length].iter().map(|&id| natural(spec, id)).collect()
}

pub fn natural(spec: &TensorSpec, value: i32) -> Result<u32, Error> {
    value.try_into().map_err(|_| spec.invalid(format!("must not be negative, but holds {value}")))
}

/// Yields `values`, and then `filler` up to `width`.
pub fn pad<T: Clone>(
    values: impl IntoIterator<Item = T>,
    filler: T,
    width: usize,
) -> impl Iterator<Item = T> {
    values.into_iter().chain(std::iter::repeat(filler)).take(width)
}
