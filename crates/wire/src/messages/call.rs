//! Reads one Triton request into the engine's requests, and builds its responses from their events.

use wingbeat_core::{Bounds, Error, Event, Finish, ValidRequest};

use super::completions::Completions;
use super::fields::{ProxyFields, WingbeatFields, check_tokenizer};
use super::reply::Reply;
use super::request::{self, Defaults};
use crate::tensors::schema::*;
use crate::tensors::tensor::{Row, WireTensor};

/// The most bytes in one request's inputs together.
pub const MAX_INPUT_BYTES: u64 = 64 << 20;

pub enum Call {
    /// The proxy asks for the model's identity, limits and health. The error, if any, is why this
    /// model's tokenizer does not suit that proxy.
    Probe(Result<(), Error>),
    /// The proxy cancels its request that has this ticket, if it is still running.
    Cancel(u64),
    /// `requests` is empty if the call is refused, and `answer` then holds the error.
    Generate {
        requests: Vec<ValidRequest>,
        answer: ResponseBuilder,
        /// Only the proxy's calls have one.
        ticket: Option<u64>,
    },
}

pub fn probe(tokenizers: &[u64]) -> Vec<WireTensor> {
    let proxy = Some(ProxyFields::new(0));
    let fields =
        WingbeatFields { tokenizers: tokenizers.into(), proxy, ..WingbeatFields::default() };
    let mut inputs = generating_nothing(fields);
    inputs.push(WireTensor::scalar(IS_PROBE, true));
    inputs
}

pub fn cancellation(ticket: u64) -> Vec<WireTensor> {
    let proxy = Some(ProxyFields { cancels: true, ..ProxyFields::new(ticket) });
    generating_nothing(WingbeatFields { proxy, ..WingbeatFields::default() })
}

/// Adds to `fields` the three inputs that Triton requires of every request.
fn generating_nothing(fields: WingbeatFields) -> Vec<WireTensor> {
    let required = [INPUT_IDS, INPUT_LENGTHS, REQUEST_OUTPUT_LEN];
    let zeros = required.into_iter().map(|spec| WireTensor::scalar(spec, 0u32));
    zeros.chain([fields.tensor()]).collect()
}

impl Call {
    pub fn read(inputs: &[WireTensor], defaults: &Defaults, bounds: Bounds) -> Self {
        Self::try_read(inputs, defaults, bounds).unwrap_or_else(Self::refused)
    }

    pub fn refused(error: Error) -> Self {
        let answer = ResponseBuilder::failed(error);
        Self::Generate { requests: Vec::new(), answer, ticket: None }
    }

    fn try_read(inputs: &[WireTensor], defaults: &Defaults, bounds: Bounds) -> Result<Self, Error> {
        let rows: Vec<Row> = Row::all(inputs)?.take(MAX_ROWS + 1).collect();
        if !(1..=MAX_ROWS).contains(&rows.len()) {
            return Err(INPUT_IDS.invalid(format!("must have from 1 to {MAX_ROWS} rows")));
        }
        let in_any_row = |spec| {
            rows.iter().try_fold(false, |any, row| Ok(any | row.scalar(spec)?.unwrap_or(false)))
        };
        let (is_probe, fields) = (in_any_row(IS_PROBE)?, WingbeatFields::read(rows[0])?);
        if is_probe || fields.proxy.is_some() {
            let proxy = fields.proxy.unwrap_or_default();
            proxy.check_release()?;
            if is_probe {
                return Ok(Self::Probe(check_tokenizer(defaults.tokenizer, &fields.tokenizers)));
            }
            if proxy.cancels {
                return Ok(Self::Cancel(proxy.ticket));
            }
            let (requests, refusal) =
                match request::decode(rows[0], defaults).and_then(|it| it.validate(bounds)) {
                    Ok(request) => (vec![request], None),
                    Err(error) => (Vec::new(), Some(ending_in(error))),
                };
            let answer = ResponseBuilder::Events(refusal);
            return Ok(Self::Generate { requests, answer, ticket: Some(proxy.ticket) });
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
        Ok(Self::Generate { requests, answer, ticket: None })
    }
}

pub fn ending_in(error: Error) -> Event {
    Event { end: Some(Err(error)), ..Event::default() }
}

/// Gathers a call's events into responses.
pub enum ResponseBuilder {
    Completions(Completions),
    /// For the proxy: the events since the last response, merged into one. An error is sent as an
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
