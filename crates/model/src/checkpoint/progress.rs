//! Shows how far a long download or load has come: a bar on a terminal, and otherwise log lines.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use wingbeat_system::sync::lock;

/// Nothing is shown for work that finishes within this time.
const QUIET: Duration = Duration::from_secs(1);
const BETWEEN_LINES: Duration = Duration::from_secs(5);

pub struct Progress {
    label: String,
    state: Mutex<State>,
}

struct State {
    done: u64,
    total: u64,
    next_report: Instant,
    bar: Option<ProgressBar>,
}

impl Progress {
    /// Counts bytes.
    pub fn new(label: String, total: u64) -> Self {
        let state = State { done: 0, total, next_report: Instant::now() + QUIET, bar: None };
        Self { label, state: Mutex::new(state) }
    }

    pub fn advance(&self, bytes: u64) {
        let mut state = lock(&self.state);
        state.done += bytes;
        let State { done, total, .. } = *state;
        if done >= total {
            state.bar = None;
        } else if Instant::now() >= state.next_report {
            let bar = state.bar.get_or_insert_with(|| self.bar(done, total));
            bar.set_position(done);
            if bar.is_hidden() {
                log::info!("{}: {}% of {}", self.label, done * 100 / total, HumanBytes(total));
                state.next_report = Instant::now() + BETWEEN_LINES;
            }
        }
    }

    fn bar(&self, done: u64, total: u64) -> ProgressBar {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        ProgressBar::new(total)
            .with_style(style.expect("the template is valid"))
            .with_message(self.label.clone())
            .with_position(done)
            .with_finish(ProgressFinish::AndClear)
    }
}
