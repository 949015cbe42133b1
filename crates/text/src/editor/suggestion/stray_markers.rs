//! Keeps out of the file a marker that the model spells as ordinary text.

use crate::editor::{fim, next_edit};
use crate::output::stops::Stops;

const OPENING: &str = "<|";

#[derive(Clone)]
pub struct StrayMarkers {
    names: Stops,
    /// Whether the text ends at one, or goes on without it.
    are_ends: bool,
}

impl StrayMarkers {
    /// A marker that is written in the `file` is a part of its code.
    pub fn new(file: [&str; 2]) -> Self {
        let file: Vec<&str> = file.into_iter().filter(|text| text.contains(OPENING)).collect();
        let is_stray =
            |name: &&str| name.starts_with(OPENING) && !file.iter().any(|text| text.contains(name));
        let names = next_edit::CURSORS.into_iter().chain(fim::marker_names());
        Self {
            names: Stops::new(names.filter(is_stray).map(String::from).collect()),
            are_ends: true,
        }
    }

    pub fn dropping(name: &str) -> Self {
        Self { names: Stops::new(vec![name.into()]), are_ends: false }
    }

    /// Adds to `out` what is no marker, and says whether one has ended the text.
    pub fn push(&mut self, text: &str, out: &mut String) -> bool {
        // `Stops` keeps nothing that comes after a match, so it gets a character at a time.
        text.split_inclusive(|_| true)
            .any(|next| self.names.push(next, out).is_some() && self.are_ends)
    }

    /// The text is over. Says whether that was inside a marker's name.
    pub fn finish(&mut self, out: &mut String) -> bool {
        let mut held = String::new();
        self.names.finish(&mut held);
        let is_marker = held.len() > OPENING.len();
        out.extend((!is_marker).then_some(held));
        is_marker
    }
}
