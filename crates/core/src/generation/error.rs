/// Why a request was refused, or ended without an answer.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The caller's mistake. Each edge turns `field`, a name in [`Request`](super::Request) or
    /// [`Sampling`](super::Sampling), into the name that its clients use.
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

/// The problem of a request that does not fit begins with this. Agents look for these words, and
/// shorten their conversation when they find them.
pub const CONTEXT_FULL: &str = "the model's maximum context length is ";

/// What follows this in a message may quote the request, and is kept out of the log.
pub const QUOTING: &str = "; it said: ";
