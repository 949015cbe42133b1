/// Why a request was refused, or ended without an answer.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The caller's mistake. `field` is a field of [`Request`](super::Request) or
    /// [`Sampling`](super::Sampling). Each API translates it into the name that its clients use.
    #[error("{field}: {problem}")]
    Invalid { field: &'static str, problem: String },
    #[error("the queue is full ({limit} requests); try again shortly")]
    QueueFull { limit: usize },
    /// Nothing can generate at present: the engine is stopping, or cannot be reached.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Internal(String),
}

impl Error {
    pub fn invalid(field: &'static str, problem: impl Into<String>) -> Self {
        Self::Invalid { field, problem: problem.into() }
    }

    /// A request that does not fit in the `context`, for the reason that `why` gives.
    pub fn context_full(field: &'static str, context: usize, why: &str) -> Self {
        Self::invalid(field, format!("{CONTEXT_FULL}{context} tokens, and {why}"))
    }
}

/// The message for a request that exceeds the context begins with this. Coding agents look for
/// these words, and shorten their conversation when they find them.
pub const CONTEXT_FULL: &str = "the model's maximum context length is ";

/// In an error message, the text after this marker may quote the request, so it is not logged.
pub const QUOTING: &str = "; it said: ";
