//! Decides when an output ends.

use wingbeat_core::{Finish, Request};

use super::endings::Endings;

pub struct Stops {
    end_tokens: Vec<u32>,
    stop_words: Endings<()>,
    /// The output ends when it and the prompt have this many tokens.
    max_length: usize,
}

impl Stops {
    pub fn new(request: &Request) -> Self {
        Self {
            end_tokens: request.end_tokens.clone(),
            stop_words: Endings::new(request.stop_words.iter().map(|word| (&word[..], ()))),
            max_length: request.prompt.len() + request.max_tokens,
        }
    }

    /// The finish reason, if the output ends with the last of `tokens`.
    pub fn finish(&self, tokens: &[u32]) -> Option<Finish> {
        if tokens.last().is_some_and(|token| self.end_tokens.contains(token)) {
            Some(Finish::EndToken)
        } else if self.stop_words.of(tokens).next().is_some() {
            Some(Finish::StopWord)
        } else {
            (tokens.len() == self.max_length).then_some(Finish::Length)
        }
    }
}
