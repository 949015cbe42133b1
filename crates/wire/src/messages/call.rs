//! One Triton request: what its inputs ask of the engine, and the responses that its events make.

use wingbeat_core::{Bounds, Error, Event, Finish, ValidRequest};

use super::completions::Completions;
use super::request::Defaults;
use super::{event, request};
use crate::tensors::schema::*;
use crate::tensors::tensor::{Row, WireTensor};

/// The most bytes in one request's inputs together.
pub const MAX_INPUT_BYTES: u64 = 64 << 20;

pub enum Call {
    /// Asks for the engine's health and bounds, and generates nothing.
    Probe,
    /// Stops the running call that has this ticket, if there is one.
    Cancel(u64),
    Generate {
        requests: Vec<ValidRequest>,
        answer: ResponseBuilder,
        ticket: Option<u64>,
    },
    Refused(ResponseBuilder),
}

pub fn probe() -> Vec<WireTensor> {
    generating_nothing(WireTensor::scalar(IS_PROBE, true))
}

pub fn cancellation(ticket: u64) -> Vec<WireTensor> {
    generating_nothing(WireTensor::scalar(CANCEL_TICKET, ticket))
}

/// Adds to `input` the three inputs that Triton requires of every request.
fn generating_nothing(input: WireTensor) -> Vec<WireTensor> {
    let required = [INPUT_IDS, INPUT_LENGTHS, REQUEST_OUTPUT_LEN];
    required.into_iter().map(|port| WireTensor::scalar(port, 0u32)).chain([input]).collect()
}

impl Call {
    pub fn read(inputs: &[WireTensor], defaults: &Defaults, bounds: Bounds) -> Self {
        Self::try_read(inputs, defaults, bounds)
            .unwrap_or_else(|error| Self::Refused(ResponseBuilder::failed(error)))
    }

    fn try_read(inputs: &[WireTensor], defaults: &Defaults, bounds: Bounds) -> Result<Self, Error> {
        let rows: Vec<Row> = Row::all(inputs)?.take(MAX_ROWS + 1).collect();
        if !(1..=MAX_ROWS).contains(&rows.len()) {
            return Err(INPUT_IDS.invalid(format!("must have from 1 to {MAX_ROWS} rows")));
        }
        let in_any_row = |port| {
            rows.iter().try_fold(false, |any, row| Ok(any | row.scalar(port)?.unwrap_or(false)))
        };
        if in_any_row(IS_PROBE)? {
            return Ok(Self::Probe);
        }
        if let Some(ticket) = rows[0].scalar(CANCEL_TICKET)? {
            return Ok(Self::Cancel(ticket));
        }
        let ticket = rows[0].scalar(TICKET)?;
        if in_any_row(IS_RETURN_EVENTS)? {
            let [row] = rows[..] else {
                return Err(IS_RETURN_EVENTS.invalid("takes one row only"));
            };
            return Ok(match request::decode(row, defaults).and_then(|r| r.validate(bounds)) {
                Ok(request) => Self::Generate {
                    requests: vec![request],
                    answer: ResponseBuilder::Events(None),
                    ticket,
                },
                Err(error) => Self::Refused(ResponseBuilder::Events(Some(ending_in(error)))),
            });
        }
        let for_events = [NUM_TOP_LOG_PROBS, NUM_PROMPT_TOP_LOG_PROBS];
        if let Some(port) = for_events.into_iter().find(|port| rows[0].tensor(port).is_some()) {
            return Err(port.invalid("needs is_return_events"));
        }
        // The outputs have a line for every row or for none.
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
        let completions = Completions::new(&rows, &requests)?;
        Ok(Self::Generate { requests, answer: ResponseBuilder::Completions(completions), ticket })
    }
}

pub fn ending_in(error: Error) -> Event {
    Event { end: Some(Err(error)), ..Event::default() }
}

/// Gathers a call's events into responses.
pub enum ResponseBuilder {
    Completions(Completions),
    /// Holds the events since the last response, merged into one. A failure travels as an event,
    /// which keeps its details.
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
                    None => Response::Partial(event::encode(merged)),
                    Some(end) => {
                        let succeeded = !matches!(end, Ok(Finish::Cancelled) | Err(_));
                        Response::Last { outputs: event::encode(merged), succeeded }
                    }
                })
            }
        }
    }
}
