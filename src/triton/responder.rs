//! Carries events from the engine's thread, which must not wait, to Triton's clients.

use std::iter::once;
use std::sync::{Arc, Weak};
use std::time::Instant;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use wingbeat_core::{Error, Event, Sink};
use wingbeat_wire::{HEARTBEAT_INTERVAL, Reply, ResponseBuilder};

use super::owned_thread::OwnedThread;
use super::panics::contain;
use super::pending::PendingRequest;

enum Delivery {
    Event { pending: Arc<PendingRequest>, row: usize, event: Event },
    StartBeating(Weak<PendingRequest>),
}

/// The thread that sends one instance's responses. Dropping it waits for the last of them.
pub struct Responder(OwnedThread<Delivery>);

impl Responder {
    pub fn start() -> Result<Self> {
        OwnedThread::start("wingbeat-replies", respond).map(Self)
    }

    pub fn sink(&self, pending: &Arc<PendingRequest>, row: usize) -> Box<dyn Sink> {
        Box::new(RowSink { pending: Arc::clone(pending), row, deliveries: self.0.sender() })
    }

    pub fn start_beating(&self, pending: &Arc<PendingRequest>) {
        // The thread runs for as long as any sender is left.
        let _ = self.0.sender().send(Delivery::StartBeating(Arc::downgrade(pending)));
    }
}

fn respond(deliveries: Receiver<Delivery>) {
    let (mut beating, mut next_beat) = (Vec::new(), Instant::now());
    loop {
        match deliveries.recv_deadline(next_beat) {
            // All that is waiting is taken in first, so that a backlog becomes fewer responses.
            Ok(first) => {
                let waiting = deliveries.try_iter().take(deliveries.len());
                deliver(once(first).chain(waiting), &mut beating);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if next_beat <= Instant::now() {
            beating.retain(beat);
            next_beat = Instant::now() + HEARTBEAT_INTERVAL;
        }
    }
}

fn deliver(deliveries: impl Iterator<Item = Delivery>, beating: &mut Vec<Weak<PendingRequest>>) {
    let mut touched = Vec::new();
    for delivery in deliveries {
        match delivery {
            Delivery::Event { pending, row, event } => {
                guard(&pending, || pending.absorb(row, event));
                touched.push(pending);
            }
            Delivery::StartBeating(pending) => beating.push(pending),
        }
    }
    touched.dedup_by(|next, last| Arc::ptr_eq(next, last));
    for pending in touched {
        guard(&pending, || pending.flush());
    }
}

/// Returns whether the request is still there.
fn beat(pending: &Weak<PendingRequest>) -> bool {
    let Some(pending) = pending.upgrade() else { return false };
    guard(&pending, || pending.send_heartbeat(&Reply::default()));
    true
}

/// A panic over one request fails that request alone.
fn guard(pending: &PendingRequest, work: impl FnOnce()) {
    if let Err(panic) = contain(work) {
        pending.expect(0, ResponseBuilder::failed(Error::Internal(panic.to_string())));
        pending.flush();
    }
}

/// Fields drop in order, so the responder, and with it the instance, outlives the request.
struct RowSink {
    pending: Arc<PendingRequest>,
    row: usize,
    deliveries: Sender<Delivery>,
}

impl Sink for RowSink {
    fn send(&mut self, event: Event) {
        let (pending, row) = (Arc::clone(&self.pending), self.row);
        // The responder runs for as long as any sender is left.
        let _ = self.deliveries.send(Delivery::Event { pending, row, event });
    }

    fn is_cancelled(&self) -> bool {
        self.pending.is_cancelled()
    }
}
