//! FasterTransformer's word lists. The first line holds the words' ids end to end, and the second
//! holds the offset at which each word ends.

use wingbeat_core::{Error, MAX_WORD_LIST_TOKENS};

use super::schema::TensorSpec;
use super::tensor::{PADDING, Row, WireTensor, natural, pad};

pub fn encode(spec: &'static TensorSpec, words: &[Vec<u32>]) -> WireTensor {
    let (mut ids, mut ends) = (Vec::new(), Vec::new());
    // No token id exceeds `i32::MAX`, so a word with a larger id could never match and is dropped.
    for word in words.iter().filter(|word| word.iter().all(|&id| i32::try_from(id).is_ok())) {
        ids.extend(word.iter().map(|&id| id as i32));
        ends.push(ids.len() as i32);
    }
    let width = ids.len().max(ends.len());
    WireTensor::new(spec, &[1, 2, width], pad(ids, 0, width).chain(pad(ends, PADDING, width)))
}

pub fn decode(spec: &TensorSpec, row: Row) -> Result<Vec<Vec<u32>>, Error> {
    let Some(tensor) = row.tensor(spec) else { return Ok(Vec::new()) };
    let &[_, 2, width] = tensor.shape.as_slice() else {
        return Err(
            spec.invalid(format!("must have the shape [rows, 2, n], not {:?}", tensor.shape))
        );
    };
    if width as usize > MAX_WORD_LIST_TOKENS {
        let problem = format!("{width} tokens exceed the limit of {MAX_WORD_LIST_TOKENS}");
        return Err(spec.invalid(problem));
    }
    let lines: Vec<i32> = row.list(spec)?.unwrap_or_default();
    let (ids, ends) = lines.split_at(width as usize);
    let (mut words, mut start) = (Vec::new(), 0);
    for end in ends.iter().filter_map(|&end| usize::try_from(end).ok()) {
        if end > ids.len() {
            return Err(
                spec.invalid(format!("the offset {end} is past the end of its {width} ids"))
            );
        }
        // Clients pad a list with offsets of 0 as well as with negative ones.
        if end == start || end == 0 {
            continue;
        }
        if end < start {
            return Err(spec.invalid(format!("offsets must not fall, but {end} follows {start}")));
        }
        words.push(ids[start..end].iter().map(|&id| natural(spec, id)).collect::<Result<_, _>>()?);
        start = end;
    }
    Ok(words)
}
