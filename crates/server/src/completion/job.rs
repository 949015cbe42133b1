//! The one kind of request that every dialect is translated into.

use std::sync::Arc;
use std::time::Duration;

use wingbeat_text::{BegunLines, BlockRule, Chat, Cursor, Shape, TextModel};

use super::limits;

/// One prompt, and the choices wanted for it.
pub struct Job {
    pub prompt: Prompt,
    pub settings: Settings,
}

pub enum Prompt {
    /// Laid out by its client, markers and all.
    Text(String),
    Tokens(Vec<u32>),
    /// An editor's request, which the proxy lays out, trims and heals.
    Cursor(Cursor),
    Chat(Chat),
}

/// A constraint on the output, and the request field that asked for it.
#[derive(Clone)]
pub struct Constraint {
    pub field: &'static str,
    pub shape: Arc<Shape>,
}

/// `None` leaves a setting to its default, which may depend on the model and the prompt.
#[derive(Clone, Default)]
pub struct Settings {
    pub n: Option<usize>,
    pub best_of: Option<usize>,
    /// By default, all that the context has room for.
    pub max_tokens: Option<usize>,
    /// Whether the request asked for no limit, and so does not get its dialect's.
    pub is_unlimited: bool,
    /// Whether `max_tokens` is lowered to what the context has room for, and not refused.
    pub clamps_max_tokens: bool,
    pub min_tokens: usize,
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub logit_bias: Vec<(u32, f32)>,
    pub seed: Option<u64>,
    pub stops: Arc<[String]>,
    pub stop_tokens: Vec<u32>,
    pub ignore_eos: bool,
    pub constraint: Option<Constraint>,
    pub block: Option<BlockRule>,
    /// End with the first line that ends this long after the first token.
    pub time_limit: Option<Duration>,
    pub logprobs: Option<usize>,
    /// Whether `logprobs` covers the prompt too.
    pub scores_prompt: bool,
    pub echo: bool,
    pub no_healing: bool,
    /// This can only lower the server's.
    pub editor_context: Option<usize>,
    pub begun_lines: Option<BegunLines>,
    /// Whether special tokens are left out of the text.
    pub skips_markers: Option<bool>,
    /// What the answer is expected to be, more or less.
    pub prediction: Option<Arc<str>>,
    /// If the prompt asks for a next edit, this is the answer that would make none.
    pub unchanged: Option<Arc<str>>,
    /// Whether a model that was not tuned for chat gets the last message alone, with no template.
    pub is_plain_unless_tuned: bool,
    pub cache_salt: Vec<u8>,
    /// 0 is first; more is later.
    pub priority: u32,
    /// Whether the prompt is only computed into the cache, at the lowest priority. It is laid out
    /// just as if `max_tokens` were to be generated.
    pub precomputes: bool,
}

/// Whether a person is waiting for these jobs in an editor. This is the only rule for it. The thread
/// pools and the limits ask it, and its answer goes to the scheduler as `Priority::is_editor`.
pub fn is_from_editor(jobs: &[Job], text: &TextModel) -> bool {
    let is_at_cursor = |Job { prompt, settings }: &Job| match prompt {
        Prompt::Cursor(_) => true,
        _ if settings.unchanged.is_some() => true,
        Prompt::Text(written) => text.has_prefix_marker(written),
        Prompt::Tokens(tokens) => text.asks_for_middle(tokens),
        // Such a chat is planned as the plain text of its last message.
        Prompt::Chat(chat) if settings.is_plain_unless_tuned && !text.is_tuned_for_chat => {
            chat.messages.last().is_some_and(|last| text.has_prefix_marker(&last.content))
        }
        Prompt::Chat(_) => false,
    };
    let sequences = |job: &Job| job.settings.best_of.max(job.settings.n).unwrap_or(1);
    jobs.iter().map(sequences).fold(0, usize::saturating_add) <= limits::EDITOR_SEQUENCES
        // Nobody waits for a request that only warms the cache.
        && jobs.iter().all(|job| is_at_cursor(job) && job.settings.generates())
}

impl Job {
    /// Whether its tokenising is quick. A cursor's text is cut first, however long it is.
    pub fn is_quick_to_tokenise(&self) -> bool {
        match &self.prompt {
            Prompt::Cursor(_) => true,
            Prompt::Text(text) => text.len() <= limits::PREDICTION_BYTES,
            Prompt::Tokens(_) | Prompt::Chat(_) => false,
        }
    }
}

impl Settings {
    fn generates(&self) -> bool {
        self.max_tokens != Some(0) && !self.precomputes
    }

    pub(crate) fn or_max_tokens(self, usual: usize) -> Self {
        Self { max_tokens: self.max_tokens.or((!self.is_unlimited).then_some(usual)), ..self }
    }
}
