//! Carries events from the engine's thread, which must not wait, to Triton's clients.

use std::iter::once;
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Instant;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use wingbeat_core::{Error, Event, Sink};
use wingbeat_wire::{Failure, HEARTBEAT_INTERVAL, Reply};

use super::owned_thread::OwnedThread;
use super::panics::contain;
use super::pending::PendingRequest;

enum Delivery {
    Event { pending: Arc<PendingRequest>, row: usize, event: Event },
    StartHeartbeats(Weak<PendingRequest>),
}

/// The thread that sends one instance's responses. Dropping it waits for the last of them.
pub struct Responder(OwnedThread<Delivery>);

impl Responder {
    pub fn start() -> Result<Self> {
        OwnedThread::start("wingbeat-replies", respond).map(Self)
    }

    pub fn sink(&self, pending: &Arc<PendingRequest>, row: usize) -> Box<dyn Sink> {
        Box::new(RowSink { held: self.hold(pending), row })
    }

    pub fn hold(&self, pending: &Arc<PendingRequest>) -> HeldRequest {
        HeldRequest { pending: Arc::clone(pending), deliveries: self.0.sender() }
    }

    pub fn start_heartbeats(&self, pending: &Arc<PendingRequest>) {
        // The thread runs for as long as any sender is left.
        let _ = self.0.sender().send(Delivery::StartHeartbeats(Arc::downgrade(pending)));
    }
}

fn respond(deliveries: Receiver<Delivery>) {
    let (mut beating, mut next_beat) = (Vec::new(), Instant::now());
    loop {
        match deliveries.recv_deadline(next_beat) {
            // Every waiting event is merged first, so that a backlog becomes fewer responses.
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
            Delivery::StartHeartbeats(pending) => beating.push(pending),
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
    guard(&pending, || pending.respond(Reply::default().outputs(), false));
    true
}

/// A panic while handling one request fails that request alone.
fn guard(pending: &PendingRequest, work: impl FnOnce()) {
    if let Err(panic) = contain(work) {
        pending.refuse(Failure::Error(Error::Internal(panic.to_string())));
    }
}

/// A request that another thread works on. Unloading the model waits until this has been dropped.
/// Fields drop in order, so the responder, and with it Triton's instance, outlives the request.
pub struct HeldRequest {
    pending: Arc<PendingRequest>,
    deliveries: Sender<Delivery>,
}

impl Deref for HeldRequest {
    type Target = PendingRequest;

    fn deref(&self) -> &PendingRequest {
        &self.pending
    }
}

struct RowSink {
    held: HeldRequest,
    row: usize,
}

impl Sink for RowSink {
    fn send(&mut self, event: Event) {
        let (pending, row) = (Arc::clone(&self.held.pending), self.row);
        // The responder runs for as long as any sender is left.
        let _ = self.held.deliveries.send(Delivery::Event { pending, row, event });
    }

    fn is_cancelled(&self) -> bool {
        self.held.is_cancelled()
    }
}
