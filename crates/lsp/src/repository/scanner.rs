//! The thread that keeps one repository's index up to date.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::time::Instant;

use super::index::Index;

/// After a scan the thread rests this many times as long, so that frequent saves in a large
/// repository do not keep a core busy.
const REST_FACTOR: u32 = 20;

pub struct Scanner {
    pub index: Arc<Index>,
    requests: Sender<PathBuf>,
    has_finished_once: Arc<AtomicBool>,
}

impl Scanner {
    pub fn start(root: PathBuf, on_finish: Arc<dyn Fn() + Send + Sync>) -> Self {
        let (requests, receiver) = channel();
        let (index, has_finished_once) = (Arc::new(Index::new(root)), Arc::default());
        let scanner = Self {
            index: index.clone(),
            requests,
            has_finished_once: Arc::clone(&has_finished_once),
        };
        std::thread::spawn(move || {
            while let Ok(first) = receiver.recv() {
                let started = Instant::now();
                index.scan(receiver.try_iter().last().unwrap_or(first));
                has_finished_once.store(true, Ordering::Relaxed);
                on_finish();
                std::thread::sleep(started.elapsed() * REST_FACTOR);
            }
        });
        scanner
    }

    pub fn scan_around(&self, path: &Path) {
        self.requests.send(path.into()).ok();
    }

    pub fn has_finished_once(&self) -> bool {
        self.has_finished_once.load(Ordering::Relaxed)
    }
}
