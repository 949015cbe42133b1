//! The GPUs that `--device` names.

use std::fmt;

/// The GPUs are listed in the order of the model's layers. An index may repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gpus {
    /// Every GPU that this build can use.
    All,
    Listed {
        indices: [usize; Self::MOST],
        count: usize,
    },
}

impl Gpus {
    pub const MOST: usize = 16;

    pub const fn one(index: usize) -> Self {
        let mut indices = [0; Self::MOST];
        indices[0] = index;
        Self::Listed { indices, count: 1 }
    }

    /// Returns `None` if the list is empty or too long.
    pub fn of(listed: &[usize]) -> Option<Self> {
        let mut indices = [0; Self::MOST];
        indices.get_mut(..listed.len())?.copy_from_slice(listed);
        (!listed.is_empty()).then_some(Self::Listed { indices, count: listed.len() })
    }

    pub fn overlap(&self, other: &Self) -> bool {
        let both = self.listed().zip(other.listed());
        both.is_none_or(|(own, others)| own.iter().any(|index| others.contains(index)))
    }

    pub fn listed(&self) -> Option<&[usize]> {
        match self {
            Self::All => None,
            Self::Listed { indices, count } => Some(&indices[..*count]),
        }
    }
}

/// Formats the GPUs in the syntax of `--device`.
impl fmt::Display for Gpus {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Some(indices) = self.listed() else { return write!(out, "cuda:all") };
        write!(out, "cuda:{}", Vec::from_iter(indices.iter().map(usize::to_string)).join(","))
    }
}
