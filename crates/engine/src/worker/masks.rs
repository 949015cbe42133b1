//! Computes grammar token masks on other threads. A sequence is not scheduled until its masks are
//! ready, so a slow grammar delays only its own client.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Select, Sender, TryRecvError};
use llguidance::toktrie::SimpleVob;
use tokio::sync::Semaphore;
use wingbeat_core::fair_pool::{FairPool, Owner, Pace};
use wingbeat_core::{Error, Grammar, Interrupt, Matcher, Reservation, WORKING_MEMORY};
use wingbeat_system::os;

/// A mask computation that takes more CPU time than this is slow. No step then waits for that
/// sequence's next masks.
pub const SLOW: Duration = Duration::from_millis(10);
const SLOW_THREADS: usize = 4;
/// The most draft tokens that get masks for one step.
const MOST_DRAFT_TOKENS: usize = 63;
/// The most memory that one client's sequences may keep in matcher tables between tokens.
const CLIENT_BYTES: usize = 64 << 20;
/// Beyond this much, one sender's sequences keep their tables only while at least half of the
/// working memory is free.
const SENDER_BYTES: usize = 8 << 20;

pub struct MaskThreads {
    pool: Arc<FairPool>,
    clients: Allowances,
    senders: Allowances,
    /// This channel holds a message once some masks are ready.
    wake: (Sender<()>, Receiver<()>),
}

impl Default for MaskThreads {
    fn default() -> Self {
        let pool = Arc::new(FairPool::new("wingbeat-masks", SLOW_THREADS));
        let (clients, senders) = Default::default();
        Self { pool, clients, senders, wake: crossbeam_channel::bounded(1) }
    }
}

/// The remaining bytes of matcher tables that each client, or each sender, may keep.
#[derive(Default)]
struct Allowances(HashMap<u64, Weak<Semaphore>>);

impl Allowances {
    /// Returns the allowance for `id`, creating one of `bytes` if necessary. It lives as long as a
    /// sequence holds it.
    fn of(&mut self, id: u64, bytes: usize) -> Arc<Semaphore> {
        self.0.retain(|_, allowance| allowance.strong_count() > 0);
        let allowance = self.0.get(&id).and_then(Weak::upgrade);
        let allowance = allowance.unwrap_or_else(|| Arc::new(Semaphore::new(bytes)));
        self.0.insert(id, Arc::downgrade(&allowance));
        allowance
    }
}

impl MaskThreads {
    pub fn follow(&mut self, grammar: &Grammar, owner: Owner) -> Result<GrammarMasks, Error> {
        let work = Work {
            matcher: grammar.matcher()?,
            client_allowance: self.clients.of(owner.client, CLIENT_BYTES),
            sender_allowance: self.senders.of(owner.sender, SENDER_BYTES),
            memory: None,
            masks: Vec::new(),
            draft: Vec::new(),
            pace: Pace::Quick,
        };
        Ok(GrammarMasks {
            stage: Some(Stage::Used(Box::new(work))),
            owner,
            interrupt: Arc::default(),
            pool: self.pool.clone(),
            wake: self.wake.0.clone(),
        })
    }

    /// Returns true once some masks may be ready, and false at `deadline` or when `inbox` has a
    /// message.
    pub fn wait<T>(&self, inbox: &Receiver<T>, deadline: Instant) -> bool {
        let mut select = Select::new();
        select.recv(inbox);
        select.recv(&self.wake.1);
        select.ready_deadline(deadline).is_ok()
            && inbox.is_empty()
            && self.wake.1.try_recv().is_ok()
    }
}

/// One sequence's masks. Dropping it interrupts their computation.
pub struct GrammarMasks {
    /// This is `None` once the grammar has failed.
    stage: Option<Stage>,
    owner: Owner,
    interrupt: Arc<Interrupt>,
    pool: Arc<FairPool>,
    wake: Sender<()>,
}

enum Stage {
    /// The masks have gone into a step, or none has been computed yet.
    Used(Box<Work>),
    /// `is_expected` says whether the next step should wait a little for them.
    Pending {
        result: Receiver<Result<Box<Work>, Error>>,
        is_expected: bool,
    },
    Ready(Box<Work>),
}

impl GrammarMasks {
    pub fn is_used(&self) -> bool {
        matches!(self.stage, Some(Stage::Used(_)))
    }

    pub fn is_pending(&self) -> bool {
        matches!(self.stage, Some(Stage::Pending { .. }))
    }

    pub fn is_expected(&self) -> bool {
        matches!(self.stage, Some(Stage::Pending { is_expected: true, .. }))
    }

    pub fn stop_expecting(&mut self) {
        if let Some(Stage::Pending { is_expected, .. }) = &mut self.stage {
            *is_expected = false;
        }
    }

    /// Starts computing the mask that follows `output`, and the masks for a draft of at most `most`
    /// tokens. The draft is built from `draft_tokens`, each with its chance of acceptance, and from
    /// the tokens that the grammar forces.
    pub fn request(
        &mut self,
        output: &[u32],
        draft_tokens: impl Iterator<Item = (u32, f32)>,
        most: usize,
    ) {
        let is_used = |stage: &mut Stage| matches!(stage, Stage::Used(_));
        let Some(Stage::Used(mut work)) = self.stage.take_if(is_used) else { return };
        let known = work.matcher.output_length();
        output[known..].iter().for_each(|&token| work.matcher.push(token));
        let most = most.min(MOST_DRAFT_TOKENS);
        let draft_tokens: Vec<_> = draft_tokens.take(most).collect();
        let (pace, (sender, result)) = (work.pace, crossbeam_channel::bounded(1));
        self.stage = Some(Stage::Pending { result, is_expected: pace == Pace::Quick });
        let (mut work, interrupt, wake) = (Some(work), self.interrupt.clone(), self.wake.clone());
        self.pool.submit(self.owner, pace, move |_| {
            let mut work = work.take().filter(|_| !interrupt.is_set())?;
            sender.send(work.compute(&draft_tokens, most, &interrupt).map(|()| work)).ok();
            wake.try_send(()).ok();
            None
        });
    }

    /// Returns whether the masks have become ready.
    pub fn poll(&mut self) -> Result<bool, Error> {
        let Some(Stage::Pending { result, .. }) = &self.stage else { return Ok(false) };
        let work = match result.try_recv() {
            Ok(work) => work,
            Err(TryRecvError::Empty) => return self.interrupt.check_time().map(|()| false),
            Err(TryRecvError::Disconnected) => {
                Err(Error::Internal("computing the grammar's mask failed".into()))
            }
        };
        self.stage = None;
        self.stage = Some(Stage::Ready(work?));
        Ok(true)
    }

    /// The draft tokens that have masks, each with its chance.
    pub fn draft(&self) -> &[(u32, f32)] {
        if let Some(Stage::Ready(work)) = &self.stage { &work.draft } else { &[] }
    }

    /// The masks of the next token and of the token after each draft token. They must be ready.
    pub fn take(&mut self) -> Vec<SimpleVob> {
        let Some(Stage::Ready(mut work)) = self.stage.take() else {
            panic!("a sequence was scheduled before its masks were ready");
        };
        let masks = std::mem::take(&mut work.masks);
        self.stage = Some(Stage::Used(work));
        masks
    }
}

impl Drop for GrammarMasks {
    fn drop(&mut self) {
        self.interrupt.set();
        // Freeing large tables takes milliseconds, which is too long for the engine's thread.
        let mut stage = self.stage.take();
        self.pool.submit(self.owner, Pace::Quick, move |_| {
            drop(stage.take());
            None
        });
    }
}

/// The data that moves between the engine's thread and the thread that computes the masks.
struct Work {
    matcher: Matcher,
    client_allowance: Arc<Semaphore>,
    sender_allowance: Arc<Semaphore>,
    /// Reserves the size of the tables and masks in those allowances and in the working memory.
    memory: Option<Vec<Reservation>>,
    masks: Vec<SimpleVob>,
    draft: Vec<(u32, f32)>,
    /// Whether the last computation was quick or slow.
    pace: Pace,
}

impl Work {
    fn compute(
        &mut self,
        draft_tokens: &[(u32, f32)],
        most: usize,
        interrupt: &Interrupt,
    ) -> Result<(), Error> {
        let started = os::thread_cpu_time();
        self.masks = vec![self.matcher.mask(interrupt)?];
        self.draft.clear();
        self.extend_draft(draft_tokens, most, interrupt);
        if self.matcher.output_length() == 0 {
            // The sequence may wait in the queue for a long time, and its tables are still cheap to
            // rebuild.
            self.matcher.drop_tables();
        }
        self.memory = None;
        let mask_bytes = self.masks.len() * size_of_val(self.masks[0].as_slice());
        self.memory = self.reserve(self.matcher.table_bytes() + mask_bytes);
        if self.memory.is_none() {
            self.matcher.drop_tables();
            self.masks.truncate(1);
            self.draft.clear();
        }
        self.pace = if os::thread_cpu_time() - started > SLOW { Pace::Slow } else { Pace::Quick };
        Ok(())
    }

    /// Where the grammar allows only one token, that token is drafted and counts as certain. The
    /// remaining `draft_tokens` are dropped after one that differs from a forced token or is not
    /// allowed.
    fn extend_draft(
        &mut self,
        mut draft_tokens: &[(u32, f32)],
        most: usize,
        interrupt: &Interrupt,
    ) -> Option<()> {
        let (mut ahead, mut chance) = (None, 1.0);
        while self.draft.len() < most {
            let (mask, draft_token) = (self.masks.last()?, draft_tokens.first().copied());
            let forced = mask.first_bit_set().filter(|_| mask.num_set() == 1);
            let is_allowed =
                |&(token, _): &(u32, f32)| (token as usize) < mask.len() && mask.is_allowed(token);
            let token;
            (token, chance) =
                forced.map(|token| (token as u32, chance)).or(draft_token.filter(is_allowed))?;
            draft_tokens = if draft_token.is_some_and(|(draft_token, _)| draft_token == token) {
                &draft_tokens[1..]
            } else {
                &[]
            };
            let ahead = ahead.get_or_insert_with(|| self.matcher.look_ahead()).as_mut()?;
            self.masks.push(ahead.mask_after(token, interrupt)?);
            self.draft.push((token, chance));
        }
        Some(())
    }

    fn reserve(&self, bytes: usize) -> Option<Vec<Reservation>> {
        let take = |allowance: &Arc<Semaphore>| {
            allowance.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok()
        };
        let clients = take(&self.client_allowance)?;
        Some(match take(&self.sender_allowance) {
            Some(senders) => vec![clients, senders, WORKING_MEMORY.take(bytes, false).ok()?],
            None => vec![clients, WORKING_MEMORY.take_spare(bytes)?],
        })
    }
}
