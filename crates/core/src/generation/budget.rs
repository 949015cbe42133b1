//! A memory budget shared by all requests in progress.

use std::sync::{Arc, LazyLock};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Error;

/// This bounds the memory for the grammars, token healing tables, log-probabilities, echoes and
/// prompts of all requests in progress, across all models in the process. A few bytes of a request
/// body can ask for megabytes of each.
pub static WORKING_MEMORY: LazyLock<Budget> = LazyLock::new(|| Budget::new(512 << 20));
/// Editor requests may exceed a budget by `1 / EDITORS_SHARE` of its limit.
const EDITORS_SHARE: usize = 16;

/// Bytes reserved from a budget. They are returned when this is dropped.
pub type Reservation = OwnedSemaphorePermit;

pub struct Budget {
    limit: usize,
    /// The bytes still available, including the extra part for editor requests.
    left: Arc<Semaphore>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, left: Arc::new(Semaphore::new(limit + limit / EDITORS_SHARE)) }
    }

    /// Reserves `bytes`, or the whole limit if that is less. Even a valid request is refused if
    /// other requests in progress have used up the budget.
    pub fn take(&self, bytes: usize, for_editor: bool) -> Result<Reservation, Error> {
        let kept = if for_editor { 0 } else { self.limit / EDITORS_SHARE };
        let problem = "too many large requests at once; try again shortly";
        self.take_leaving(bytes.min(self.limit), kept)
            .ok_or_else(|| Error::Unavailable(problem.into()))
    }

    /// Reserves `bytes` for an optional use such as a cache, but only if half of the budget
    /// remains.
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
    fn part_of_a_budget_is_reserved_for_editors() {
        let budget = Budget::new(1600);
        let batch = budget.take(5000, false).unwrap();
        assert!(budget.take(1, false).is_err());
        let keystroke = budget.take(100, true).unwrap();
        assert!(budget.take(1, true).is_err());
        drop((batch, keystroke));
        assert!(budget.take(5000, true).is_ok());
    }

    #[test]
    fn optional_reservations_leave_half_of_the_budget() {
        let budget = Budget::new(1600);
        let _cache = budget.take_spare(900).unwrap();
        assert!(budget.take_spare(1).is_none() && budget.take(700, false).is_ok());
    }
}
