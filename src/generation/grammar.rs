//! A grammar that a request's whole output must follow.

use std::fmt;
use std::sync::{Arc, Mutex};

use llguidance::Matcher;

use crate::sync::lock;

/// An agent with a few hundred tools sends a fifth of this.
pub const MAX_GRAMMAR_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Grammar {
    /// A list of grammars, in the JSON that `llguidance` reads.
    pub source: Arc<str>,
    /// The fingerprint of the spellings that its client reads the output with, or 0 for any.
    pub vocabulary: u64,
    /// This does not travel to Triton, whose backend compiles the source again.
    compiled: Option<Arc<Mutex<Matcher>>>,
}

impl Grammar {
    pub fn new(source: Arc<str>, vocabulary: u64) -> Self {
        Self { source, vocabulary, compiled: None }
    }

    pub fn compiled_to(self, matcher: Matcher) -> Self {
        Self { compiled: Some(Arc::new(Mutex::new(matcher))), ..self }
    }

    /// A matcher at the start of the output. It shares no table with another, or one sequence's
    /// work would count towards the other's limits.
    pub fn matcher(&self) -> Matcher {
        match &self.compiled {
            Some(matcher) => lock(matcher).deep_clone(),
            None => Matcher::new(Err(anyhow::anyhow!("it was never compiled"))),
        }
    }
}

impl PartialEq for Grammar {
    fn eq(&self, other: &Self) -> bool {
        (&self.source, self.vocabulary) == (&other.source, other.vocabulary)
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.source.fmt(formatter)
    }
}
