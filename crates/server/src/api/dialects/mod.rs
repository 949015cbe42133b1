//! The HTTP dialects. Each reads a body into jobs, and writes their results in its own form.

pub mod anthropic;
mod blocks;
pub mod chat;
pub mod completions;
pub mod llama_cpp;
pub mod ollama;
mod openai;
pub mod responses;
pub mod sglang;
pub mod tabby;

use serde_json::{Map, Value};

use super::error::{ApiError, Result};
use super::fields::Names;
use crate::completion::choice::Part;
use crate::completion::job::Job;
use crate::completion::run::Run;

pub type Body = Map<String, Value>;
pub type Reader = fn(Body) -> Result<Reading>;

pub struct Reading {
    /// Writes the answer in the format that the request asked for.
    pub dialect: Box<dyn Dialect>,
    pub jobs: Vec<Job>,
    pub streamed: bool,
}

/// How a stream's chunks are sent.
#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    /// Server-sent events, of which the last is `[DONE]`.
    EventsThenDone,
    Events,
    /// A chunk is a list of events, each of which is named by its `type`.
    TypedEvents,
    /// One line of JSON each.
    Lines,
}

pub trait Dialect: Send {
    fn names(&self) -> Names {
        &[]
    }

    fn framing(&self) -> Framing {
        Framing::EventsThenDone
    }

    fn whole(&self, run: &Run, choices: Vec<Part>) -> Value;

    fn chunk(&mut self, run: &Run, part: Part) -> Value;

    /// A last chunk, such as the usage, sent after all choices have ended.
    fn last_chunk(&self, _run: &Run) -> Option<Value> {
        None
    }

    /// The chunk that ends a stream that failed.
    fn failure(&mut self, _run: &Run, error: &ApiError) -> Value {
        error.body()
    }
}
