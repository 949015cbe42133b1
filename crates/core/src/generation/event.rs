use super::Error;

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The last token is one of the request's end tokens.
    EndToken,
    /// The last tokens are one of the request's stop words.
    StopWord,
    Length,
    Cancelled,
}

/// A token's log-probability under the model's own distribution. It is always finite.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// The likeliest tokens at this position, best first.
    pub top: Vec<(u32, f32)>,
}

/// One result of a beam search.
#[derive(Clone, Debug, PartialEq)]
pub struct Beam {
    pub tokens: Vec<u32>,
    /// There is one for each token.
    pub logprobs: Vec<f32>,
}

/// What a request has produced since its last event.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    /// The new tokens. An end token or a stop word is included.
    pub tokens: Vec<u32>,
    /// There is one for each of `tokens`, if the request asked for them.
    pub logprobs: Vec<Logprobs>,
    /// If the request asked for them, its first event has one for each prompt token except the
    /// first.
    pub prompt_logprobs: Vec<Logprobs>,
    /// How many prompt tokens came from the prefix cache. It is the same in every event.
    pub cached_tokens: usize,
    /// A beam search has one event, with these in place of `tokens`. The best comes first.
    pub beams: Vec<Beam>,
    /// This is set in the last event, and in no other.
    pub end: Option<Result<Finish, Error>>,
}

/// Receives a request's events. The engine's thread calls both methods, so neither may block.
pub trait Sink: Send {
    fn send(&mut self, event: Event);
    /// The engine asks this before every step, for queued and running requests alike.
    fn is_cancelled(&self) -> bool;
}
