//! The tokenizer, and the escaping that keeps a user's text from becoming special tokens.
//!
//! A "marker" is a special token that controls the model, such as `<|fim_prefix|>`. A "tag" is a
//! marker or any other added token that a chat template writes, such as `<tool_call>`.

pub mod load;
pub mod pieces;
pub mod vocabulary;

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use pieces::PieceCache;
use tokenizers::normalizer::Range;
use tokenizers::{
    Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizer,
};
use vocabulary::Vocabulary;
use wingbeat_core::Error;

/// This is inserted into a marker's text so that it is not recognised as a special token, and
/// removed again before the text is split into tokens. A prompt may contain any character, so it
/// consists of three private-use characters chosen at random.
pub(crate) static BREAK: LazyLock<String> =
    LazyLock::new(|| (0..3).map(|_| fastrand::char('\u{f0000}'..=char::MAX)).collect());
/// This is put before a continuation to absorb SentencePiece's leading space, and its tokens are
/// then dropped. It merges with no other text.
const LEAD: &str = "☺";

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    marker_texts: AhoCorasick,
    /// The markers, and the other added tokens that a template writes, such as `<tool_call>`.
    tag_texts: AhoCorasick,
    start: Vec<u32>,
    /// How many tokens `LEAD` takes, if the tokenizer puts a space before every text.
    lead_tokens: Option<usize>,
    /// This is `None` if the tokenizer cannot encode a text piece by piece. See [`pieces`].
    pieces: Option<PieceCache>,
}

impl Tokenizer {
    /// `start` is what goes before every prompt, and `size` the model's vocabulary size.
    pub fn new(inner: tokenizers::Tokenizer, start: Vec<u32>, size: usize) -> anyhow::Result<Self> {
        let vocabulary = Vocabulary::new(&inner, size);
        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let is_tag = |name: &str| name.contains(['<', '[', '｜']) && name.chars().nth(2).is_some();
        let tags = added.iter().filter(|(_, token)| is_tag(&token.content)).map(|(id, _)| id);
        let marker_texts = finder(&inner, vocabulary.markers().iter())?;
        let tag_texts = finder(&inner, vocabulary.markers().iter().chain(tags))?;
        let mut this = Self {
            inner,
            vocabulary,
            marker_texts,
            tag_texts,
            start,
            lead_tokens: None,
            pieces: None,
        };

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

    /// Escapes `text`, so that any marker in it is encoded as ordinary characters.
    pub fn escape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        with_breaks(text, self.marker_texts.find_overlapping_iter(text).map(|found| found.start()))
    }

    /// Like [`Self::escape`], for a chat. It escapes every tag except those in `spared`. It also
    /// escapes a name that would become a tag if a template put angle brackets around it.
    pub fn escape_tags<'a>(&self, text: &'a str, spared: &[&str]) -> Cow<'a, str> {
        let starts = ["<", "</"].into_iter().flat_map(|bracket| {
            let bracketed = format!("{bracket}{text}>");
            let found = self.tag_texts.find_overlapping_iter(&bracketed);
            let found = found.filter(|found| !spared.contains(&&bracketed[found.range()]));
            Vec::from_iter(found.map(|found| found.start().saturating_sub(bracket.len())))
        });
        with_breaks(text, starts)
    }

    /// Undoes the escaping of a text.
    pub fn unescape(text: &str) -> String {
        text.replace(&*BREAK, "")
    }

    /// Encodes a text. Cached pieces are shared only between calls with the same `salt`.
    pub fn encode(&self, text: &str, salt: &[u8]) -> Result<Vec<u32>, Error> {
        self.encode_pieces(text, false, salt)
    }

    /// Encodes a text that continues another, and so gets no leading space.
    pub fn encode_continuation(&self, text: &str, salt: &[u8]) -> Result<Vec<u32>, Error> {
        self.encode_pieces(text, true, salt)
    }

    /// The text that encodes to `tokens`, markers included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let tokens = tokens.strip_prefix(self.start()).unwrap_or(tokens);
        let bytes = self.vocabulary.spell(tokens);
        let text = bytes.strip_prefix(b" ").filter(|_| self.adds_space()).unwrap_or(&bytes);
        String::from_utf8_lossy(text).into()
    }

    /// The bytes that the tokens of `text` would decode to, after normalisation. Each byte comes
    /// with the index of the character in `text` that it came from.
    pub fn normalised(&self, text: &str) -> Vec<(u8, usize)> {
        let mut normalised = NormalizedString::from(text);
        if self
            .inner
            .get_normalizer()
            .is_some_and(|steps| steps.normalize(&mut normalised).is_err())
        {
            normalised = text.into();
        }
        let starts: Vec<usize> = text.char_indices().map(|(start, _)| start).collect();
        let has_space_sign = self.id("▁").is_some_and(|id| self.vocabulary.bytes(id) == b" ");
        let mut bytes = Vec::with_capacity(normalised.len());
        for (at, character) in normalised.get().char_indices() {
            let source =
                normalised.convert_offsets(Range::Normalized(at..at + character.len_utf8()));
            let index = source.map_or(0, |source| starts.partition_point(|&at| at < source.start));
            let spelled = if has_space_sign && character == '▁' { ' ' } else { character };
            bytes.extend(spelled.encode_utf8(&mut [0; 4]).bytes().map(|byte| (byte, index)));
        }
        bytes
    }

    fn encode_pieces(&self, text: &str, continues: bool, salt: &[u8]) -> Result<Vec<u32>, Error> {
        match &self.pieces {
            Some(cache) => {
                cache.encode(text, continues, salt, |text, rest| self.encode_whole(text, rest))
            }
            None => self.encode_whole(text, continues),
        }
    }

    pub(crate) fn encode_whole(&self, text: &str, continues: bool) -> Result<Vec<u32>, Error> {
        let tokens = match self.lead_tokens {
            Some(lead) if continues => self
                .run_pipeline(&format!("{LEAD}{text}"))
                .map(|tokens| tokens.into_iter().skip(lead).collect()),
            _ => self.run_pipeline(text),
        };
        tokens.map_err(|error| Error::invalid("prompt", format!("cannot be tokenised: {error}")))
    }

    /// Runs the `tokenizers` pipeline, but removes `BREAK` after the special tokens have been
    /// extracted.
    fn run_pipeline(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        let inner = &self.inner;
        let mut parts =
            inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
        if text.contains(&*BREAK) {
            parts.normalize(|part| {
                remove_breaks(part);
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

fn finder<'a>(
    tokenizer: &tokenizers::Tokenizer,
    tokens: impl Iterator<Item = &'a u32>,
) -> anyhow::Result<AhoCorasick> {
    let names = tokens.filter_map(|&id| tokenizer.id_to_token(id));
    let texts = names.map(|name| name.trim_start_matches(['▁', ' ']).to_owned());
    Ok(AhoCorasick::new(texts.filter(|text| !text.is_empty()))?)
}

/// Puts `BREAK` after the characters at `starts`.
fn with_breaks(text: &str, starts: impl Iterator<Item = usize>) -> Cow<'_, str> {
    let mut starts: Vec<usize> = starts.collect();
    if starts.is_empty() {
        return Cow::Borrowed(text);
    }
    starts.sort_unstable();
    let mut escaped = String::with_capacity(text.len());
    for (at, character) in text.char_indices() {
        escaped.push(character);
        if starts.binary_search(&at).is_ok() {
            escaped.push_str(&BREAK);
        }
    }
    Cow::Owned(escaped)
}

fn remove_breaks(part: &mut NormalizedString) {
    let starts: Vec<usize> = part.get().match_indices(&*BREAK).map(|(start, _)| start).collect();
    let next = Cell::new(0);
    part.filter(|character| {
        let at = next.replace(next.get() + character.len_utf8());
        let begun = &starts[..starts.partition_point(|&start| start <= at)];
        begun.last().is_none_or(|start| at >= start + BREAK.len())
    });
}

#[cfg(test)]
mod tests {
    use crate::tests::{KINDS, QWEN, library_tokenizer, model};

    #[test]
    fn no_character_is_lost_to_escaping() {
        let texts = ["a\u{fdd0}b", "<\u{fdd0}|fim_prefix|>", "\u{fdd0}</s>\u{f0000}\u{10ffff}</s>"];
        for (kind, text) in KINDS.into_iter().flat_map(|kind| texts.map(|text| (kind, text))) {
            let tokenizer = model(kind, QWEN).tokenizer;
            let expected = library_tokenizer(kind, QWEN).encode_fast(text, false).unwrap();
            assert_eq!(tokenizer.encode(text, b"").unwrap(), expected.get_ids());
            let escaped = tokenizer.encode(&tokenizer.escape(text), b"").unwrap();
            assert_eq!(tokenizer.decode(&escaped), text);
        }
    }
}
