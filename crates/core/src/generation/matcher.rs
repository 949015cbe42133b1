//! Matches an output against a compiled grammar, and computes the mask of allowed next tokens.
//!
//! `llguidance` builds its lexer tables lazily, and they only grow. Here they are treated as a
//! cache: they can be dropped at any time, and are then rebuilt from the output so far. What is
//! cached affects neither the masks nor whether a limit is exceeded, so load and speculation cannot
//! change an answer.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use llguidance::api::{ParserLimits, StopReason};
use llguidance::derivre::NextByte;
use llguidance::earley::Parser;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{Recognizer, SimpleVob};
use llguidance::{CancellationHandle, TokenParser};
use wingbeat_system::sync::lock;

use super::{Error, Reservation, WORKING_MEMORY};

/// The limit on lexer work for one mask or one token, in `llguidance`'s units. It takes about 30 ms
/// to use up.
const LEXER_FUEL: u64 = 400_000;
/// The limit on Earley items at one position in the output. An optional property of a JSON schema
/// takes four.
const ITEMS_IN_ROW: usize = 5_000;
/// The limit on Earley items for one mask, and on the items kept for a whole output.
const ITEMS: usize = 4 << 20;
const SYMBOLS: usize = 200_000;
/// The longest run of bytes that a grammar may force. `llguidance` parses such a run all at once.
const FORCED_BYTES: usize = 64 << 10;
/// A wall-clock limit for one mask. The parser checks its item limits only between positions, and a
/// very ambiguous grammar can spend hours on one position. Since time depends on load, exceeding
/// this gives `Error::Unavailable` and not `Error::Invalid`.
const LONGEST_MASK: Duration = Duration::from_secs(30);
/// About how much memory the parser takes for each of these.
const BYTES_PER_SYMBOL: usize = 400;
const BYTES_PER_LEXEME: usize = 400;
const BYTES_PER_ITEM: usize = 16;
const BYTES_PER_OUTPUT_BYTE: usize = 64;

/// These limit work or size and never time, so that they do not depend on load.
pub fn parser_limits() -> ParserLimits {
    ParserLimits {
        step_lexer_fuel: LEXER_FUEL,
        max_items_in_row: ITEMS_IN_ROW,
        step_max_items: ITEMS,
        max_grammar_size: SYMBOLS,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

/// Lets one thread interrupt the masks that another is computing.
#[derive(Default)]
pub struct Interrupt {
    is_set: AtomicBool,
    /// The cancellation handle and the start time of each running parser.
    handles: Mutex<Vec<(CancellationHandle, Instant)>>,
}

impl Interrupt {
    pub fn set(&self) {
        self.is_set.store(true, Ordering::Relaxed);
        lock(&self.handles).iter().for_each(|(handle, _)| handle.cancel());
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Relaxed)
    }

    /// Fails if the parser has spent longer than `LONGEST_MASK` on one mask.
    pub fn check_time(&self) -> Result<(), Error> {
        if lock(&self.handles).first().is_some_and(|(_, since)| since.elapsed() > LONGEST_MASK) {
            let problem =
                format!("finding the grammar's next tokens took more than {LONGEST_MASK:?}");
            return Err(Error::Unavailable(problem));
        }
        Ok(())
    }

    fn detach_last(&self) {
        lock(&self.handles).pop();
    }

    fn attach(&self, parser: &mut TokenParser) {
        lock(&self.handles).push((parser.enable_cancellation(), Instant::now()));
        if self.is_set() {
            self.set();
        }
    }
}

/// Its size is reserved in the working memory for as long as it lives.
pub struct CompiledGrammar {
    start: Mutex<Parse>,
    memory: Reservation,
}

impl CompiledGrammar {
    /// This also computes the first mask, since some errors in a grammar only show up then.
    pub fn new(
        mut parser: TokenParser,
        symbols: usize,
        interrupt: &Interrupt,
    ) -> Result<Self, Error> {
        parser.start_without_prompt();
        let mut start = Parse { parser, consumed: 0, items: 0, fuel_at_start: 0 };
        start.refuel();
        start
            .guarded(interrupt, |parse| parse.force_bytes(interrupt).and_then(|()| parse.mask()))?;
        // Cloning detaches the parser from the interrupt of the client that compiled it.
        let start = start.clone();
        let memory = WORKING_MEMORY.take(start.bytes() + symbols * BYTES_PER_SYMBOL, false)?;
        Ok(Self { start: Mutex::new(start), memory })
    }

    pub fn bytes(&self) -> usize {
        self.memory.num_permits()
    }
}

pub struct Matcher {
    grammar: Arc<CompiledGrammar>,
    output: Vec<u32>,
    cached: Option<Parse>,
}

impl Matcher {
    pub fn new(grammar: Arc<CompiledGrammar>) -> Self {
        Self { grammar, output: Vec::new(), cached: None }
    }

    /// Appends a token that the last mask allowed. It is parsed by the next call of [`Self::mask`].
    pub fn push(&mut self, token: u32) {
        self.output.push(token);
    }

    pub fn output_length(&self) -> usize {
        self.output.len()
    }

    /// The tokens that may come next. There is at least one.
    pub fn mask(&mut self, interrupt: &Interrupt) -> Result<SimpleVob, Error> {
        let output = &self.output;
        if let Some(parse) = &mut self.cached {
            let warm =
                |parse: &mut Parse| parse.catch_up(output, interrupt).and_then(|()| parse.mask());
            match parse.guarded(interrupt, warm) {
                Ok(mask) if parse.would_pass_cold() => return Ok(mask),
                _ => self.cached = None,
            }
        }
        let start = lock(&self.grammar.start);
        let mut parse = Parse { parser: start.parser.deep_clone(), ..*start };
        drop(start);
        let mask = parse.guarded(interrupt, |parse| {
            parse.catch_up(output, interrupt)?;
            parse.fuel_at_start = parse.fuel_spent();
            parse.mask()
        })?;
        self.cached = Some(parse);
        Ok(mask)
    }

    /// Returns a copy that computes the masks after draft tokens without adding them to the output.
    /// Call [`Self::mask`] first.
    pub fn look_ahead(&self) -> Option<Lookahead> {
        self.cached.clone().map(Lookahead)
    }

    /// About how much memory [`Self::drop_tables`] would free.
    pub fn table_bytes(&self) -> usize {
        self.cached.as_ref().map_or(0, Parse::bytes)
    }

    pub fn drop_tables(&mut self) {
        self.cached = None;
    }
}

pub struct Lookahead(Parse);

impl Lookahead {
    /// The mask that would follow `token`. `None` is not an error: if the output does get there,
    /// the matcher computes the mask or reports the failure itself.
    pub fn mask_after(&mut self, token: u32, interrupt: &Interrupt) -> Option<SimpleVob> {
        let parse = &mut self.0;
        if parse.parser.token_env.tok_trie().eos_tokens().contains(&token) {
            return None;
        }
        let mask = parse.guarded(interrupt, |parse| {
            parse.consume(token, interrupt).and_then(|()| parse.mask())
        });
        mask.ok().filter(|_| parse.would_pass_cold())
    }
}

/// A clone shares the lexer's tables.
#[derive(Clone)]
struct Parse {
    parser: TokenParser,
    /// How many tokens of the output it has read.
    consumed: usize,
    /// An upper bound on the Earley items kept for those tokens.
    items: usize,
    /// The lexer fuel that had been spent before the first mask that used these tables.
    fuel_at_start: u64,
}

impl Parse {
    fn guarded<T>(
        &mut self,
        interrupt: &Interrupt,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        interrupt.attach(&mut self.parser);
        let result = catch_unwind(AssertUnwindSafe(|| Ok(work(self))));
        lock(&interrupt.handles).clear();
        result.unwrap_or_else(|_| Err(Error::invalid("grammar", "cannot be followed any further")))
    }

    /// Whether the last mask would also have stayed within its limit with no cached tables. In that
    /// case it would have done at most the total work of all masks since the tables were created.
    fn would_pass_cold(&self) -> bool {
        self.fuel_spent() - self.fuel_at_start <= LEXER_FUEL / 2
    }

    fn fuel_spent(&self) -> u64 {
        self.parser.parser.lexer_stats().total_fuel_spent as u64
    }

    fn bytes(&self) -> usize {
        let (parser, lexer) = (&self.parser.parser, self.parser.parser.lexer_stats());
        // The tables double as they grow, and each state has a bit for each lexeme.
        2 * lexer.num_bytes
            + lexer.num_states * lexer.num_regexps.div_ceil(8)
            + lexer.num_regexps * BYTES_PER_LEXEME
            + self.items * BYTES_PER_ITEM
            + parser.get_bytes().len() * BYTES_PER_OUTPUT_BYTE
    }

    fn catch_up(&mut self, output: &[u32], interrupt: &Interrupt) -> Result<(), Error> {
        output[self.consumed..].iter().try_for_each(|&token| self.consume(token, interrupt))
    }

    fn consume(&mut self, token: u32, interrupt: &Interrupt) -> Result<(), Error> {
        self.consumed += 1;
        if self.parser.stopped() {
            return Ok(());
        }
        self.refuel();
        let before = self.parser.parser_stats().all_items;
        self.parser.consume_token(token).map_err(|_| self.failure())?;
        self.items += self.parser.parser_stats().all_items - before;
        if self.items > ITEMS {
            return Err(too_many_ways());
        }
        match self.parser.check_stop().map_err(|_| self.failure())? {
            true => Ok(()),
            false => self.force_bytes(interrupt),
        }
    }

    fn mask(&mut self) -> Result<SimpleVob, Error> {
        match self.parser.stopped() {
            true => Ok(self.parser.token_env.tok_trie().eos_token_set()),
            false => self.parser.compute_mask().map_err(|_| self.failure()),
        }
    }

    /// `llguidance` resets the lexer's fuel only when it computes a mask. So this computes a
    /// trivial mask, for a byte prefix that no token starts with.
    fn refuel(&mut self) {
        let TokenParser { parser, bias_computer, .. } = &mut self.parser;
        parser.compute_bias(&**bias_computer, b"\xfe\xff");
    }

    /// Parses the bytes that the grammar forces next, or fails if there are too many.
    fn force_bytes(&mut self, interrupt: &Interrupt) -> Result<(), Error> {
        let parser = &mut self.parser.parser;
        if parser.grammar().lexer_spec().no_forcing || !parser.currently_forced_bytes().is_empty() {
            return Ok(());
        }
        if only_next_byte(parser).is_none() {
            return Ok(());
        }
        let (mut trial, end) = (self.parser.clone(), self.parser.token_env.tok_trie().eos_token());
        interrupt.attach(&mut trial);
        let forced = std::iter::from_fn(|| {
            let byte = only_next_byte(&mut trial.parser)?;
            trial.parser.apply_token(&[byte], end).ok()
        });
        let length = forced.take(FORCED_BYTES + 1).count();
        interrupt.detach_last();
        if length > FORCED_BYTES {
            let problem = format!("leaves no choice for more than {FORCED_BYTES} bytes in a row");
            return Err(Error::invalid("grammar", problem));
        }
        let parser = &mut self.parser.parser;
        let before = parser.stats().all_items;
        parser.force_bytes();
        self.items += parser.stats().all_items - before;
        Ok(())
    }

    fn failure(&self) -> Error {
        match self.parser.stop_reason() {
            StopReason::Cancelled => Error::Unavailable("the request was cancelled".into()),
            StopReason::LexerTooComplex | StopReason::ParserTooComplex => too_many_ways(),
            _ => Error::invalid("grammar", "allows no next token"),
        }
    }
}

/// The next byte, if the grammar allows just one and the output cannot end here.
fn only_next_byte(parser: &mut Parser) -> Option<u8> {
    if parser.is_accepting() {
        return None;
    }
    parser.with_recognizer(|recognizer| {
        let state = recognizer.lexer_state();
        if let NextByte::ForcedByte(byte) = recognizer.lexer_mut().next_byte(state) {
            return Some(byte);
        }
        recognizer.trie_started("only_next_byte");
        let mut allowed = (0..=u8::MAX).filter(|&byte| {
            let fits = recognizer.try_push_byte(byte);
            recognizer.pop_bytes(usize::from(fits));
            fits
        });
        let only = allowed.next().filter(|_| allowed.next().is_none());
        recognizer.trie_finished();
        only
    })
}

pub fn too_many_ways() -> Error {
    let problem = "has too many ways to go on at one place in the answer; use fewer optional \
                   properties or alternatives, simpler patterns, or rules that are not ambiguous";
    Error::invalid("grammar", problem)
}
