//! Carries events from the engine's thread, which must not wait, to Triton's clients.

use std::iter::once;
use std::sync::{Arc, Weak};
use std::time::Instant;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::panics::contain;
use super::reply::Reply;
use super::worker::Worker;
use crate::generation::{Error, Event, Sink};
use crate::wire::{Answer, HEARTBEAT_INTERVAL};

enum Delivery {
    Event { reply: Arc<Reply>, row: usize, event: Event },
    StartBeating(Weak<Reply>),
}

/// The thread that sends one instance's responses. Dropping it waits for the last of them.
pub struct Responder(Worker<Delivery>);

impl Responder {
    pub fn start() -> Result<Self> {
        Worker::start("wingbeat-replies", respond).map(Self)
    }

    pub fn sink(&self, reply: &Arc<Reply>, row: usize) -> Box<dyn Sink> {
        Box::new(RowSink { reply: Arc::clone(reply), row, deliveries: self.0.sender() })
    }

    pub fn start_beating(&self, reply: &Arc<Reply>) {
        // The thread runs for as long as any sender is left.
        let _ = self.0.sender().send(Delivery::StartBeating(Arc::downgrade(reply)));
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

fn deliver(deliveries: impl Iterator<Item = Delivery>, beating: &mut Vec<Weak<Reply>>) {
    let mut replies = Vec::new();
    for delivery in deliveries {
        match delivery {
            Delivery::Event { reply, row, event } => {
                guard(&reply, || reply.absorb(row, event));
                replies.push(reply);
            }
            Delivery::StartBeating(reply) => beating.extend(Some(reply).filter(beat)),
        }
    }
    replies.dedup_by(|next, last| Arc::ptr_eq(next, last));
    for reply in replies {
        guard(&reply, || reply.flush());
    }
}

/// Returns whether the reply is still there.
fn beat(reply: &Weak<Reply>) -> bool {
    reply.upgrade().inspect(|reply| guard(reply, || reply.beat())).is_some()
}

/// A panic over one reply fails that request alone.
fn guard(reply: &Reply, work: impl FnOnce()) {
    if let Err(panic) = contain(work) {
        reply.expect(0, Answer::failed(Error::Internal(panic.to_string())));
        reply.flush();
    }
}

/// Fields drop in order, so the responder, and with it the instance, outlives the reply.
struct RowSink {
    reply: Arc<Reply>,
    row: usize,
    deliveries: Sender<Delivery>,
}

impl Sink for RowSink {
    fn send(&mut self, event: Event) {
        let (reply, row) = (Arc::clone(&self.reply), self.row);
        // The responder runs for as long as any sender is left.
        let _ = self.deliveries.send(Delivery::Event { reply, row, event });
    }

    fn is_cancelled(&self) -> bool {
        self.reply.is_cancelled()
    }
}
