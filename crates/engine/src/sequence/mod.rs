//! A sequence is the unit that is scheduled: a request, or one beam of a search for one round.
//!
//! `pages` allocates its KV cache, `rows` adds it to a step, `commit` applies the step's outcome,
//! and `grammar` gets its token masks.

pub mod beams;
mod commit;
mod deferred;
mod grammar;
mod pages;
mod rows;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use beams::{Hypothesis, Search};
pub use commit::CommitResult;
use deferred::{LazySampling, Tokens};
use wingbeat_core::{Error, Finish, Priority, SUGGESTION_TOKENS, ValidRequest};
use wingbeat_system::sync::lock;

use crate::cache::PageTable;
use crate::draft::Drafter;
use crate::output::prompt_scores::PromptScores;
use crate::output::reply::Reply;
use crate::rank::SchedulingState;
use crate::worker::masks::GrammarMasks;

/// A starting sequence reserves host memory for up to this many output tokens.
const RESERVED_OUTPUT: usize = 4096;
/// An editor request keeps its priority for up to this many tokens beyond `SUGGESTION_TOKENS`, if
/// they match its prediction.
const REWRITTEN_TOKENS: usize = 1024;

pub struct Sequence {
    pub scheduling: SchedulingState,
    pub table: PageTable,
    /// This is set once nothing more is to be computed.
    pub done: bool,
    request: Arc<ValidRequest>,
    salt: Arc<[u8]>,
    client: Client,
    tokens: Tokens,
    sampling: LazySampling,
    /// This is `None` without a grammar, and until its first mask has been asked for.
    masks: Option<GrammarMasks>,
    drafter: Option<Drafter>,
    /// The draft tokens in flight.
    draft: Vec<u32>,
    /// How many tokens have their keys and values in `table`.
    written: usize,
    /// What `written` will be once the steps in flight are done. Draft tokens do not count.
    scheduled: usize,
    /// How many of its tokens the prefix cache had at the last lookup.
    reusable: usize,
    /// Its rows in each step that is in flight, oldest first.
    in_flight: VecDeque<InFlight>,
    /// This is `None` once the prompt has been computed.
    prefill: Option<Prefill>,
}

enum Client {
    Direct(Reply),
    /// The sequence is the beam with this index in a search.
    Beam(Arc<Mutex<Search>>, usize),
}

/// The progress of the prompt's prefill.
struct Prefill {
    /// This is `None` unless the request wants its prompt's log-probabilities.
    scores: Option<PromptScores>,
    /// How many of its tokens came from the prefix cache.
    cached: usize,
    /// The highest value that `written` has had. Finding those tokens in the cache again after a
    /// preemption does not count as a cache hit.
    reached: usize,
}

/// A sequence's rows in one step that has not been committed.
struct InFlight {
    step: u64,
    /// The position after its last row, not counting draft tokens.
    end: usize,
    /// The samples that score prompt tokens.
    scored: Range<usize>,
    /// The samples that pick new tokens: at most one, and one more for each draft token.
    picked: Range<usize>,
}

impl Sequence {
    pub fn new(request: ValidRequest, reply: Reply, vocab_size: usize, speculate: bool) -> Self {
        let request = Arc::new(request);
        let sampling = LazySampling::new(request.clone(), vocab_size);
        let (client, drafter) = match request.beam_search.clone() {
            Some(settings) => {
                let search = Search::new(request.clone(), settings, (*sampling).clone(), reply);
                (Client::Beam(Arc::new(Mutex::new(search)), 0), None)
            }
            None => (Client::Direct(reply), speculate.then(|| Drafter::new(&request.prediction))),
        };
        let tokens = Tokens::Shared(request.prompt.clone());
        let client_id = Some(request.priority.group).filter(|&group| group != 0);
        let scores = request.prompt_logprobs.map(PromptScores::new);
        Self {
            scheduling: SchedulingState {
                client: client_id.unwrap_or_else(|| fastrand::u64(..)),
                ..SchedulingState::default()
            },
            table: PageTable::default(),
            done: false,
            salt: request.cache_salt.as_slice().into(),
            request,
            client,
            tokens,
            sampling,
            masks: None,
            drafter,
            draft: Vec::new(),
            written: 0,
            scheduled: 0,
            reusable: 0,
            in_flight: VecDeque::with_capacity(2),
            prefill: Some(Prefill { scores, cached: 0, reached: 0 }),
        }
    }

    fn next_beam(&self, search: &Arc<Mutex<Search>>, index: usize, beam: Hypothesis) -> Self {
        let mut table = PageTable::default();
        table.is_protected = self.table.is_protected;
        Self {
            scheduling: self.scheduling,
            table,
            done: false,
            request: self.request.clone(),
            salt: self.salt.clone(),
            client: Client::Beam(search.clone(), index),
            tokens: Tokens::Own(beam.tokens),
            sampling: self.sampling.with(beam.sampling),
            masks: None,
            drafter: None,
            draft: Vec::new(),
            written: 0,
            scheduled: 0,
            reusable: self.written,
            in_flight: VecDeque::new(),
            prefill: None,
        }
    }

    pub fn set_salt(&mut self, salt: &[u8]) {
        self.salt = salt.into();
    }

    /// The current priority. A sequence loses editor priority once its output is longer than a
    /// suggestion.
    pub fn priority(&self) -> Priority {
        let (asked, output) = (self.request.priority, self.tokens.len() - self.prompt().len());
        let most = SUGGESTION_TOKENS
            + self.drafter.as_ref().map_or(0, Drafter::followed).min(REWRITTEN_TOKENS);
        Priority { is_editor: asked.is_editor && output < most, ..asked }
    }

    pub fn prompt(&self) -> &[u32] {
        &self.request.prompt
    }

    /// The number of tokens in its prompt and its output so far.
    pub fn length(&self) -> usize {
        self.tokens.len()
    }

    /// The furthest position that it has reached. Recomputing after a preemption does not count.
    pub fn progress(&self) -> usize {
        self.prefill.as_ref().map_or(self.tokens.len(), |prefill| prefill.reached)
    }

    /// Whether it has ever had pages, or is a later round of a search that has.
    pub fn has_started(&self) -> bool {
        matches!(self.tokens, Tokens::Own(_))
    }

    pub fn is_beam(&self) -> bool {
        matches!(self.client, Client::Beam(..))
    }

    /// A grammar's next mask depends on the last token, so such a sequence skips each step that is
    /// scheduled before that token has been read.
    pub fn has_grammar(&self) -> bool {
        self.request.grammar.is_some()
    }

    /// The most rows that its output can take.
    pub fn most_output(&self) -> usize {
        self.request.max_tokens * self.request.beam_search.as_ref().map_or(1, |search| search.width)
    }

    pub fn has_pages(&self) -> bool {
        !self.table.pages().is_empty()
    }

    pub fn is_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub fn is_in_step(&self, step: u64) -> bool {
        self.in_flight.iter().any(|rows| rows.step == step)
    }

    pub fn scheduled(&self) -> usize {
        self.scheduled
    }

    /// How many rows it could be given now, not counting draft tokens.
    pub fn rows_wanted(&self) -> usize {
        let is_last_token = self.tokens.len() + 1 == self.max_length();
        let unread = self.unread().is_some() && !is_last_token && !self.has_grammar();
        self.tokens.len() + usize::from(unread) - self.scheduled
    }

    /// The rows that it wants, minus those that it can reuse from the prefix cache.
    pub fn rows_to_go(&self) -> usize {
        self.rows_wanted() - self.reusable.saturating_sub(self.scheduled)
    }

    /// Whether it has its pages and wants just one row.
    pub fn is_decoding(&self) -> bool {
        self.has_pages() && self.rows_wanted() == 1
    }

    /// Whether it needs pages, or has several rows to compute and none yet in this step.
    pub fn wants_prefill(&self, step: u64) -> bool {
        !self.has_pages() || (self.rows_wanted() > 1 && !self.is_in_step(step))
    }

    /// Ends the request if its client has gone.
    pub fn check_wanted(&mut self) {
        if !self.with_reply(|reply| reply.is_wanted()) {
            self.end(Ok(Finish::Cancelled));
        } else if self.with_reply(|reply| reply.has_timed_out()) {
            self.end(Err(Error::Unavailable("the request's timeout expired in the queue".into())));
        }
    }

    pub fn end(&mut self, end: Result<Finish, Error>) {
        self.done = true;
        self.with_reply(|reply| reply.end(end));
    }

    /// The index of the in-flight sample that picks its next token, if there is one.
    fn unread(&self) -> Option<usize> {
        self.in_flight.back()?.picked.clone().next()
    }

    fn max_length(&self) -> usize {
        self.request.prompt.len() + self.request.max_tokens
    }

    fn reserved_output(&self) -> usize {
        (self.max_length() - self.tokens.len()).min(RESERVED_OUTPUT)
    }

    fn with_reply<T>(&mut self, action: impl FnOnce(&mut Reply) -> T) -> T {
        match &mut self.client {
            Client::Direct(reply) => action(reply),
            Client::Beam(search, _) => action(&mut lock(search).reply),
        }
    }
}
