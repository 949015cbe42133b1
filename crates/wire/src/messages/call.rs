//! Reads one Triton request into the engine's requests, and builds its responses from their events.

use wingbeat_core::{Bounds, Error, Event, Finish, ValidRequest};

use super::completions::Completions;
use super::fields::{WingbeatFields, check_tokenizer};
use super::reply::Reply;
use super::request::{self, Defaults};
use crate::tensors::schema::*;
use crate::tensors::tensor::{Row, WireTensor};

/// The most bytes in one request's inputs together.
pub const MAX_INPUT_BYTES: u64 = 64 << 20;

pub enum Call {
    /// Asks for the model's limits and health. `tokenizer` says whether the model's suits the client.
    Probe { tokenizer: Result<(), Error>, from_proxy: bool },
    /// Cancels the request that has this ticket, if it is still running.
    Cancel(u64),
    /// `requests` is empty if the call is refused, and `answer` then holds the error.
    Generate {
        requests: Vec<ValidRequest>,
        answer: ResponseBuilder,
        ticket: Option<u64>,
        from_proxy: bool,
    },
}

pub fn probe(tokenizers: &[u64]) -> Vec<WireTensor> {
    generating_nothing([
        WireTensor::scalar(IS_PROBE, true),
        WingbeatFields::from_proxy(tokenizers).tensor(),
    ])
}

pub fn cancellation(ticket: u64) -> Vec<WireTensor> {
    generating_nothing([WireTensor::scalar(CANCEL_TICKET, ticket)])
}

/// Adds the three inputs that Triton requires of every request.
fn generating_nothing(inputs: impl IntoIterator<Item = WireTensor>) -> Vec<WireTensor> {
    let required = [INPUT_IDS, INPUT_LENGTHS, REQUEST_OUTPUT_LEN];
    required.into_iter().map(|spec| WireTensor::scalar(spec, 0u32)).chain(inputs).collect()
}

impl Call {
    pub fn read(inputs: &[WireTensor], defaults: &Defaults, bounds: Bounds) -> Self {
        Self::try_read(inputs, defaults, bounds).unwrap_or_else(Self::refused)
    }

    pub fn refused(error: Error) -> Self {
        let answer = ResponseBuilder::failed(error);
        Self::Generate { requests: Vec::new(), answer, ticket: None, from_proxy: false }
    }

    fn try_read(inputs: &[WireTensor], defaults: &Defaults, bounds: Bounds) -> Result<Self, Error> {
        let rows: Vec<Row> = Row::all(inputs)?.take(MAX_ROWS + 1).collect();
        if !(1..=MAX_ROWS).contains(&rows.len()) {
            return Err(INPUT_IDS.invalid(format!("must have from 1 to {MAX_ROWS} rows")));
        }
        let in_any_row = |spec| {
            rows.iter().try_fold(false, |any, row| Ok(any | row.scalar(spec)?.unwrap_or(false)))
        };
        let fields = WingbeatFields::read(rows[0])?;
        fields.check_release()?;
        let from_proxy = fields.proxy_release.is_some();
        if in_any_row(IS_PROBE)? {
            let tokenizer = check_tokenizer(defaults.tokenizer, &fields.tokenizers);
            return Ok(Self::Probe { tokenizer, from_proxy });
        }
        if let Some(ticket) = rows[0].scalar(CANCEL_TICKET)? {
            return Ok(Self::Cancel(ticket));
        }
        let ticket = rows[0].scalar(TICKET)?;
        if in_any_row(IS_RETURN_EVENTS)? {
            if rows.len() > 1 {
                return Err(IS_RETURN_EVENTS.invalid("takes one row only"));
            }
            let (requests, refusal) =
                match request::decode(rows[0], defaults).and_then(|it| it.validate(bounds)) {
                    Ok(request) => (vec![request], None),
                    Err(error) => (Vec::new(), Some(ending_in(error))),
                };
            let answer = ResponseBuilder::Events(refusal);
            return Ok(Self::Generate { requests, answer, ticket, from_proxy });
        }
        let for_events = [NUM_TOP_LOG_PROBS, NUM_PROMPT_TOP_LOG_PROBS];
        if let Some(spec) = for_events.into_iter().find(|spec| rows[0].tensor(spec).is_some()) {
            return Err(spec.invalid("needs is_return_events"));
        }
        // The output tensors hold log-probabilities for every row or for none.
        let logprobs = in_any_row(IS_RETURN_LOG_PROBS)?.then_some(0);
        let mut requests = Vec::with_capacity(rows.len());
        let group = fastrand::u64(1..);
        for &row in &rows {
            let mut request = request::decode(row, defaults)?;
            request.logprobs = logprobs;
            if request.priority.group == 0 {
                request.priority.group = group;
            }
            requests.push(request.validate(bounds)?);
        }
        let answer = ResponseBuilder::Completions(Completions::new(&rows, &requests)?);
        Ok(Self::Generate { requests, answer, ticket, from_proxy })
    }
}

pub fn ending_in(error: Error) -> Event {
    Event { end: Some(Err(error)), ..Event::default() }
}

/// Gathers a call's events into responses.
pub enum ResponseBuilder {
    Completions(Completions),
    /// The events since the last response, merged into one. An error is sent as an
    /// event too, since Triton's own errors would lose its kind and its field.
    Events(Option<Event>),
    Failed(Failure),
}

/// The reason why a request gets an error from Triton in place of outputs.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    Cancelled,
    Error(Error),
}

#[derive(Debug, PartialEq)]
pub enum Response {
    Partial(Vec<WireTensor>),
    Last { outputs: Vec<WireTensor>, succeeded: bool },
    Failed(Failure),
}

impl ResponseBuilder {
    pub fn failed(error: Error) -> Self {
        Self::Failed(Failure::Error(error))
    }

    pub fn absorb(&mut self, row: usize, event: Event) {
        match (&mut *self, &event.end) {
            (Self::Failed(_), _) => {}
            (Self::Completions(_), Some(Ok(Finish::Cancelled))) => {
                *self = Self::Failed(Failure::Cancelled);
            }
            (Self::Completions(_), Some(Err(error))) => {
                *self = Self::failed(error.clone());
            }
            (Self::Completions(completions), _) => completions.absorb(row, event),
            (Self::Events(None), _) => *self = Self::Events(Some(event)),
            (Self::Events(Some(merged)), _) => {
                let Event { tokens, logprobs, prompt_logprobs, cached_tokens, beams, end } = event;
                merged.tokens.extend(tokens);
                merged.logprobs.extend(logprobs);
                merged.prompt_logprobs.extend(prompt_logprobs);
                merged.beams.extend(beams);
                (merged.cached_tokens, merged.end) = (cached_tokens, end);
            }
        }
    }

    /// The next response that is ready. Only a model that streams has partial ones.
    pub fn next_response(&mut self, streams: bool) -> Option<Response> {
        match self {
            Self::Failed(failure) => Some(Response::Failed(failure.clone())),
            Self::Completions(completions) => {
                if let Some(outputs) = streams.then(|| completions.advance()).flatten() {
                    return Some(Response::Partial(outputs));
                }
                completions.complete().map(|outputs| Response::Last { outputs, succeeded: true })
            }
            Self::Events(merged) => {
                let merged = merged.take_if(|event| streams || event.end.is_some())?;
                Some(match &merged.end {
                    None => Response::Partial(Reply::of(merged).outputs()),
                    Some(end) => {
                        let succeeded = !matches!(end, Ok(Finish::Cancelled) | Err(_));
                        Response::Last { outputs: Reply::of(merged).outputs(), succeeded }
                    }
                })
            }
        }
    }
}
