//! FasterTransformer's outputs: every row's prompt and new tokens, at full shape.

use wingbeat_core::{Beam, Error, Event, ValidRequest};

use crate::tensors::schema::*;
use crate::tensors::tensor::{Row, WireTensor, pad};

/// The most elements in `output_ids`: enough for 1,024 rows of 65,536 tokens.
const MAX_OUTPUT_IDS: usize = 1 << 26;
/// Each response of a stream repeats all earlier tokens, and Triton buffers what a client has not
/// read. If a stream's responses would total more ids than this, each one adds several tokens.
const MAX_STREAMED_IDS: usize = 1 << 23;

/// The rows of one request, as far as they have been generated.
pub struct Completions {
    rows: Vec<Completion>,
    /// The width of `input_ids`.
    prompt_width: usize,
    /// The largest `request_output_len`.
    new_width: usize,
    beam_width: usize,
    with_logprobs: bool,
    /// How many new tokens the last response showed.
    shown: usize,
}

struct Completion {
    /// This is empty if generation began from the start token.
    prompt: Vec<u32>,
    filler: u32,
    /// There is one beam, unless the row is a beam search.
    beams: Vec<Beam>,
    ended: bool,
}

impl Completions {
    pub fn new(rows: &[Row], requests: &[ValidRequest]) -> Result<Self, Error> {
        let width = |request: &ValidRequest| request.beam_search.as_ref().map_or(1, |b| b.width);
        let beam_width = width(&requests[0]);
        if requests.iter().any(|request| width(request) != beam_width) {
            return Err(BEAM_WIDTH.invalid("must be the same in every row"));
        }
        let row = |(row, request): (&Row, &ValidRequest)| {
            let length = row.required::<u32>(INPUT_LENGTHS)? as usize;
            Ok(Completion {
                prompt: request.prompt[..length].to_vec(),
                filler: request.end_tokens.first().copied().unwrap_or(0),
                beams: vec![Beam { tokens: Vec::new(), logprobs: Vec::new() }],
                ended: false,
            })
        };
        let completions = Self {
            rows: rows.iter().zip(requests).map(row).collect::<Result<_, Error>>()?,
            prompt_width: rows[0].tensor(INPUT_IDS).map_or(0, WireTensor::width),
            new_width: requests.iter().map(|request| request.max_tokens).fold(0, usize::max),
            beam_width,
            with_logprobs: requests[0].logprobs.is_some(),
            shown: 0,
        };
        let ids = completions.ids_per_response();
        if ids > MAX_OUTPUT_IDS {
            let problem = format!("would hold {ids} ids, over the limit of {MAX_OUTPUT_IDS}");
            return Err(OUTPUT_IDS.invalid(problem));
        }
        Ok(completions)
    }

    pub fn absorb(&mut self, row: usize, event: Event) {
        let row = &mut self.rows[row];
        row.beams[0].tokens.extend(event.tokens);
        row.beams[0].logprobs.extend(event.logprobs.iter().map(|position| position.chosen));
        if !event.beams.is_empty() {
            row.beams = event.beams;
        }
        row.ended = event.end.is_some();
    }

    /// Gives a stream's next partial response, once every row has come that far. Beams may change
    /// until the search ends, so they appear only in the last.
    pub fn advance(&mut self) -> Option<Vec<WireTensor>> {
        let stride = (self.ids_per_response() * self.new_width).div_ceil(MAX_STREAMED_IDS).max(1);
        let next = self.shown + stride;
        let length = |row: &Completion| row.beams[0].tokens.len();
        let reached = self.rows.iter().all(|row| row.ended || length(row) >= next);
        let is_last = self.rows.iter().all(|row| row.ended && length(row) <= next);
        (reached && !is_last && self.beam_width == 1).then(|| {
            self.shown = next;
            self.tensors(next)
        })
    }

    /// Gives the last response, once every row has ended.
    pub fn complete(&self) -> Option<Vec<WireTensor>> {
        self.rows.iter().all(|row| row.ended).then(|| self.tensors(self.new_width))
    }

    fn ids_per_response(&self) -> usize {
        self.rows.len() * self.beam_width * (self.prompt_width + self.new_width)
    }

    /// The outputs with at most `limit` new tokens in each beam.
    fn tensors(&self, limit: usize) -> Vec<WireTensor> {
        let (rows, beams) = (self.rows.len(), self.beam_width);
        let width = self.prompt_width + self.new_width;
        let lines = || {
            self.rows.iter().flat_map(|row| {
                (0..beams).map(move |beam| match row.beams.get(beam) {
                    Some(beam) => (row, start(&beam.tokens, limit), start(&beam.logprobs, limit)),
                    None => (row, &[][..], &[][..]),
                })
            })
        };
        let ids = lines().flat_map(|(row, new, _)| {
            pad(row.prompt.iter().chain(new).copied(), row.filler, width)
        });
        let lengths = lines().map(|(row, new, _)| (row.prompt.len() + new.len()) as i32);
        let prompt_lengths = lines().map(|(row, ..)| row.prompt.len() as i32);
        let mut tensors = vec![
            WireTensor::new(OUTPUT_IDS, &[rows, beams, width], ids),
            WireTensor::new(SEQUENCE_LENGTH, &[rows, beams], lengths),
            WireTensor::new(RESPONSE_INPUT_LENGTHS, &[rows, beams], prompt_lengths),
        ];
        if self.with_logprobs {
            let sums = lines().map(|(_, _, logprobs)| logprobs.iter().sum::<f32>());
            let each = lines()
                .flat_map(|(_, _, logprobs)| pad(logprobs.iter().copied(), 0.0, self.new_width));
            tensors.push(WireTensor::new(CUM_LOG_PROBS, &[rows, beams], sums));
            tensors.push(WireTensor::new(OUTPUT_LOG_PROBS, &[rows, beams, self.new_width], each));
        }
        tensors
    }
}

fn start<T>(values: &[T], limit: usize) -> &[T] {
    &values[..values.len().min(limit)]
}
