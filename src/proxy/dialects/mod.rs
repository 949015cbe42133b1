//! The HTTP dialects. Each reads a body into jobs, and writes their results in its own form.

mod chat;
mod completions;
mod infill;
mod openai;
mod sglang;

use serde_json::Value;

pub use chat::{Chat, Fim};
pub use completions::{Completions, Copilot};
pub use infill::Infill;
pub use sglang::Generate;

use super::choice::Part;
use super::error::Result;
use super::fields::{Fields, Names};
use super::job::Job;
use super::run::Run;

pub struct Reading<D> {
    /// Holds what the request said about the form of its answer.
    pub dialect: D,
    pub jobs: Vec<Job>,
}

pub trait Dialect: Sized + Send + 'static {
    const NAMES: Names = &[];
    const END_OF_STREAM: &str = "data: [DONE]\n\n";

    fn read(fields: Fields, streamed: bool) -> Result<Reading<Self>>;

    fn whole(&self, run: &Run, choices: Vec<Part>) -> Value;

    fn chunk(&mut self, run: &Run, part: Part) -> Value;

    /// What follows the chunks of all choices.
    fn last_chunk(&self, _run: &Run) -> Option<Value> {
        None
    }
}
