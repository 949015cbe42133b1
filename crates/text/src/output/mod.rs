//! Turns the bytes of generated tokens into the text that a client receives.
//!
//! Text is held back until it is certain, so the result does not depend on how the bytes were
//! split.

pub mod echo_offsets;
pub mod stops;

use stops::Stops;

use crate::editor::suggestion::Suggestion;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineEnds {
    AsGenerated,
    Lf,
    CrLf,
}

/// Why the text ended before the generation did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cut {
    Stop(String),
    BlockEnd,
    /// The rest would have repeated the file or itself, or contained a marker's text.
    Unfit,
}

#[derive(Clone)]
pub struct Output {
    /// How many of the coming bytes only regenerate the prompt's end, after token healing.
    repeated: usize,
    /// The start of a character whose other bytes have not come yet.
    partial: Vec<u8>,
    line_ends: LineEnds,
    stops: Stops,
    suggestion: Suggestion,
    decoded: usize,
    released: usize,
}

impl Output {
    pub fn new(
        repeated: usize,
        line_ends: LineEnds,
        stops: &[String],
        suggestion: Suggestion,
    ) -> Self {
        let in_lf = |stop: &String| match line_ends {
            LineEnds::AsGenerated => stop.clone(),
            _ => stop.replace("\r\n", "\n").replace('\r', "\n"),
        };
        let stops: Vec<String> = stops.iter().filter(|s| !s.is_empty()).map(in_lf).collect();
        let stops = Stops::new(stops);
        Self {
            repeated,
            partial: Vec::new(),
            line_ends,
            stops,
            suggestion,
            decoded: 0,
            released: 0,
        }
    }

    /// How many of the next bytes only repeat the prompt.
    pub fn repeated(&self) -> usize {
        self.repeated
    }

    /// The character offset that `bytes` would have if they came next, counting held-back text. An
    /// incomplete character that they do not continue counts, since it becomes a replacement
    /// character.
    pub fn offset_of(&self, bytes: &[u8]) -> usize {
        let joined =
            [&self.partial, bytes.get(self.repeated..=self.repeated).unwrap_or(&[])].concat();
        let is_broken = str::from_utf8(&joined).is_err_and(|error| error.error_len().is_some());
        self.decoded + usize::from(is_broken && !self.partial.is_empty())
    }

    /// The characters shown so far.
    pub fn released(&self) -> usize {
        self.released
    }

    /// Appends to `out` the text that is certain after `bytes`. Nothing more may be pushed after a
    /// cut.
    pub fn push(&mut self, bytes: &[u8], out: &mut String) -> Option<Cut> {
        let skipped = self.repeated.min(bytes.len());
        self.repeated -= skipped;
        let mut text = self.decode(&bytes[skipped..]);
        if self.line_ends != LineEnds::AsGenerated {
            text.retain(|character| character != '\r');
        }
        self.decoded += self.width(&text);
        let mut certain = String::new();
        let stop = self.stops.push(&text, &mut certain);
        self.release(&certain, stop.is_some(), out).or(stop.map(Cut::Stop))
    }

    /// Handles a special token. It is not shown, but it can match a stop string, since clients list
    /// such tokens there.
    pub fn push_marker(&mut self, bytes: &[u8], out: &mut String) -> Option<Cut> {
        let mut certain = String::new();
        let stop = self.stops.push_hidden(&String::from_utf8_lossy(bytes), &mut certain)?;
        self.release(&certain, true, out).or(Some(Cut::Stop(stop)))
    }

    /// Appends to `out` the text that was held back, except for an incomplete last character.
    pub fn finish(&mut self, out: &mut String) -> Option<Cut> {
        let mut certain = String::new();
        self.stops.finish(&mut certain);
        self.release(&certain, true, out)
    }

    fn decode(&mut self, bytes: &[u8]) -> String {
        self.partial.extend(bytes);
        let last = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if unfinished { last.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.partial[..whole]).into_owned();
        self.partial.drain(..whole);
        text
    }

    fn release(&mut self, text: &str, last: bool, out: &mut String) -> Option<Cut> {
        let (text, cut) = self.suggestion.push(text, last);
        self.released += self.width(&text);
        match self.line_ends {
            LineEnds::CrLf => *out += &text.replace('\n', "\r\n"),
            _ => *out += &text,
        }
        cut
    }

    /// How many characters `text` has as the client will see it.
    fn width(&self, text: &str) -> usize {
        let crlf = self.line_ends == LineEnds::CrLf;
        text.chars().map(|character| 1 + usize::from(crlf && character == '\n')).sum()
    }
}
