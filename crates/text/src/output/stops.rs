//! Finds stop strings in a text that arrives in parts.

use std::sync::Arc;

#[derive(Clone)]
pub struct Stops {
    /// None of these strings is empty.
    strings: Arc<[String]>,
    /// The end of the text so far, for as long as it might be the start of a stop string.
    held: String,
}

impl Stops {
    pub fn new(strings: Vec<String>) -> Self {
        Self { strings: strings.into(), held: String::new() }
    }

    /// Appends to `out` the text that cannot be part of a stop string, and returns the stop string
    /// found, if any.
    pub fn push(&mut self, text: &str, out: &mut String) -> Option<String> {
        self.held += text;
        if let Some((start, stop)) = self.first_in(&self.held) {
            *out += &self.held[..start];
            self.held.clear();
            return Some(stop);
        }
        let begins_one = |&at: &usize| self.strings.iter().any(|s| s.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(begins_one);
        out.extend(self.held.drain(..safe.unwrap_or(self.held.len())));
        None
    }

    /// Matches text that is never shown. It can complete a stop string, and is otherwise discarded.
    pub fn push_hidden(&mut self, text: &str, out: &mut String) -> Option<String> {
        let (start, stop) = self.first_in(&format!("{}{text}", self.held))?;
        self.held.truncate(start);
        self.finish(out);
        Some(stop)
    }

    pub fn finish(&mut self, out: &mut String) {
        out.extend(self.held.drain(..));
    }

    /// The match that ends first, and the longest of those. This choice does not depend on how the
    /// text was split.
    fn first_in(&self, text: &str) -> Option<(usize, String)> {
        let candidates = self.strings.iter().filter(|stop| stop.len() <= text.len());
        let matches = candidates.filter_map(|stop| Some((text.find(&**stop)?, stop)));
        let (start, stop) = matches.min_by_key(|&(start, stop)| (start + stop.len(), start))?;
        Some((start, stop.clone()))
    }
}
