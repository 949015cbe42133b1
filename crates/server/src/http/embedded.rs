//! `/v1/completions` for a caller that has its own transport, which is Triton's text model.

use serde_json::Value;

use super::lanes::Lanes;
use crate::api::dialects::{Body, completions};
use crate::api::error::Result;
use crate::backend::CallInfo;
use crate::completion::completer::Completer;
use crate::completion::job::{Job, is_from_editor};
use crate::completion::limits;
use crate::completion::planner::Planner;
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
        let jobs = self.lanes.parsing(size).run(|| Ok(completions::read(body)?.jobs)).await?;
        let is_editor = is_from_editor(&jobs, &self.completer.text);
        let planner = Planner { is_editor, ..self.completer.planner().await? };
        let is_quick = jobs.iter().all(Job::is_quick_to_tokenise);
        let tokenising = self.lanes.tokenising(size, is_editor && is_quick);
        let mut plan = tokenising.run(move || Ok(planner.plan(jobs, || ())?)).await?;
        plan.call = call;
        Ok(self.completer.start(plan).await?)
    }
}
