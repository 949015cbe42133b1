//! Runs parsing and tokenising on blocking threads. Small bodies, large bodies and editor requests
//! each have their own queue (a lane), so that a keystroke never waits behind a batch job.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use wingbeat_core::Error;

use crate::api::error::Result;

/// How many tasks run at once in a lane for small bodies. A lane for large bodies runs one.
const QUICK_WIDTH: usize = 8;
/// Parsing takes about a millisecond for this many bytes, and no plugin sends more.
pub const QUICK_PARSE_BYTES: usize = 1 << 20;
/// Tokenising takes some 50 ms for this many bytes.
const QUICK_TOKENISE_BYTES: usize = 128 << 10;
/// While an editor waits, a large body rests up to this many times as long as it has just worked.
const REST_FACTOR: u32 = 15;
const REST_POLL: Duration = Duration::from_millis(2);

pub struct Lanes {
    parsing: [Lane; 2],
    tokenising: [Lane; 2],
    /// An editor request is cheap at any size, since only the text near the cursor is tokenised.
    editors: Lane,
    /// Each editor's request in progress holds a clone of this.
    waiting: Waiting,
}

pub struct Lane(Arc<Semaphore>);

/// Whoever holds one counts as an editor who is waiting.
pub type Waiting = Arc<()>;

impl Default for Lanes {
    fn default() -> Self {
        let lane = |width| Lane(Arc::new(Semaphore::new(width)));
        let pair = || [QUICK_WIDTH, 1].map(lane);
        let (editors, waiting) = (lane(QUICK_WIDTH), Waiting::default());
        Self { parsing: pair(), tokenising: pair(), editors, waiting }
    }
}

impl Lanes {
    pub fn parsing(&self, body_bytes: usize) -> &Lane {
        &self.parsing[usize::from(body_bytes > QUICK_PARSE_BYTES)]
    }

    pub fn tokenising(&self, body_bytes: usize, from_editor: bool) -> &Lane {
        match from_editor {
            true => &self.editors,
            false => &self.tokenising[usize::from(body_bytes > QUICK_TOKENISE_BYTES)],
        }
    }

    pub fn editor_waits(&self) -> Waiting {
        self.waiting.clone()
    }

    /// Gives what a body's tokenising calls between its prompts. On a CPU, a large body would
    /// otherwise take a whole core from the model while it writes a suggestion.
    pub fn rest(&self, body_bytes: usize) -> impl FnMut() + Send + use<> {
        let (waiting, mut resumed) = (Arc::downgrade(&self.waiting), None::<Instant>);
        move || {
            let worked = resumed.filter(|_| body_bytes > QUICK_TOKENISE_BYTES);
            let end = worked.map(|since| Instant::now() + since.elapsed() * REST_FACTOR);
            while waiting.strong_count() > 1 && end.is_some_and(|end| Instant::now() < end) {
                thread::sleep(REST_POLL);
            }
            resumed = Some(Instant::now());
        }
    }
}

impl Lane {
    /// Does `work` on another thread, so that no stream waits for it.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.0.clone().acquire_owned().await;
        let outcome = spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        outcome.await.map_err(|_| Error::Internal("reading the request failed".into()))?
    }
}
