//! Text to tokens.

use std::borrow::Cow;

use aho_corasick::AhoCorasick;
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

use super::pieces::{self, PieceCache};
use super::vocabulary::Vocabulary;
use crate::generation::Error;

/// Put inside a marker's text so that it is not recognised, and taken out again before the text is
/// split into tokens. Unicode reserves it for such use.
const BREAK: char = '\u{fdd0}';
/// Put before a continuation to take SentencePiece's leading space. It merges with nothing.
const LEAD: &str = "☺";

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    marker_texts: AhoCorasick,
    start: Vec<u32>,
    /// How many tokens `LEAD` takes, if the tokenizer puts a space before every text.
    lead_tokens: Option<usize>,
    /// Present if texts can be encoded in pieces.
    pieces: Option<PieceCache>,
}

impl Tokenizer {
    /// `start` is what goes before every prompt, and `size` the model's vocabulary size.
    pub fn new(inner: tokenizers::Tokenizer, start: Vec<u32>, size: usize) -> anyhow::Result<Self> {
        let vocabulary = Vocabulary::new(&inner, size);
        let names = vocabulary.markers().iter().filter_map(|&id| inner.id_to_token(id));
        let texts = names.map(|name| name.trim_start_matches(['▁', ' ']).to_owned());
        let marker_texts = AhoCorasick::new(texts.filter(|text| !text.is_empty()))?;
        let mut this =
            Self { inner, vocabulary, marker_texts, start, lead_tokens: None, pieces: None };

        let letter = this.encode_whole("a", false)?;
        if letter.first().is_some_and(|&first| this.vocabulary.bytes(first).starts_with(b" ")) {
            this.lead_tokens = Some(this.encode_whole(LEAD, false)?.len());
        }
        if pieces::seams_hold(&this.vocabulary, |text, rest| this.encode_whole(text, rest))? {
            this.pieces = Some(PieceCache::default());
        }
        Ok(this)
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    pub fn id(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(name)
    }

    /// The tokens that go before every prompt: a beginning-of-text token, or none.
    pub fn start(&self) -> &[u32] {
        &self.start
    }

    /// Whether a text's first token begins with a space that the text did not have.
    pub fn adds_space(&self) -> bool {
        self.lead_tokens.is_some()
    }

    /// `text` such that any marker written in it is encoded as ordinary characters.
    pub fn escape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let found = self.marker_texts.find_overlapping_iter(text);
        let mut starts: Vec<usize> = found.map(|found| found.start()).collect();
        if starts.is_empty() {
            return Cow::Borrowed(text);
        }
        starts.sort_unstable();
        let mut escaped = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            escaped.push(character);
            if starts.binary_search(&at).is_ok() {
                escaped.push(BREAK);
            }
        }
        Cow::Owned(escaped)
    }

    /// Work is remembered only for texts with the same `salt`.
    pub fn encode(&self, text: &str, salt: &[u8]) -> Result<Vec<u32>, Error> {
        self.encode_pieces(text, false, salt)
    }

    /// Encodes a text that carries on from another, and so gets no leading space.
    pub fn encode_continuation(&self, text: &str, salt: &[u8]) -> Result<Vec<u32>, Error> {
        self.encode_pieces(text, true, salt)
    }

    /// The text that encodes to `tokens`, markers included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let tokens = tokens.strip_prefix(self.start()).unwrap_or(tokens);
        let bytes: Vec<u8> =
            tokens.iter().flat_map(|&id| self.vocabulary.bytes(id)).copied().collect();
        let text = bytes.strip_prefix(b" ").filter(|_| self.adds_space()).unwrap_or(&bytes);
        String::from_utf8_lossy(text).into()
    }

    fn encode_pieces(&self, text: &str, continues: bool, salt: &[u8]) -> Result<Vec<u32>, Error> {
        match &self.pieces {
            Some(cache) => {
                cache.encode(text, continues, salt, |text, rest| self.encode_whole(text, rest))
            }
            None => self.encode_whole(text, continues),
        }
    }

    pub(super) fn encode_whole(&self, text: &str, continues: bool) -> Result<Vec<u32>, Error> {
        let tokens = match self.lead_tokens {
            Some(lead) if continues => self
                .run_pipeline(&format!("{LEAD}{text}"))
                .map(|tokens| tokens.into_iter().skip(lead).collect()),
            _ => self.run_pipeline(text),
        };
        tokens.map_err(|error| Error::invalid("prompt", format!("cannot be tokenised: {error}")))
    }

    /// The library's own steps, with `BREAK` removed once the markers have been picked out.
    fn run_pipeline(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        let inner = &self.inner;
        let mut parts =
            inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
        if text.contains(BREAK) {
            parts.normalize(|part| {
                part.filter(|character| character != BREAK);
                Ok(())
            })?;
        }
        if let Some(pre_tokenizer) = inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut parts)?;
        }
        parts.tokenize(|part| inner.get_model().tokenize(part.get()))?;
        let splits = parts.get_splits(OffsetReferential::Normalized, OffsetType::None);
        let tokens = splits.into_iter().flat_map(|(_, _, tokens)| tokens.iter().flatten());
        Ok(tokens.map(|token| token.id).collect())
    }
}
