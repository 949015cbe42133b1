//! The parts of a sequence whose size grows with its prompt. They are built only when it starts, so
//! that a request's waiting sequences (for example with `n` > 1) share one copy of the prompt.

use std::cell::OnceCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use wingbeat_core::ValidRequest;

use crate::sample::SamplingState;

/// The prompt, followed by the output.
pub enum Tokens {
    Shared(Arc<[u32]>),
    Own(Vec<u32>),
}

impl Tokens {
    pub fn to_mut(&mut self) -> &mut Vec<u32> {
        match self {
            Self::Own(tokens) => tokens,
            Self::Shared(prompt) => {
                *self = Self::Own(prompt.to_vec());
                self.to_mut()
            }
        }
    }
}

impl Deref for Tokens {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        match self {
            Self::Shared(prompt) => prompt,
            Self::Own(tokens) => tokens,
        }
    }
}

/// A [`SamplingState`] that is built when it is first used.
pub struct LazySampling {
    request: Arc<ValidRequest>,
    vocab_size: usize,
    state: OnceCell<SamplingState>,
}

impl LazySampling {
    pub fn new(request: Arc<ValidRequest>, vocab_size: usize) -> Self {
        Self { request, vocab_size, state: OnceCell::new() }
    }

    /// Wraps an existing `state` of the same request, such as a beam's.
    pub fn with(&self, state: SamplingState) -> Self {
        Self { request: self.request.clone(), vocab_size: self.vocab_size, state: state.into() }
    }
}

impl Deref for LazySampling {
    type Target = SamplingState;

    fn deref(&self) -> &SamplingState {
        self.state.get_or_init(|| SamplingState::new(self.request.clone(), self.vocab_size))
    }
}

impl DerefMut for LazySampling {
    fn deref_mut(&mut self) -> &mut SamplingState {
        let _built: &SamplingState = self;
        self.state.get_mut().expect("it has just been built")
    }
}
