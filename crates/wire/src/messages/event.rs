//! Converts an [`Event`] to output tensors and back. Its empty parts get no tensor.

use wingbeat_core::{Beam, Error, Event, Finish, Logprobs};

use crate::tensors::schema::*;
use crate::tensors::tensor::{PADDING, Row, WireTensor, pad, unpad};

const FINISHES: [(Finish, &str); 4] = [
    (Finish::EndToken, "end_token"),
    (Finish::StopWord, "stop_word"),
    (Finish::Length, "length"),
    (Finish::Cancelled, "cancelled"),
];

/// The tensors of the chosen tokens' log-probabilities, and of the alternatives' ids and values.
type LogprobSpecs = [&'static TensorSpec; 3];
const NEW: LogprobSpecs = [NEW_LOG_PROBS, NEW_TOP_IDS, NEW_TOP_LOG_PROBS];
const PROMPT: LogprobSpecs = [PROMPT_LOG_PROBS, PROMPT_TOP_IDS, PROMPT_TOP_LOG_PROBS];

pub fn encode(event: Event) -> Vec<WireTensor> {
    let Event { tokens, logprobs, prompt_logprobs, cached_tokens, beams, end } = event;
    let mut tensors = vec![WireTensor::scalar(CACHED_TOKENS, cached_tokens as u32)];
    if !tokens.is_empty() {
        tensors.push(WireTensor::list(NEW_IDS, tokens));
    }
    for ([chosen, ids, values], logprobs) in [(NEW, logprobs), (PROMPT, prompt_logprobs)] {
        if !logprobs.is_empty() {
            tensors.push(WireTensor::list(chosen, logprobs.iter().map(|position| position.chosen)));
        }
        if logprobs.iter().any(|position| !position.top.is_empty()) {
            let lines: Vec<_> = logprobs.into_iter().map(|position| position.top).collect();
            tensors.extend(encode_lines(ids, values, &lines));
        }
    }
    if !beams.is_empty() {
        let line = |beam: Beam| beam.tokens.into_iter().zip(beam.logprobs).collect();
        let lines: Vec<_> = beams.into_iter().map(line).collect();
        tensors.extend(encode_lines(BEAM_IDS, BEAM_LOG_PROBS, &lines));
    }
    tensors.extend(end.map(encode_end));
    tensors
}

pub fn decode(row: Row) -> Result<Event, Error> {
    let beams = decode_lines(BEAM_IDS, BEAM_LOG_PROBS, row)?.into_iter().map(|line| {
        let (tokens, logprobs) = line.into_iter().unzip();
        Beam { tokens, logprobs }
    });
    Ok(Event {
        tokens: row.list(NEW_IDS)?.unwrap_or_default(),
        logprobs: decode_logprobs(NEW, row)?,
        prompt_logprobs: decode_logprobs(PROMPT, row)?,
        cached_tokens: row.required::<u32>(CACHED_TOKENS)? as usize,
        beams: beams.collect(),
        end: decode_end(row)?,
    })
}

fn decode_logprobs([chosen, ids, values]: LogprobSpecs, row: Row) -> Result<Vec<Logprobs>, Error> {
    let mut lines = decode_lines(ids, values, row)?.into_iter();
    let position = |chosen| Logprobs { chosen, top: lines.next().unwrap_or_default() };
    Ok(row.list(chosen)?.unwrap_or_default().into_iter().map(position).collect())
}

/// Writes lines of (id, value) pairs, each padded to the length of the longest.
fn encode_lines(
    ids: &'static TensorSpec,
    values: &'static TensorSpec,
    lines: &[Vec<(u32, f32)>],
) -> [WireTensor; 2] {
    let width = lines.iter().map(Vec::len).fold(1, usize::max);
    let shape = [1, lines.len(), width];
    let pairs = || {
        let signed = |&(id, value): &(u32, f32)| (id as i32, value);
        lines.iter().flat_map(move |line| pad(line.iter().map(signed), (PADDING, 0.0), width))
    };
    [
        WireTensor::new(ids, &shape, pairs().map(|(id, _)| id)),
        WireTensor::new(values, &shape, pairs().map(|(_, value)| value)),
    ]
}

fn decode_lines(
    ids: &TensorSpec,
    values: &TensorSpec,
    row: Row,
) -> Result<Vec<Vec<(u32, f32)>>, Error> {
    let Some(&[_, _, width @ (1..)]) = row.tensor(ids).map(|tensor| tensor.shape.as_slice()) else {
        return Ok(Vec::new());
    };
    let all_ids: Vec<i32> = row.list(ids)?.unwrap_or_default();
    let all_values: Vec<f32> = row.list(values)?.unwrap_or_default();
    (all_ids.chunks(width as usize).zip(all_values.chunks(width as usize)))
        .map(|(line, values)| Ok(unpad(ids, line)?.into_iter().zip(values.to_vec()).collect()))
        .collect()
}

fn encode_end(end: Result<Finish, Error>) -> WireTensor {
    let (kind, subject, text) = match end {
        Ok(finish) => {
            let (_, name) =
                FINISHES.iter().find(|(known, _)| *known == finish).expect("all listed");
            return WireTensor::scalar(FINISH_REASON, name.as_bytes().to_vec());
        }
        Err(Error::Invalid { field, problem }) => ("invalid", field.to_string(), problem),
        Err(error @ Error::QueueFull { limit }) => {
            ("queue_full", limit.to_string(), error.to_string())
        }
        Err(Error::Unavailable(text)) => ("unavailable", String::new(), text),
        Err(Error::Internal(text)) => ("internal", String::new(), text),
    };
    WireTensor::list(ERROR, [kind.to_string(), subject, text].map(String::into_bytes))
}

fn decode_end(row: Row) -> Result<Option<Result<Finish, Error>>, Error> {
    if let Some(name) = row.scalar::<Vec<u8>>(FINISH_REASON)? {
        let known = FINISHES.iter().find(|(_, known)| known.as_bytes() == name);
        return Ok(Some(Ok(known.ok_or_else(|| FINISH_REASON.invalid("is unknown"))?.0)));
    }
    let Some(parts) = row.list::<Vec<u8>>(ERROR)? else { return Ok(None) };
    let parts: Vec<_> = parts.iter().map(|part| String::from_utf8_lossy(part)).collect();
    let [kind, subject, text] = parts.as_slice() else {
        return Err(ERROR.invalid("must hold three strings"));
    };
    Ok(Some(Err(match (kind.as_ref(), subject.parse()) {
        ("invalid", _) => Error::invalid(known_field(subject), text.as_ref()),
        ("queue_full", Ok(limit)) => Error::QueueFull { limit },
        ("unavailable", _) => Error::Unavailable(text.to_string()),
        _ => Error::Internal(text.to_string()),
    })))
}
