//! Compiles requests' grammars on a pool that clients share fairly, so that the engine never waits.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use wingbeat_core::fair_pool::{FairPool, Owner, Pace};
use wingbeat_core::{Error, GrammarBytes, Sink, ValidRequest};
use wingbeat_engine::Engine;
use wingbeat_model::Checkpoint;
use wingbeat_system::sync::lock;
use wingbeat_text::{Grammars, Halt, TextFiles, Turn};
use wingbeat_wire::ending_in;

use super::panics::contain;
use crate::config::engine::EngineOptions;

/// The rows of one Triton request, on their way to the engine.
pub struct Submission {
    pub rows: Vec<(ValidRequest, Box<dyn Sink>)>,
    /// An error that is sent here ends the whole request.
    pub refusals: Box<dyn Sink>,
    pub deadline: Option<Instant>,
}

impl Submission {
    pub fn has_grammar(&self) -> bool {
        self.rows.iter().any(|(request, _)| request.grammar.is_some())
    }

    pub fn submit(mut self, engine: &Engine) {
        if let Err(error) = engine.submit_by(self.rows, self.deadline) {
            self.refusals.send(ending_in(error));
        }
    }

    fn refuse(mut self, error: Error) {
        self.refusals.send(ending_in(error));
    }

    /// Compiles the rows' grammars. After an interruption it resumes at the first uncompiled one.
    fn compile(
        &mut self,
        grammars: &Grammars,
        pace: Pace,
        held: &mut GrammarBytes,
    ) -> Result<(), Halt> {
        let is_wanted = || !self.refusals.is_cancelled();
        let (mut turn, mut last) = (Turn::new(pace, &is_wanted), None);
        for (request, _) in &mut self.rows {
            let Some(grammar) = &request.grammar else { continue };
            // The rows of a request mostly have the same grammar.
            let compiled = match last.take() {
                _ if grammar.compiled().is_some() => grammar.clone(),
                Some((source, compiled)) if source == *grammar => compiled,
                _ => turn
                    .may_go_on()
                    .and_then(|()| grammars.compile(grammar, &request.cache_salt, &mut turn))?,
            };
            held.add(&compiled)?;
            last = Some((grammar.clone(), compiled.clone()));
            request.compile_grammar(|_| Ok(compiled))?;
        }
        Ok(())
    }
}

pub struct GrammarThreads {
    pool: FairPool,
    /// Each request that waits for its grammars holds a clone of this.
    compiler: Arc<Compiler>,
    /// The most requests that may wait.
    limit: usize,
}

struct Compiler {
    engine: Arc<Engine>,
    source: String,
    /// Nothing else here needs the tokenizer, so it is read when the first grammar comes.
    grammars: Mutex<Option<Arc<Grammars>>>,
}

impl GrammarThreads {
    pub fn new(engine: Arc<Engine>, options: &EngineOptions) -> Self {
        let compiler =
            Compiler { engine, source: options.source().into(), grammars: Mutex::default() };
        Self { pool: Grammars::threads(), compiler: compiler.into(), limit: options.max_requests }
    }

    pub fn submit(&self, submission: Submission) {
        if Arc::strong_count(&self.compiler) > self.limit {
            return submission.refuse(Error::QueueFull { limit: self.limit });
        }
        let first = submission.rows.first().map(|(request, _)| request.priority);
        let owner = Owner::of(first.unwrap_or_default());
        let (compiler, mut waiting) = (self.compiler.clone(), Some(submission));
        let mut held = GrammarBytes::default();
        // If the pool drops the task, the request's `Drop` sends an error.
        self.pool.submit(owner, Pace::Quick, move |pace| {
            let mut submission = waiting.take()?;
            let compiled = contain(|| submission.compile(&*compiler.grammars()?, pace, &mut held));
            match compiled.unwrap_or_else(|panic| Err(Error::Internal(panic.to_string()).into())) {
                Err(Halt::Requeue(pace)) => {
                    waiting = Some(submission);
                    return Some(pace);
                }
                Err(Halt::Failed(error)) if !submission.refusals.is_cancelled() => {
                    submission.refuse(error)
                }
                // The engine ends a cancelled request before it looks at its grammar.
                _ => submission.submit(&compiler.engine),
            }
            None
        });
    }
}

impl Compiler {
    fn grammars(&self) -> Result<Arc<Grammars>, Error> {
        let mut known = lock(&self.grammars);
        if let Some(grammars) = &*known {
            return Ok(grammars.clone());
        }
        let text = Checkpoint::locate(&self.source)
            .and_then(|model| TextFiles::find(&model, None)?.read());
        let text = text.map_err(|error| {
            Error::invalid("grammar", format!("needs a tokenizer in Triton's model: {error:#}"))
        })?;
        Ok(known.insert(Arc::new(text.grammars)).clone())
    }
}
