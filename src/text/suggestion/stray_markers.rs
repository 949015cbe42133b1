//! Ends a suggestion at a marker that the model spells as ordinary text.

use crate::text::stops::Stops;
use crate::text::{fim, next_edit};

const OPENING: &str = "<|";

#[derive(Clone)]
pub struct StrayMarkers(Stops);

impl StrayMarkers {
    /// A marker that is written in the `file` is a part of its code.
    pub fn new(file: [&str; 2]) -> Self {
        let file: Vec<&str> = file.into_iter().filter(|text| text.contains(OPENING)).collect();
        let is_stray =
            |name: &&str| name.starts_with(OPENING) && !file.iter().any(|text| text.contains(name));
        let names = next_edit::CURSORS.into_iter().chain(fim::marker_names());
        Self(Stops::new(names.filter(is_stray).map(String::from).collect()))
    }

    /// Adds to `out` what is no marker, and says whether one has come.
    pub fn push(&mut self, text: &str, out: &mut String) -> bool {
        self.0.push(text, out).is_some()
    }

    /// The text is over. Says whether that was inside a marker's name.
    pub fn finish(&mut self, out: &mut String) -> bool {
        let mut held = String::new();
        self.0.finish(&mut held);
        let is_marker = held.len() > OPENING.len();
        out.extend((!is_marker).then_some(held));
        is_marker
    }
}
