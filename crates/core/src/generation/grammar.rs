//! A grammar that a request's whole output must follow.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use super::{CompiledGrammar, Error, Matcher};

/// For scale, 512 tools with ten arguments each take half of this.
pub const MAX_GRAMMAR_BYTES: usize = 2 << 20;
/// The most memory that the distinct grammars of one request may take in total once compiled.
const MAX_COMPILED_BYTES: usize = 128 << 20;

#[derive(Clone)]
pub struct Grammar {
    /// A list of grammars, in the JSON that `llguidance` reads.
    pub source: Arc<str>,
    /// A fingerprint of the vocabulary with which the client decodes the output, or 0 to accept
    /// any.
    pub vocabulary: u64,
    /// This is not sent to Triton. The backend there compiles `source` again.
    compiled: Option<Arc<CompiledGrammar>>,
}

impl Grammar {
    pub fn new(source: Arc<str>, vocabulary: u64) -> Self {
        Self { source, vocabulary, compiled: None }
    }

    pub fn compiled_to(self, compiled: Arc<CompiledGrammar>) -> Self {
        Self { compiled: Some(compiled), ..self }
    }

    pub fn compiled(&self) -> Option<&Arc<CompiledGrammar>> {
        self.compiled.as_ref()
    }

    /// A matcher at the start of the output.
    pub fn matcher(&self) -> Result<Matcher, Error> {
        let missing = || Error::Internal("the request's grammar was never compiled".into());
        self.compiled.clone().map(Matcher::new).ok_or_else(missing)
    }
}

/// Adds up the memory of a request's grammars.
#[derive(Default)]
pub struct GrammarBytes {
    /// The addresses of the compiled grammars already counted. The request keeps them all alive, so
    /// no address is reused.
    counted: HashSet<usize>,
    bytes: usize,
}

impl GrammarBytes {
    pub fn add(&mut self, grammar: &Grammar) -> Result<(), Error> {
        let is_new = |each: &&Arc<CompiledGrammar>| self.counted.insert(Arc::as_ptr(each).addr());
        self.bytes += grammar.compiled().filter(is_new).map_or(0, |compiled| compiled.bytes());
        let problem =
            format!("takes more than {} MiB once it is compiled", MAX_COMPILED_BYTES >> 20);
        if self.bytes > MAX_COMPILED_BYTES {
            Err(Error::invalid("grammar", problem))
        } else {
            Ok(())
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
