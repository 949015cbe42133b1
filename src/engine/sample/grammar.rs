//! A grammar as a constraint.

use llguidance::Matcher;

use super::constraint::Constraint;
use crate::generation::{Error, QUOTING};

impl Constraint for Matcher {
    fn is_active(&self) -> bool {
        true
    }

    fn write_mask(&mut self, masks: &mut Vec<u32>) {
        match self.compute_mask_or_eos() {
            Ok(mask) => masks.extend_from_slice(mask.as_slice()),
            // With no token to pick the request ends, and `failure` says why.
            Err(_) => masks.push(0),
        }
    }

    fn push(&mut self, token: u32) -> bool {
        self.consume_token(token).is_ok()
    }

    fn forced(&mut self) -> Vec<u32> {
        if self.is_stopped() { Vec::new() } else { self.compute_ff_tokens() }
    }

    fn failure(&self) -> Option<Error> {
        let error = self.clone().compute_mask_or_eos().err()?;
        let problem =
            format!("allows no next token, or takes too long to find one{QUOTING}{error}");
        Some(Error::invalid("grammar", problem))
    }

    fn snapshot(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}
