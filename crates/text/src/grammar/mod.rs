//! Compiles the grammars that constrain outputs, and caches the results.
//!
//! Whether a grammar is accepted depends only on its source. `cost` bounds the work beforehand, so
//! no grammar is rejected as invalid for the time that it takes.

mod cache;
mod cost;
mod gbnf;
mod messages;
pub mod schema;
mod shape;
mod tokens;

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use cache::{Cache, Key};
use cost::Cost;
use crossbeam_channel::RecvTimeoutError;
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::TokEnv;
use llguidance::{Logger, ParserFactory};
pub use shape::{ANY_TEXT, Shape, grammar_list, json_rule, quoted};
use tokens::Tokens;
use wingbeat_core::fair_pool::{FairPool, Pace};
use wingbeat_core::{
    CompiledGrammar, Error, Grammar, Interrupt, MAX_GRAMMAR_BYTES, WORKING_MEMORY, parser_limits,
};
use wingbeat_model::Card;
use wingbeat_system::sync::lock;

use crate::Tokenizer;

/// A task that has been compiling for this long is moved to the back of the queue as a slow task.
const TURN_TIME: Duration = Duration::from_millis(50);
/// This is small because each slow compilation may use a large part of the working memory.
const SLOW_THREADS: usize = 2;
/// A quick compilation gets `1 / QUICK_SHARE` of `llguidance`'s limits. One that needs more is
/// restarted as a slow one, which reserves `SLOW_BYTES` on top of its estimated memory.
const QUICK_SHARE: usize = 8;
const SLOW_BYTES: usize = 64 << 20;
const HANG_UP_POLL: Duration = Duration::from_millis(5);

/// One time slice of a task that compiles a client's grammars on [`Grammars::threads`].
pub struct Turn<'a> {
    pace: Pace,
    /// This becomes false once the client has disconnected.
    is_wanted: &'a dyn Fn() -> bool,
    started: Option<Instant>,
}

impl<'a> Turn<'a> {
    pub fn new(pace: Pace, is_wanted: &'a dyn Fn() -> bool) -> Self {
        Self { pace, is_wanted, started: None }
    }

    pub fn check_wanted(&self) -> Result<(), Error> {
        if (self.is_wanted)() { Ok(()) } else { Err(cancelled()) }
    }

    /// A task calls this between grammars, and yields to other clients if its time is up. The first
    /// call in a turn never yields.
    pub fn may_go_on(&mut self) -> Result<(), Halt> {
        self.check_wanted()?;
        let is_over = self.started.get_or_insert_with(Instant::now).elapsed() > TURN_TIME;
        if is_over { Err(Halt::Requeue(Pace::Slow)) } else { Ok(()) }
    }
}

/// Why a turn ended without a compiled grammar.
#[derive(Debug)]
pub enum Halt {
    Failed(Error),
    /// The task should be queued again at this pace, and then ask for the same grammar.
    Requeue(Pace),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub struct Grammars {
    tokenizer: Arc<Tokenizer>,
    vocab_size: usize,
    end_tokens: Vec<u32>,
    /// This takes up to a second to build, and most servers never need it.
    factory: OnceLock<Result<(ParserFactory, u64), Error>>,
    cache: Mutex<Cache>,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>, card: &Card) -> Self {
        let mut end_tokens = card.end_tokens.clone();
        end_tokens.retain(|&token| (token as usize) < card.vocab_size);
        let (factory, cache) = Default::default();
        Self { tokenizer, vocab_size: card.vocab_size, end_tokens, factory, cache }
    }

    pub fn threads() -> FairPool {
        FairPool::new("wingbeat-grammars", SLOW_THREADS)
    }

    /// Only requests with the same `salt` share cached results, so that timing cannot reveal
    /// another user's grammars.
    pub fn compile(
        &self,
        grammar: &Grammar,
        salt: &[u8],
        turn: &mut Turn,
    ) -> Result<Grammar, Halt> {
        let (factory, vocabulary) = self.factory()?;
        if ![0, *vocabulary].contains(&grammar.vocabulary) {
            let problem = "a grammar needs the same tokenizer in the proxy and in Triton's model";
            return Err(Error::Unavailable(problem.into()).into());
        }
        let key = Key::new(salt, &grammar.source);
        let cached = lock(&self.cache).grammar(key);
        let compiled = cached.map(Ok).unwrap_or_else(|| {
            let result = self.compile_afresh(factory, &grammar.source, turn)?;
            lock(&self.cache).keep_grammar(key, result.clone());
            Ok::<_, Halt>(result)
        })??;
        Ok(Grammar::new(grammar.source.clone(), *vocabulary).compiled_to(compiled))
    }

    /// Returns the error that compiling `source` would give, if any. Only that verdict is cached.
    pub fn refusal(
        &self,
        source: &str,
        salt: &[u8],
        turn: &mut Turn,
    ) -> Result<Option<Error>, Halt> {
        let key = Key::new(salt, source);
        if let Some(refusal) = lock(&self.cache).refusal(key) {
            return Ok(refusal);
        }
        let refusal = self.compile_afresh(&self.factory()?.0, source, turn)?.err();
        lock(&self.cache).keep_refusal(key, refusal.clone());
        Ok(refusal)
    }

    /// The inner result depends only on `source`, so it can be cached. The outer error is
    /// temporary.
    fn compile_afresh(
        &self,
        factory: &ParserFactory,
        source: &str,
        turn: &mut Turn,
    ) -> Result<Result<Arc<CompiledGrammar>, Error>, Halt> {
        let (list, cost) = match read(source) {
            Ok(read) => read,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if cost.is_slow() && turn.pace == Pace::Quick {
            return Err(Halt::Requeue(Pace::Slow));
        }
        let (is_quick, mut limits) = (turn.pace == Pace::Quick, parser_limits());
        let share = if is_quick { QUICK_SHARE } else { 1 };
        limits.initial_lexer_fuel /= share as u64;
        limits.max_grammar_size /= share;
        let _memory = WORKING_MEMORY.take(cost.peak_bytes() + SLOW_BYTES / share, false)?;
        let work = |interrupt: &Interrupt| build(factory, list, limits, interrupt);
        match interruptibly(cost.stack_bytes(), turn, work) {
            Ok(compiled) => Ok(Ok(Arc::new(compiled))),
            Err(error) if is_quick && error == messages::too_complex() => {
                Err(Halt::Requeue(Pace::Slow))
            }
            Err(refusal @ Error::Invalid { .. }) => Ok(Err(refusal)),
            Err(error) => Err(error.into()),
        }
    }

    fn factory(&self) -> Result<&(ParserFactory, u64), Error> {
        self.factory.get_or_init(|| self.new_factory()).as_ref().map_err(Error::clone)
    }

    fn new_factory(&self) -> Result<(ParserFactory, u64), Error> {
        if self.end_tokens.is_empty() {
            return Err(Error::invalid("grammar", "needs a model that has an end token"));
        }
        let tokens = Tokens::new(self.tokenizer.clone(), self.vocab_size, &self.end_tokens);
        let fingerprint = tokens.fingerprint;
        let factory = ParserFactory::new_simple(&(Arc::new(tokens) as TokEnv))
            .map_err(|error| Error::Internal(format!("cannot index the vocabulary: {error}")))?;
        Ok((factory, fingerprint))
    }
}

pub fn check_size(bytes: usize) -> Result<(), Error> {
    let problem = || format!("{bytes} bytes exceed the limit of {MAX_GRAMMAR_BYTES}");
    if bytes > MAX_GRAMMAR_BYTES { Err(Error::invalid("grammar", problem())) } else { Ok(()) }
}

fn read(source: &str) -> Result<(TopLevelGrammar, Cost), Error> {
    check_size(source.len())?;
    let malformed =
        |_| Error::invalid("grammar", r#"must be JSON of the form {"grammars": [...]}"#);
    let list = serde_json::from_str(source).map_err(malformed)?;
    let cost = Cost::of(&list)?;
    Ok((list, cost))
}

/// An interrupt takes effect between the stages, and immediately during the last one.
fn build(
    factory: &ParserFactory,
    list: TopLevelGrammar,
    limits: ParserLimits,
    interrupt: &Interrupt,
) -> Result<CompiledGrammar, Error> {
    fn stage<T>(
        interrupt: &Interrupt,
        work: impl FnOnce() -> anyhow::Result<T>,
    ) -> Result<T, Error> {
        let result = catch_unwind(AssertUnwindSafe(work)).map_err(messages::refusal);
        if interrupt.is_set() { Err(cancelled()) } else { result }
    }
    let tokens = Some(factory.tok_env().clone());
    let (rules, lexemes) =
        stage(interrupt, || GrammarInit::Serialized(list).to_internal(tokens, limits.clone()))?;
    cost::check_first_row(&stage(interrupt, || {
        rules.optimize().compile(lexemes.clone(), &limits)
    })?)?;
    let (symbols, rules) = (rules.num_symbols(), GrammarInit::Internal(rules, lexemes));
    let parser = stage(interrupt, || {
        factory.create_parser_from_init_ext(rules, Logger::new(0, 0), Default::default(), limits)
    })?;
    let compiled = CompiledGrammar::new(parser, symbols, interrupt);
    if interrupt.is_set() { Err(cancelled()) } else { compiled }
}

/// Runs `work` on a new thread with the given stack size, and interrupts it if the client
/// disconnects.
fn interruptibly<T: Send>(
    stack_bytes: usize,
    turn: &Turn,
    work: impl FnOnce(&Interrupt) -> Result<T, Error> + Send,
) -> Result<T, Error> {
    turn.check_wanted()?;
    let (interrupt, (sender, result)) = (&Interrupt::default(), crossbeam_channel::bounded(1));
    thread::scope(|scope| {
        let compiler =
            thread::Builder::new().name("wingbeat-compile".into()).stack_size(stack_bytes);
        compiler.spawn_scoped(scope, move || drop(sender.send(work(interrupt)))).map_err(
            |error| Error::Unavailable(format!("cannot start compiling a grammar: {error}")),
        )?;
        loop {
            match result.recv_timeout(HANG_UP_POLL) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) => {
                    // Interrupt the thread before returning, because the scope waits for it.
                    turn.check_wanted()
                        .and_then(|()| interrupt.check_time())
                        .inspect_err(|_| interrupt.set())?;
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::Internal("compiling a grammar failed".into()));
                }
            }
        }
    })
}

fn cancelled() -> Error {
    Error::Unavailable("the request was cancelled".into())
}
