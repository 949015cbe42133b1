//! Carries bytes from one GPU's stream to another's, and the host waits for neither.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::sys::CUresult;

use super::{Address, Event, Gpu, Memory, Pinned, checked, library};

/// Some of a GPU's memory.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: Address,
    pub bytes: usize,
}

/// Where the bytes wait until the receiver is ready for them. It starts as zeros, so after a fault
/// of the sender the receiver gets those or earlier bytes, and never arbitrary ones.
enum Staging {
    OnReceiver(Memory),
    OnHost(Pinned),
}

pub struct Link {
    sender: Arc<Gpu>,
    receiver: Arc<Gpu>,
    bytes: usize,
    /// Two slots alternate, so that the sender can be a step ahead. The event marks the end of its copies.
    slots: Vec<(Staging, Event)>,
    turn: usize,
}

impl Link {
    /// For up to this many `bytes` at a time. They go through the host unless a peer copy is both
    /// wanted and possible.
    pub fn new(sender: &Arc<Gpu>, receiver: &Arc<Gpu>, bytes: usize, peer: bool) -> Result<Self> {
        let peer = peer && opens_access(sender, receiver)? && opens_access(receiver, sender)?;
        let slot = || {
            let staging = match peer {
                true => Staging::OnReceiver(Memory::zeroed(receiver, bytes)?),
                false => Staging::OnHost(Pinned::new(sender, bytes.div_ceil(4))?),
            };
            anyhow::Ok((staging, Event::new(sender, false)?))
        };
        let slots = vec![slot()?, slot()?];
        receiver.finish()?;
        Ok(Self { sender: sender.clone(), receiver: receiver.clone(), bytes, slots, turn: 0 })
    }

    pub fn is_peer_copy(&self) -> bool {
        matches!(self.slots[0].0, Staging::OnReceiver(_))
    }

    /// Starts to copy the spans out, after all that the sender has been given so far.
    ///
    /// # Safety
    ///
    /// The spans must lie in the sender's [`Memory`]. What was sent two turns ago must have arrived.
    pub unsafe fn send(&mut self, spans: &[Span]) -> Result<()> {
        let (Gpu { context, stream, .. }, peer) = (&*self.sender, self.receiver.context);
        let (staging, sent) = &self.slots[self.turn];
        let _entered = self.sender.enter()?;
        for (offset, Span { address, bytes }) in self.laid_out(spans) {
            // SAFETY: the caller vouches for the source, the slot has room, and nothing reads it.
            unsafe {
                match staging {
                    Staging::OnReceiver(memory) => {
                        let to = memory.address() + offset as u64;
                        call!(cuMemcpyPeerAsync(to, peer, address, *context, bytes, *stream))?
                    }
                    Staging::OnHost(pinned) => {
                        let to = pinned.start.byte_add(offset).cast();
                        call!(cuMemcpyDtoHAsync_v2(to, address, bytes, *stream))?
                    }
                }
            }
        }
        sent.record()
    }

    /// Has the receiver wait for what was last sent, and copy it into spans of the same sizes.
    ///
    /// # Safety
    ///
    /// The spans must lie in the receiver's [`Memory`].
    pub unsafe fn receive(&mut self, spans: &[Span]) -> Result<()> {
        let ((staging, sent), stream) = (&self.slots[self.turn], self.receiver.stream);
        let _entered = self.receiver.enter()?;
        // SAFETY: both handles are alive, and the event may be of another context.
        unsafe { call!(cuStreamWaitEvent(stream, sent.event, 0))? };
        for (offset, Span { address, bytes }) in self.laid_out(spans) {
            // SAFETY: the caller vouches for the target, and the source lies within the slot.
            unsafe {
                match staging {
                    Staging::OnReceiver(memory) => {
                        let from = memory.address() + offset as u64;
                        call!(cuMemcpyDtoDAsync_v2(address, from, bytes, stream))?
                    }
                    Staging::OnHost(pinned) => {
                        let from = pinned.start.byte_add(offset).cast();
                        call!(cuMemcpyHtoDAsync_v2(address, from, bytes, stream))?
                    }
                }
            }
        }
        self.turn ^= 1;
        Ok(())
    }

    /// Gives each span that is not empty its offset in a slot.
    fn laid_out(&self, spans: &[Span]) -> impl Iterator<Item = (usize, Span)> {
        assert!(spans.iter().map(|span| span.bytes).sum::<usize>() <= self.bytes);
        spans.iter().filter(|span| span.bytes > 0).scan(0, |end, &span| {
            *end += span.bytes;
            Some((*end - span.bytes, span))
        })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // A slot waits only for its own GPU, and both use it.
        if !(self.sender.becomes_idle() && self.receiver.becomes_idle()) {
            std::mem::forget(std::mem::take(&mut self.slots));
        }
    }
}

/// Whether `gpu` can now reach the memory of `peer`.
fn opens_access(gpu: &Gpu, peer: &Gpu) -> Result<bool> {
    let (device, other) = (gpu.properties.device, peer.properties.device);
    if device == other {
        return Ok(true);
    }
    let _entered = gpu.enter()?;
    let mut possible = 0;
    // SAFETY: it writes one integer.
    unsafe { call!(cuDeviceCanAccessPeer(&mut possible, device, other))? };
    // Triton may have enabled it already, and a GPU can have only a limited number of peers.
    let enabled = [CUresult::CUDA_SUCCESS, CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED];
    // SAFETY: the peer's context is alive, and the flags must be 0.
    let enable = || unsafe { (library().cuCtxEnablePeerAccess)(peer.context, 0) };
    Ok(possible != 0 && enabled.contains(&enable()))
}
