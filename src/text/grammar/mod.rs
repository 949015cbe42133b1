//! Compiles the grammars that outputs must follow, within limits of size and time.

mod gbnf;
mod shape;
mod tokens;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use crossbeam_channel::RecvTimeoutError;
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};

pub use shape::{ANY_TEXT, Shape, grammar_list, json_rule, quoted};

use super::{Tokenizer, boundary};
use crate::generation::{Error, Grammar, MAX_GRAMMAR_BYTES, QUOTING};
use crate::model::Card;
use tokens::Tokens;

const TIME_LIMIT: Duration = Duration::from_secs(5);
/// The compiler recurses from rule to rule. Only the part of its stack that it uses takes memory.
const STACK_BYTES: usize = 512 << 20;
/// A compilation cannot be stopped. While this many that took too long go on, no other starts.
const MAX_OVERDUE: usize = 2;
static OVERDUE: AtomicUsize = AtomicUsize::new(0);
const MESSAGE_BYTES: usize = 300;

pub struct Grammars {
    tokenizer: Arc<Tokenizer>,
    vocab_size: usize,
    end_tokens: Vec<u32>,
    /// This takes up to a second to build, and most servers never need it.
    factory: OnceLock<Result<(Arc<ParserFactory>, u64), Error>>,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>, card: &Card) -> Self {
        let mut end_tokens = card.end_tokens.clone();
        end_tokens.retain(|&token| (token as usize) < card.vocab_size);
        Self { tokenizer, vocab_size: card.vocab_size, end_tokens, factory: OnceLock::new() }
    }

    /// This may take seconds.
    pub fn compile(&self, grammar: Grammar) -> Result<Grammar, Error> {
        let (size, limit) = (grammar.source.len(), MAX_GRAMMAR_BYTES);
        if size > limit {
            return Err(Error::invalid(
                "grammar",
                format!("{size} bytes exceed the limit of {limit}"),
            ));
        }
        let (factory, vocabulary) = self.factory.get_or_init(|| self.new_factory()).clone()?;
        if ![0, vocabulary].contains(&grammar.vocabulary) {
            let problem = "a grammar needs the same tokenizer in the proxy and in Triton's model";
            return Err(Error::Unavailable(problem.into()));
        }
        let source = grammar.source.clone();
        let matcher = within_limits(move || new_matcher(&factory, &source))?.map_err(|error| {
            // The lines that quote the grammar are not the client's own, as a rule, and are very long.
            let is_quoted = |line: &str| {
                line.split_once(" | ")
                    .is_some_and(|(number, _)| number.trim().parse::<u32>().is_ok())
            };
            let message = error.to_string();
            let lines = message
                .lines()
                .map(str::trim)
                .filter(|line| !is_quoted(line) && !line.chars().all(|c| c == '^'));
            let message = Vec::from_iter(lines).join(" ");
            let message = &message[..boundary(&message, MESSAGE_BYTES)];
            Error::invalid("grammar", format!("the compiler refused it{QUOTING}{message}"))
        })?;
        Ok(Grammar::new(grammar.source, vocabulary).compiled_to(matcher))
    }

    fn new_factory(&self) -> Result<(Arc<ParserFactory>, u64), Error> {
        if self.end_tokens.is_empty() {
            return Err(Error::invalid("grammar", "needs a model that has an end token"));
        }
        let tokens = Tokens::new(self.tokenizer.clone(), self.vocab_size, &self.end_tokens);
        let fingerprint = tokens.fingerprint;
        let mut factory = ParserFactory::new_simple(&(Arc::new(tokens) as TokEnv))
            .map_err(|error| Error::Internal(format!("cannot index the vocabulary: {error}")))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok((Arc::new(factory), fingerprint))
    }
}

fn new_matcher(factory: &ParserFactory, source: &str) -> anyhow::Result<Matcher> {
    let matcher = Matcher::new(Ok(factory.create_parser(serde_json::from_str(source)?)?));
    // Some faults show only when the first mask is made.
    matcher.clone().compute_mask_or_eos()?;
    Ok(matcher)
}

fn within_limits<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    if OVERDUE.load(Ordering::Relaxed) >= MAX_OVERDUE {
        return Err(Error::Unavailable(
            "slow grammars are still being compiled; try again shortly".into(),
        ));
    }
    let (sender, result) = crossbeam_channel::bounded(1);
    let compiler = thread::Builder::new().name("wingbeat-grammar".into()).stack_size(STACK_BYTES);
    let failed = |why: String| Error::Internal(format!("cannot compile a grammar: {why}"));
    compiler.spawn(move || drop(sender.send(work()))).map_err(|error| failed(error.to_string()))?;
    match result.recv_timeout(TIME_LIMIT) {
        Ok(done) => Ok(done),
        Err(RecvTimeoutError::Disconnected) => Err(failed("the compiler panicked".into())),
        Err(RecvTimeoutError::Timeout) => {
            OVERDUE.fetch_add(1, Ordering::Relaxed);
            thread::spawn(move || {
                result.recv().ok();
                OVERDUE.fetch_sub(1, Ordering::Relaxed);
            });
            Err(Error::invalid("grammar", format!("takes more than {TIME_LIMIT:?} to compile")))
        }
    }
}
