//! The protobuf message in the output `wingbeat_reply`, with which the backend answers the proxy.

use prost::Message;
use wingbeat_core::{Beam, Error, Event, Finish, Logprobs};

use crate::tensors::schema::{WINGBEAT_REPLY, known_field};
use crate::tensors::tensor::{Row, WireTensor};

/// A reply with no event is a heartbeat.
#[derive(Clone, PartialEq, Message)]
pub struct Reply {
    /// The model's identity as JSON, in the first reply of each call.
    #[prost(string, optional, tag = "1")]
    pub identity: Option<String>,
    /// The answer to a probe, if the engine is healthy.
    #[prost(message, optional, tag = "2")]
    pub limits: Option<ModelLimits>,
    #[prost(message, optional, tag = "3")]
    event: Option<EventMessage>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct ModelLimits {
    #[prost(uint64, tag = "1")]
    pub vocab_size: u64,
    #[prost(uint64, tag = "2")]
    pub context_length: u64,
    /// The default of `--editor-context` for the backend's device and model.
    #[prost(uint64, tag = "3")]
    pub editor_context: u64,
}

#[derive(Clone, PartialEq, Message)]
struct EventMessage {
    #[prost(uint32, repeated, tag = "1")]
    tokens: Vec<u32>,
    #[prost(message, repeated, tag = "2")]
    logprobs: Vec<ScoredTokens>,
    #[prost(message, repeated, tag = "3")]
    prompt_logprobs: Vec<ScoredTokens>,
    #[prost(uint64, tag = "4")]
    cached_tokens: u64,
    #[prost(message, repeated, tag = "5")]
    beams: Vec<ScoredTokens>,
    /// Only the last event has this: the kind of its end, and an error's subject and message.
    #[prost(string, repeated, tag = "6")]
    end: Vec<String>,
}

/// The tokens of a beam, or the likeliest tokens at one position.
#[derive(Clone, PartialEq, Message)]
struct ScoredTokens {
    #[prost(uint32, repeated, tag = "1")]
    tokens: Vec<u32>,
    #[prost(float, repeated, tag = "2")]
    logprobs: Vec<f32>,
    /// The log-probability of the token at this position. It is `required` so that -0.0 keeps its
    /// sign.
    #[prost(float, required, tag = "3")]
    chosen: f32,
}

impl Reply {
    pub fn of(event: Event) -> Self {
        let Event { tokens, logprobs, prompt_logprobs, cached_tokens, beams, end } = event;
        let position = |Logprobs { chosen, top }| {
            let (tokens, logprobs) = top.into_iter().unzip();
            ScoredTokens { tokens, logprobs, chosen }
        };
        let beam = |Beam { tokens, logprobs }| ScoredTokens { tokens, logprobs, chosen: 0.0 };
        let event = EventMessage {
            tokens,
            logprobs: logprobs.into_iter().map(position).collect(),
            prompt_logprobs: prompt_logprobs.into_iter().map(position).collect(),
            cached_tokens: cached_tokens as u64,
            beams: beams.into_iter().map(beam).collect(),
            end: end.map(encode_end).unwrap_or_default(),
        };
        Self { event: Some(event), ..Self::default() }
    }

    pub fn into_event(self) -> Option<Event> {
        let EventMessage { tokens, logprobs, prompt_logprobs, cached_tokens, beams, end } =
            self.event?;
        let position = |ScoredTokens { tokens, logprobs, chosen }| Logprobs {
            chosen,
            top: tokens.into_iter().zip(logprobs).collect(),
        };
        let beam = |ScoredTokens { tokens, logprobs, .. }| Beam { tokens, logprobs };
        Some(Event {
            tokens,
            logprobs: logprobs.into_iter().map(position).collect(),
            prompt_logprobs: prompt_logprobs.into_iter().map(position).collect(),
            cached_tokens: cached_tokens as usize,
            beams: beams.into_iter().map(beam).collect(),
            end: decode_end(&end),
        })
    }

    pub fn outputs(&self) -> Vec<WireTensor> {
        vec![WireTensor::scalar(WINGBEAT_REPLY, self.encode_to_vec())]
    }

    pub fn read(output: WireTensor) -> Result<Self, Error> {
        let outputs = [output];
        let row = Row::all(&outputs)?.next().expect("a tensor has a row");
        let bytes: Vec<u8> = row.required(WINGBEAT_REPLY)?;
        Self::decode(&bytes[..]).map_err(|error| WINGBEAT_REPLY.invalid(error.to_string()))
    }
}

fn encode_end(end: Result<Finish, Error>) -> Vec<String> {
    let (kind, subject, message) = match end {
        Ok(Finish::EndToken) => return vec!["end_token".into()],
        Ok(Finish::StopWord) => return vec!["stop_word".into()],
        Ok(Finish::Length) => return vec!["length".into()],
        Ok(Finish::Cancelled) => return vec!["cancelled".into()],
        Err(Error::Invalid { field, problem }) => ("invalid", field.into(), problem),
        Err(Error::QueueFull { limit }) => ("queue_full", limit.to_string(), String::new()),
        Err(Error::Unavailable(message)) => ("unavailable", String::new(), message),
        Err(Error::Internal(message)) => ("internal", String::new(), message),
    };
    vec![kind.into(), subject, message]
}

fn decode_end(parts: &[String]) -> Option<Result<Finish, Error>> {
    Some(match Vec::from_iter(parts.iter().map(String::as_str))[..] {
        [] => return None,
        ["end_token"] => Ok(Finish::EndToken),
        ["stop_word"] => Ok(Finish::StopWord),
        ["length"] => Ok(Finish::Length),
        ["cancelled"] => Ok(Finish::Cancelled),
        ["invalid", field, problem] => Err(Error::invalid(known_field(field), problem)),
        ["queue_full", limit, _] => Err(Error::QueueFull { limit: limit.parse().unwrap_or(0) }),
        ["unavailable", _, message] => Err(Error::Unavailable(message.into())),
        [.., message] => Err(Error::Internal(message.into())),
    })
}
