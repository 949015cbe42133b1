//! Translates the engine's field names in an error into those that the request used.

use wingbeat_core::Error;

use crate::api::dialects::Dialect;
use crate::api::error::ApiError;
use crate::api::fields::{Names, rename};
use crate::completion::job::Job;

#[derive(Clone, Copy)]
pub struct FieldNames {
    names: Names,
    grammar: &'static str,
}

impl FieldNames {
    pub fn new(dialect: &dyn Dialect, jobs: &[Job]) -> Self {
        let constraint = jobs.iter().find_map(|job| job.settings.constraint.as_ref());
        Self { names: dialect.names(), grammar: constraint.map_or("tools", |each| each.field) }
    }

    pub fn refusal(self, error: Error) -> ApiError {
        let Error::Invalid { field, problem } = error else { return error.into() };
        let name = match field {
            "end_tokens" => "stop_token_ids",
            "grammar" => self.grammar,
            _ => rename(self.names, field),
        };
        ApiError::invalid(name, &problem)
    }
}
