//! Measures how much of a text fits in a number of tokens, without encoding all of a long one.

use wingbeat_core::Error;

use super::cuts::boundary;
use crate::Tokenizer;

/// The lengths of text that are tried in turn, in bytes for each token of room. Code takes about 4.
const BYTES_PER_TOKEN: [usize; 3] = [5, 12, 32];

/// Measures texts in tokens. Lengths in bytes come from the tokens' own text, so they are estimates where a tokenizer normalises
/// text. A text that is cut may also be encoded a little differently at the cut.
#[derive(Clone, Copy)]
pub struct Ruler<'a> {
    pub tokenizer: &'a Tokenizer,
    pub salt: &'a [u8],
    /// Whether a marker that is written in a text becomes its token.
    pub reads_markers: bool,
}

/// The part of a text that fits.
#[derive(Clone, Copy)]
pub struct Fit {
    pub bytes: usize,
    pub tokens: usize,
    pub is_whole: bool,
}

impl Ruler<'_> {
    /// Whether a text of this many bytes is worth measuring against `room` tokens.
    pub fn may_fit(bytes: usize, room: usize) -> bool {
        bytes <= room * BYTES_PER_TOKEN[1]
    }

    /// A text that `continues` another gets no leading space.
    pub fn encode(&self, text: &str, continues: bool) -> Result<Vec<u32>, Error> {
        let text = if self.reads_markers { text.into() } else { self.tokenizer.escape(text) };
        match continues {
            true => self.tokenizer.encode_continuation(&text, self.salt),
            false => self.tokenizer.encode(&text, self.salt),
        }
    }

    /// The longest start of `text` that takes at most `room` tokens.
    pub fn start(&self, text: &str, room: usize) -> Result<Fit, Error> {
        let part = |bytes| &text[..boundary(text, bytes)];
        self.fit(text, room, part, |tokens| &tokens[..room])
    }

    /// The longest end of `text` that takes at most `room` tokens.
    pub fn end(&self, text: &str, room: usize) -> Result<Fit, Error> {
        let part = |bytes: usize| {
            let mut starts = text.len().saturating_sub(bytes)..;
            &text[starts.find(|&at| text.is_char_boundary(at)).unwrap_or(text.len())..]
        };
        self.fit(text, room, part, |tokens| &tokens[tokens.len() - room..])
    }

    /// `part` takes so many bytes from one end of `text`, and `kept` the tokens from the same end.
    fn fit<'t>(
        &self,
        text: &str,
        room: usize,
        part: impl Fn(usize) -> &'t str,
        kept: impl Fn(&[u32]) -> &[u32],
    ) -> Result<Fit, Error> {
        let mut fit = Fit { bytes: 0, tokens: 0, is_whole: text.is_empty() };
        for bytes_per_token in BYTES_PER_TOKEN {
            if fit.is_whole {
                break;
            }
            let tried = part(room * bytes_per_token);
            let tokens = self.encode(tried, true)?;
            if tokens.len() > room {
                let spelling = |&token: &u32| self.tokenizer.vocabulary().bytes(token).len();
                let bytes = kept(&tokens).iter().map(spelling).sum::<usize>().min(tried.len() - 1);
                return Ok(Fit { bytes: part(bytes).len(), tokens: room, is_whole: false });
            }
            let is_whole = tried.len() == text.len();
            fit = Fit { bytes: tried.len(), tokens: tokens.len(), is_whole };
        }
        Ok(fit)
    }
}
