//! Threads for parsing and tokenising, in lanes, so that a keystroke never waits behind a batch.

use std::sync::Arc;
use std::thread;

use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_blocking;

use super::error::Result;
use crate::generation::Error;

/// How many pieces of work a quick lane does at a time. A bulk lane does one.
const QUICK_WIDTH: usize = 8;
/// Parsing takes about a millisecond for this many bytes, and no plugin sends more.
pub const QUICK_PARSE_BYTES: usize = 1 << 20;
/// Tokenising takes some 50 ms for this many bytes.
const QUICK_TOKENISE_BYTES: usize = 128 << 10;

pub struct Lanes {
    parsing: [Lane; 2],
    tokenising: [Lane; 2],
    /// Of an editor's one prompt, only what is near the cursor is tokenised, whatever its size.
    editors: Lane,
}

pub struct Lane {
    turns: Arc<Semaphore>,
    is_bulk: bool,
}

impl Default for Lanes {
    fn default() -> Self {
        let lane = |is_bulk| {
            let width = if is_bulk { 1 } else { QUICK_WIDTH };
            Lane { turns: Arc::new(Semaphore::new(width)), is_bulk }
        };
        let pair = || [lane(false), lane(true)];
        Self { parsing: pair(), tokenising: pair(), editors: lane(false) }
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
}

impl Lane {
    /// Does `work` on another thread, so that no stream waits for it.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.turns.clone().acquire_owned().await;
        let (sender, outcome) = oneshot::channel();
        let work = move || {
            let _turn = turn;
            sender.send(work()).ok();
        };
        if self.is_bulk {
            // A thread cannot take its priority back, so this one is not the runtime's.
            let yielding = || {
                lower_priority();
                work();
            };
            thread::Builder::new().name("wingbeat-bulk".into()).spawn(yielding).ok();
        } else {
            spawn_blocking(work);
        }
        outcome.await.map_err(|_| Error::Internal("reading the request failed".into()))?
    }
}

/// On a CPU, a bulk thread would otherwise take a whole core from the model.
fn lower_priority() {
    const NICENESS: i32 = 10;
    // Elsewhere the niceness is the whole process's.
    if cfg!(target_os = "linux") {
        // SAFETY: the call takes no pointers, and changes only how this thread is scheduled.
        unsafe { libc::nice(NICENESS) };
    }
}
