//! Counts the tokens of a prediction that appear in an output, in order.
//!
//! This is their longest common subsequence. Unlike the count of drafts that the engine accepted,
//! it does not depend on the load.

use std::sync::Arc;

#[derive(Default)]
pub struct Overlap {
    prediction: Arc<[u32]>,
    /// For each start of the prediction, how many tokens it has in common with the output.
    common: Vec<u32>,
}

impl Overlap {
    pub fn new(prediction: Arc<[u32]>) -> Self {
        Self { common: vec![0; prediction.len()], prediction }
    }

    /// Adds a token to the output, and gives the count so far.
    pub fn push(&mut self, token: u32) -> usize {
        let (mut shorter_before, mut shorter) = (0, 0);
        for (common, &predicted) in self.common.iter_mut().zip(&*self.prediction) {
            shorter = if predicted == token { shorter_before + 1 } else { shorter.max(*common) };
            shorter_before = std::mem::replace(common, shorter);
        }
        shorter as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_counts_once_and_only_in_its_order() {
        let count = |prediction: &[u32], output: &[u32]| {
            let mut overlap = Overlap::new(prediction.into());
            output.iter().fold(0, |_, &token| overlap.push(token))
        };
        assert_eq!(count(&[1, 2, 3, 4], &[1, 2, 3, 4, 4]), 4);
        assert_eq!(count(&[1, 2, 3, 4], &[1, 9, 9, 3, 4]), 3);
        assert_eq!(count(&[1, 2, 3, 4], &[4, 1, 2]), 2);
        assert_eq!(count(&[1, 1, 1], &[1]), 1);
        assert_eq!(count(&[], &[1]), 0);
    }
}
