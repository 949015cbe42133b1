//! Compiles requests' grammars on a thread that neither the engine nor other requests wait for.

use std::sync::Arc;

use anyhow::Result;

use super::owned_thread::OwnedThread;
use super::panics::contain;
use crate::engine::Engine;
use crate::generation::{Error, Grammar, Sink, ValidRequest};
use crate::model::Checkpoint;
use crate::options::EngineOptions;
use crate::text::{Grammars, TextFiles};
use crate::wire::ending_in;

/// The rows of one Triton request, on their way to the engine.
pub struct Submission {
    pub rows: Vec<(ValidRequest, Box<dyn Sink>)>,
    /// This takes an error that ends them all.
    pub refusals: Box<dyn Sink>,
}

impl Submission {
    pub fn has_grammar(&self) -> bool {
        self.rows.iter().any(|(request, _)| request.grammar.is_some())
    }

    pub fn submit(mut self, engine: &Engine) {
        if let Err(error) = engine.submit(self.rows) {
            self.refusals.send(ending_in(error));
        }
    }

    fn refuse(mut self, error: Error) {
        self.refusals.send(ending_in(error));
    }

    fn compile(&mut self, grammars: &Grammars) -> Result<(), Error> {
        // The engine ends a cancelled request before it looks at its grammar.
        let mut wanted = self.rows.iter_mut().take_while(|(_, sink)| !sink.is_cancelled());
        // The rows of a request mostly have the same grammar.
        let mut last: Option<Grammar> = None;
        wanted.try_for_each(|(request, _)| {
            request.compile_grammar(|each| match &last {
                Some(last) if *last == each => Ok(last.clone()),
                _ => Ok(last.insert(grammars.compile(each)?).clone()),
            })
        })
    }
}

pub struct GrammarThread {
    thread: OwnedThread<Submission>,
    /// The most requests that may wait for it.
    limit: usize,
}

impl GrammarThread {
    pub fn start(engine: Arc<Engine>, options: &EngineOptions) -> Result<Self> {
        let source = options.source().to_owned();
        let thread = OwnedThread::<Submission>::start("wingbeat-grammars", move |submissions| {
            // Nothing else here needs the tokenizer, so it is read when the first grammar comes.
            let mut known = None;
            for mut submission in submissions {
                let compiled = contain(|| match &known {
                    Some(grammars) => submission.compile(grammars),
                    None => submission.compile(known.insert(read_grammars(&source)?)),
                });
                match compiled.unwrap_or_else(|panic| Err(Error::Internal(panic.to_string()))) {
                    Ok(()) => submission.submit(&engine),
                    Err(error) => submission.refuse(error),
                }
            }
        })?;
        Ok(Self { thread, limit: options.max_requests })
    }

    pub fn submit(&self, submission: Submission) {
        let (queue, limit) = (self.thread.sender(), self.limit);
        if queue.len() >= limit {
            return submission.refuse(Error::QueueFull { limit });
        }
        // If the thread has gone, dropping the request answers it.
        queue.send(submission).ok();
    }
}

fn read_grammars(source: &str) -> Result<Grammars, Error> {
    let text = Checkpoint::locate(source).and_then(|model| TextFiles::find(&model, None)?.read());
    text.map(|text| text.grammars).map_err(|error| {
        Error::invalid("grammar", format!("needs a tokenizer in Triton's model: {error:#}"))
    })
}
