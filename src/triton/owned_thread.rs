//! A thread that ends with its owner, so that an unloaded model leaves none behind.

use std::thread::{self, JoinHandle};

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender};

/// Dropping it waits for the thread, whose inbox closes once every sender has gone.
pub struct OwnedThread<T>(Option<(Sender<T>, JoinHandle<()>)>);

impl<T: Send + 'static> OwnedThread<T> {
    pub fn start(name: &str, work: impl FnOnce(Receiver<T>) + Send + 'static) -> Result<Self> {
        let (sender, inbox) = crossbeam_channel::unbounded();
        let thread = thread::Builder::new().name(name.into()).spawn(|| work(inbox))?;
        Ok(Self(Some((sender, thread))))
    }

    pub fn sender(&self) -> Sender<T> {
        self.0.as_ref().expect("taken only on drop").0.clone()
    }
}

impl<T> Drop for OwnedThread<T> {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            // A panic there has already been printed.
            let _ = thread.join();
        }
    }
}
