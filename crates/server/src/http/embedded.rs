//! `/v1/completions` for a caller that has its own transport, which is Triton's text model.

use serde_json::Value;

use super::field_names::FieldNames;
use super::lanes::{Lanes, fits_editors_lane};
use crate::api::dialects::{Body, Reading, completions};
use crate::api::error::Result;
use crate::backend::CallInfo;
use crate::completion::completer::Completer;
use crate::completion::job::is_from_editor;
use crate::completion::limits;
use crate::completion::run::Run;

pub struct EmbeddedCompletions {
    completer: Completer,
    lanes: Lanes,
}

impl EmbeddedCompletions {
    pub fn new(completer: Completer) -> Self {
        Self { completer, lanes: Lanes::default() }
    }

    /// Validates and tokenises the request on other threads, and submits it to the engine.
    pub async fn start(&self, body: Body, call: CallInfo) -> Result<Run> {
        let size = body.values().filter_map(Value::as_str).map(str::len).sum();
        limits::check("inputs", size, limits::BODY_BYTES, "bytes of text")?;
        let Reading { dialect, jobs, .. } =
            self.lanes.parsing(size).run(|| completions::read(body)).await?;
        let field_names = FieldNames::new(&*dialect, &jobs);
        let refusal = move |error| field_names.refusal(error);
        let is_editor = is_from_editor(&jobs, &self.completer.text);
        let planner = self.completer.planner().await?;
        let tokenising = self.lanes.tokenising(size, is_editor && fits_editors_lane(&jobs));
        let mut plan = tokenising.run(move || planner.plan(jobs, || ()).map_err(refusal)).await?;
        plan.call = call;
        self.completer.start(plan).await.map_err(refusal)
    }
}
