//! Memory that the requests in progress share.

use std::sync::{Arc, LazyLock};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Error;

/// This bounds the grammars, healing tables, log-probabilities, echoes and prompts of all requests
/// in progress, on all of a process's models. A few bytes of a body can ask for megabytes of each.
pub static WORKING_MEMORY: LazyLock<Budget> = LazyLock::new(|| Budget::new(512 << 20));
/// Editors may exceed a budget by one part in this many.
const EDITORS_SHARE: usize = 16;

/// Bytes of a budget, which go back to it when this is dropped.
pub type Reservation = OwnedSemaphorePermit;

pub struct Budget {
    limit: usize,
    /// This includes the editors' part.
    left: Arc<Semaphore>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, left: Arc::new(Semaphore::new(limit + limit / EDITORS_SHARE)) }
    }

    /// Takes `bytes`, or the whole limit if that is less. It refuses a request that is within its
    /// own limits, if those in progress have taken the memory.
    pub fn take(&self, bytes: usize, for_editor: bool) -> Result<Reservation, Error> {
        let kept = if for_editor { 0 } else { self.limit / EDITORS_SHARE };
        let problem = "too many large requests at once; try again shortly";
        self.take_leaving(bytes.min(self.limit), kept)
            .ok_or_else(|| Error::Unavailable(problem.into()))
    }

    /// Takes `bytes` for something that can do without them, if half of the budget is then left.
    pub fn take_spare(&self, bytes: usize) -> Option<Reservation> {
        self.take_leaving(bytes, self.limit / 2)
    }

    fn take_leaving(&self, bytes: usize, kept: usize) -> Option<Reservation> {
        let leaves_enough = bytes + kept <= self.left.available_permits();
        leaves_enough.then(|| self.left.clone().try_acquire_many_owned(bytes as u32).ok())?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn others_cannot_take_the_last_of_a_budget_from_editors() {
        let budget = Budget::new(1600);
        let batch = budget.take(5000, false).unwrap();
        assert!(budget.take(1, false).is_err());
        let keystroke = budget.take(100, true).unwrap();
        assert!(budget.take(1, true).is_err());
        drop((batch, keystroke));
        assert!(budget.take(5000, true).is_ok());
    }

    #[test]
    fn what_can_do_without_memory_leaves_half_of_it() {
        let budget = Budget::new(1600);
        let _cache = budget.take_spare(900).unwrap();
        assert!(budget.take_spare(1).is_none() && budget.take(700, false).is_ok());
    }
}
