//! Compiles a plan's grammars on low-priority threads, which clients take turns to use.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use serde_json::Value;
use tokio::sync::oneshot;
use wingbeat_core::fair_pool::{FairPool, Owner, Pace};
use wingbeat_core::{Error, Grammar, GrammarBytes, ValidRequest, WORKING_MEMORY};
use wingbeat_text::{
    Calling, Chat, Grammars, Halt, ReplyForm, Shape, TextModel, Tool, Turn, callable,
};

use super::limits;

static THREADS: LazyLock<FairPool> = LazyLock::new(Grammars::threads);

/// Each sequence takes its own copy of its grammar's source to Triton.
const SOURCE_BYTES: usize = 64 << 20;
/// About what a parsed JSON value takes, apart from its text.
const VALUE_BYTES: usize = 128;

/// The constraints on the answers to one job.
pub struct Structure {
    /// The job's place among its plan's requests.
    pub requests: Range<usize>,
    pub reply: ReplyForm,
    /// The chat's tools and tool settings, without its messages.
    pub chat: Chat,
    pub shape: Option<Arc<Shape>>,
}

impl Structure {
    /// Whether it follows `other` and has the same grammar, as the prompts of a batch mostly do.
    pub fn continues(&self, other: &Self) -> bool {
        let is_plain = |each: &Self| each.reply.is_plain();
        let shapes = self.shape.as_ref().zip(other.shape.as_ref());
        self.requests.start == other.requests.end
            && is_plain(self)
            && is_plain(other)
            && shapes.is_some_and(|(one, other)| Arc::ptr_eq(one, other))
    }

    /// About what it holds until it is compiled.
    fn bytes(&self) -> usize {
        let tools = self.chat.tools.iter().flat_map(|tool| tool.function.values());
        let shape = self.shape.as_deref().map_or(0, |shape| match shape {
            Shape::Schema(schema) => bytes_of(schema),
            Shape::Regex(text) | Shape::Grammar(text) => text.len(),
            Shape::Choice(choices) => {
                choices.iter().map(|text| size_of_val(text) + text.len()).sum()
            }
        });
        shape + tools.map(bytes_of).sum::<usize>()
    }
}

fn bytes_of(value: &Value) -> usize {
    VALUE_BYTES
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(bytes_of).sum(),
            Value::Object(map) => map.iter().map(|(key, value)| key.len() + bytes_of(value)).sum(),
            _ => 0,
        }
}

/// Gives the `requests` their grammars, and returns the size of all their sources. Dropping the
/// future stops the work.
pub async fn compile(
    text: &Arc<TextModel>,
    structures: Vec<Structure>,
    requests: &mut [ValidRequest],
) -> Result<usize, Error> {
    if structures.is_empty() {
        return Ok(0);
    }
    let _waiting = WORKING_MEMORY.take(structures.iter().map(Structure::bytes).sum(), false)?;
    let (mut held, mut source_bytes) = (GrammarBytes::default(), 0);
    for structure in structures {
        let requests = &mut requests[structure.requests.clone()];
        let (owner, salt) = (Owner::of(requests[0].priority), requests[0].cache_salt.clone());
        let mut task = Task { structure, salt, checked: None, types_only: HashSet::new() };
        let (text, (sender, result)) = (text.clone(), oneshot::channel());
        let mut sender = Some(sender);
        THREADS.submit(owner, Pace::Quick, move |pace| {
            let is_wanted = || sender.as_ref().is_some_and(|sender| !sender.is_closed());
            let result = match task.run(&text.grammars, &mut Turn::new(pace, &is_wanted)) {
                Err(Halt::Requeue(pace)) => return Some(pace),
                Err(Halt::Failed(error)) => Err(error),
                Ok(grammar) => Ok(grammar),
            };
            sender.take()?.send(result).ok();
            None
        });
        let failed = |_| Error::Internal("compiling a grammar failed".into());
        let grammar = result.await.map_err(failed)??;
        held.add(&grammar)?;
        source_bytes += requests.len() * grammar.source.len();
        limits::check("grammar", source_bytes, SOURCE_BYTES, "bytes, over all sequences,")?;
        for request in requests {
            request.compile_grammar(|_| Ok(grammar.clone()))?;
        }
    }
    Ok(source_bytes)
}

/// The compilation of one structure, which may take several turns.
struct Task {
    structure: Structure,
    salt: Vec<u8>,
    /// Once the whole has been refused, this counts the tools that have been tried alone.
    checked: Option<usize>,
    /// The tools whose schemas were refused.
    types_only: HashSet<String>,
}

impl Task {
    fn run(&mut self, grammars: &Grammars, turn: &mut Turn) -> Result<Grammar, Halt> {
        turn.check_wanted()?;
        if self.checked.is_none() {
            match self.compile(grammars, turn) {
                // An agent's tools have many authors, and one bad schema must not fail every chat.
                Err(Halt::Failed(Error::Invalid { .. })) if self.structure.reply.has_calls() => {}
                result => return result,
            }
        }
        let checked = *self.checked.get_or_insert(0);
        for (tool, count) in callable(&self.structure.chat).zip(1..).skip(checked) {
            match self.refusal(tool, grammars, turn)? {
                Some(Error::Invalid { problem, .. }) if tool.is_strict() => {
                    let problem = format!("{} is strict, but {problem}", tool.name);
                    return Err(Error::invalid("tools", problem).into());
                }
                Some(_) => drop(self.types_only.insert(tool.name.clone())),
                None => {}
            }
            self.checked = Some(count);
        }
        self.compile(grammars, turn)
    }

    fn compile(&self, grammars: &Grammars, turn: &mut Turn) -> Result<Grammar, Halt> {
        let Structure { reply, chat, shape, .. } = &self.structure;
        let source = reply.grammar(chat, shape.as_deref(), &self.types_only)?.unwrap_or_default();
        grammars.compile(&Grammar::new(source.into(), 0), &self.salt, turn)
    }

    /// Why `tool` would be refused if it were the only one.
    fn refusal(
        &self,
        tool: &Tool,
        grammars: &Grammars,
        turn: &mut Turn,
    ) -> Result<Option<Error>, Halt> {
        turn.may_go_on()?;
        let alone =
            Chat { tools: vec![tool.clone()], calling: Calling::Required, ..Chat::default() };
        match self.structure.reply.grammar(&alone, None, &HashSet::new()) {
            Ok(source) => grammars.refusal(&source.unwrap_or_default(), &self.salt, turn),
            Err(refusal) => Ok(Some(refusal)),
        }
    }
}
