//! What is needed to plan one request's jobs. `prompting` and `plan` do the planning.

use std::sync::Arc;

use wingbeat_core::Bounds;
use wingbeat_text::TextModel;

use super::defaults::Defaults;

#[derive(Clone)]
pub struct Planner {
    pub text: Arc<TextModel>,
    pub bounds: Bounds,
    /// The most tokens in a prompt that the proxy lays out.
    pub editor_context: usize,
    pub defaults: Defaults,
    /// The scheduler takes all jobs with the same group for one client's.
    pub group: Option<u64>,
    /// Jobs with the same sender, other than 0, share a limit on the threads for grammars.
    pub sender: u64,
}
