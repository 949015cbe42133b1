//! Runs parsing and tokenising on blocking threads. Small bodies, large bodies and editor requests
//! each have their own queue (a lane), so that a keystroke never waits behind a batch job.

use std::sync::Arc;
use std::time::Instant;

use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use wingbeat_core::Error;

use crate::api::error::Result;
use crate::completion::job::Job;

/// How many tasks run at once in a lane for small bodies. A lane for large bodies runs one.
const QUICK_TASKS: usize = 8;
/// Parsing takes about a millisecond for this many bytes, and no plugin sends more.
pub const QUICK_PARSE_BYTES: usize = 1 << 20;
/// Tokenising takes some 50 ms for this many bytes.
const QUICK_TOKENISE_BYTES: usize = 128 << 10;
/// While an editor waits, a large body pauses for up to this many times its last prompt's time.
const PAUSE_FACTOR: u32 = 15;

pub struct Lanes {
    parsing: [Lane; 2],
    tokenising: [Lane; 2],
    /// An editor request is cheap at any size, since only the text near the cursor is tokenised.
    editors: Lane,
    /// This is closed whenever no editor request holds a receiver.
    waiting: watch::Sender<()>,
}

pub struct Lane(Arc<Semaphore>);

/// An editor request holds one for as long as it is in progress.
pub type Waiting = watch::Receiver<()>;

impl Default for Lanes {
    fn default() -> Self {
        let lane = |width| Lane(Arc::new(Semaphore::new(width)));
        let pair = || [QUICK_TASKS, 1].map(lane);
        let (editors, waiting) = (lane(QUICK_TASKS), watch::Sender::new(()));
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
        self.waiting.subscribe()
    }

    /// Returns the function that a request calls between tokenising its prompts. For a large body it
    /// pauses while an editor is waiting, or it would take a whole CPU core from the model.
    pub fn pause_for_editors(&self, body_bytes: usize) -> impl FnMut() + Send + use<> {
        let (waiting, mut resumed) = (self.waiting.clone(), None::<Instant>);
        move || {
            if let Some(since) = resumed.filter(|_| body_bytes > QUICK_TOKENISE_BYTES) {
                let pause = timeout(since.elapsed() * PAUSE_FACTOR, waiting.closed());
                Handle::current().block_on(pause).ok();
            }
            resumed = Some(Instant::now());
        }
    }
}

/// The editors' threads must stay free, so they take only one quick prompt at the first level.
pub fn fits_editors_lane(jobs: &[Job]) -> bool {
    matches!(jobs, [job] if job.is_quick_to_tokenise() && job.settings.priority == 0)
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

#[cfg(test)]
mod tests {
    use std::thread::sleep;
    use std::time::Duration;

    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn a_large_body_pauses_while_an_editor_waits() {
        const WORK: Duration = Duration::from_millis(2);
        let lanes = Lanes::default();
        let (_editor, mut pause) = (lanes.editor_waits(), lanes.pause_for_editors(usize::MAX));
        let two_prompts = lanes.tokenising(usize::MAX, false).run(move || {
            pause();
            sleep(WORK);
            let start = Instant::now();
            pause();
            Ok(start.elapsed())
        });
        assert!(two_prompts.await.unwrap() >= WORK * PAUSE_FACTOR);
    }
}
