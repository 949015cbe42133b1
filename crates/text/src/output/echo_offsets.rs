//! Finds where each of a prompt's tokens starts in the text that is echoed.
//!
//! The tokens may not match the text exactly. A tokenizer may normalise the text, drop bytes or add
//! tokens, and an editor prompt may be trimmed and contain a suffix. Their ends always coincide, so
//! they are matched backwards.

use crate::{TextModel, Vocabulary};

/// Returns offsets in characters. A token that is not part of `text` has zero width.
pub fn echo_offsets(model: &TextModel, tokens: &[u32], text: &str) -> Vec<usize> {
    let vocabulary = model.vocabulary();
    if let Some(offsets) = as_decoded(vocabulary, tokens, text) {
        return offsets;
    }
    let source = Source { vocabulary, bytes: &model.tokenizer.normalised(text) };
    let mut found = source.find(tokens, |_| true);
    let is_marker = |at: usize| vocabulary.is_marker(tokens[at]);
    let prefix_marker = tokens.iter().position(|&token| model.asks_for_middle(&[token]));
    // If the server added the markers, the client's text matches only the prefix and the part of
    // the line after the last marker.
    if let Some(first) = prefix_marker
        && (first..tokens.len()).any(|at| is_marker(at) && found[at].is_none())
    {
        let prefix_end = (first + 1..tokens.len()).find(|&at| is_marker(at));
        let prefix = first + 1..prefix_end.unwrap_or(tokens.len());
        let last_marker = (0..tokens.len()).rfind(|&at| is_marker(at)).unwrap_or(first);
        found = source.find(tokens, |at| prefix.contains(&at) || at > last_marker);
    }
    let (mut offsets, mut next) = (vec![0; tokens.len()], text.chars().count());
    for (offset, found) in offsets.iter_mut().zip(found).rev() {
        next = next.min(found.unwrap_or(next));
        *offset = next;
    }
    offsets
}

/// The fast path for the usual case, in which `text` is a suffix of the decoded tokens.
fn as_decoded(vocabulary: &Vocabulary, tokens: &[u32], text: &str) -> Option<Vec<usize>> {
    let bytes: Vec<u8> = tokens.iter().flat_map(|&id| vocabulary.bytes(id)).copied().collect();
    let added = String::from_utf8_lossy(&bytes).strip_suffix(text)?.chars().count();
    let widths = bytes.utf8_chunks().flat_map(|chunk| {
        let invalid = Some(chunk.invalid().len()).filter(|&len| len > 0);
        chunk.valid().chars().map(char::len_utf8).chain(invalid)
    });
    let mut ends = widths
        .scan(0, |end, width| {
            *end += width;
            Some(*end)
        })
        .peekable();
    let (mut start, mut characters) = (0, 0usize);
    let offsets = tokens.iter().map(|&id| {
        while ends.next_if(|&end| end <= start).is_some() {
            characters += 1;
        }
        start += vocabulary.bytes(id).len();
        characters.saturating_sub(added)
    });
    Some(offsets.collect())
}

/// The part of a normalised text that is still unmatched. Each byte comes with the index of its
/// character in the original.
#[derive(Clone, Copy)]
struct Source<'a> {
    vocabulary: &'a Vocabulary,
    bytes: &'a [(u8, usize)],
}

impl Source<'_> {
    /// The start of each token, or `None` if it is not in the text or `is_shown` is false for its
    /// index.
    fn find(mut self, tokens: &[u32], is_shown: impl Fn(usize) -> bool) -> Vec<Option<usize>> {
        let mut found = vec![None; tokens.len()];
        for (at, &token) in tokens.iter().enumerate().rev().filter(|&(at, _)| is_shown(at)) {
            let bytes = self.vocabulary.bytes(token);
            if self.vocabulary.is_marker(token) {
                found[at] = self.take(bytes.trim_ascii());
                continue;
            }
            for byte in bytes.rchunks(1) {
                match self.take(byte) {
                    Some(start) => found[at] = Some(start),
                    // SentencePiece adds spaces of its own.
                    None if byte == b" " => {}
                    // All earlier tokens come from elsewhere, such as a heading or another file.
                    None => {
                        found[at] = found[at].filter(|_| self.bytes.is_empty());
                        return found;
                    }
                }
            }
        }
        found
    }

    /// Removes `wanted` from the end, along with any later bytes that the tokenizer may have
    /// dropped.
    fn take(&mut self, wanted: &[u8]) -> Option<usize> {
        loop {
            let (rest, end) = self.bytes.split_at(self.bytes.len().checked_sub(wanted.len())?);
            if end.iter().map(|(byte, _)| byte).eq(wanted) {
                self.bytes = rest;
                return end.first().map(|&(_, character)| character);
            }
            let (&(last, _), rest) = self.bytes.split_last()?;
            if self.has_token(last) && !last.is_ascii_whitespace() {
                return None;
            }
            self.bytes = rest;
        }
    }

    fn has_token(&self, byte: u8) -> bool {
        let shortest = self.vocabulary.starting_with(&[byte]).first();
        shortest.is_some_and(|&token| self.vocabulary.bytes(token).len() == 1)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::tests::{KINDS, Kind, QWEN, library_tokenizer, model};
    use crate::{Cursor, Room, Tokenizer};

    /// A model with only single-byte tokens, whose tokenizer JSON is then modified by `edit`.
    fn bytewise(edit: impl FnOnce(&mut Value)) -> TextModel {
        let TextModel { card, chat, .. } = model(Kind::ByteLevel, QWEN);
        let mut json = serde_json::to_value(library_tokenizer(Kind::ByteLevel, QWEN)).unwrap();
        json["model"]["merges"] = json!([]);
        edit(&mut json);
        let tokenizer = Tokenizer::new(json.to_string().parse().unwrap(), vec![], card.vocab_size);
        TextModel::new(card, tokenizer.unwrap(), chat)
    }

    fn written(model: &TextModel, text: &str) -> Vec<usize> {
        echo_offsets(model, &model.written_prompt(text, b"").unwrap(), text)
    }

    #[test]
    fn a_normalised_character_keeps_its_offset() {
        let model = bytewise(|json| json["normalizer"] = json!({"type": "NFC"}));
        assert_eq!(written(&model, "aéb"), [0, 1, 1, 2]);
        assert_eq!(written(&model, "ae\u{301}b"), [0, 1, 1, 3]);
        let text = "<|fim_prefix|>e\u{301}<|fim_suffix|>b<|fim_middle|>";
        assert_eq!(written(&model, text), [0, 14, 14, 16, 30, 31]);
    }

    #[test]
    fn a_dropped_byte_moves_no_token() {
        let model = bytewise(|json| {
            // This is how the vocabulary writes the byte 4, for which SmolLM2 has no token.
            let vocabulary = json["model"]["vocab"].as_object_mut().unwrap();
            let id = vocabulary.remove("\u{104}").unwrap();
            vocabulary.insert("unused".into(), id);
        });
        assert_eq!(written(&model, "ab\u{4}\u{4} c\u{4}"), [0, 1, 4, 5]);
    }

    #[test]
    fn invalid_utf8_counts_as_its_replacement_characters() {
        let model = bytewise(|_| {});
        let id = |byte| model.vocabulary().starting_with(&[byte])[0];
        let tokens = [b'a', 0xe5, 0xad, b'b', 0x80, b'c'].map(id);
        assert_eq!(
            echo_offsets(&model, &tokens, &model.tokenizer.decode(&tokens)),
            [0, 1, 1, 2, 3, 4]
        );
    }

    fn at_cursor(model: &TextModel, before: &str, after: &str) -> Vec<usize> {
        let cursor =
            Cursor { before: before.into(), after: Some(after.into()), ..Cursor::default() };
        let room = Room::new(4096, None, 1000);
        echo_offsets(
            model,
            &model.cursor_prompt(&cursor, room, Default::default(), b"").unwrap().0,
            before,
        )
    }

    #[test]
    fn a_suffix_and_its_markers_take_up_no_characters() {
        let model = bytewise(|_| {});
        // The tokens are the prefix marker, a, b, \n, c, the suffix marker, b, \n, the middle marker.
        assert_eq!(at_cursor(&model, "ab\nc", "b\n"), [0, 0, 1, 2, 3, 4, 4, 4, 4]);
        assert_eq!(at_cursor(&model, "ab\r\nc", "b\r\n"), [0, 0, 1, 3, 4, 5, 5, 5, 5]);
    }

    #[test]
    fn every_token_of_the_text_is_where_its_offset_says() {
        let codestral: &[&str] = &["[PREFIX]", "[SUFFIX]"];
        let body = "def f(self):\n    return 12\n".repeat(30);
        let before = format!("# Path: a.py\n{body}x = self.");
        for (kind, markers) in
            KINDS.into_iter().flat_map(|k| [QWEN, codestral, &[]].map(|m| (k, m)))
        {
            let model = model(kind, markers);
            let after = Some("\n    return 12\n".to_owned());
            let cursor = Cursor { before: before.clone(), after, ..Cursor::default() };
            for room in [4000, 100] {
                let limit = Room::new(8192, None, room);
                let tokens =
                    model.cursor_prompt(&cursor, limit, Default::default(), b"").unwrap().0;
                let offsets = echo_offsets(&model, &tokens, &before);
                let ends = offsets.iter().skip(1).copied().chain([before.len()]);
                for ((&token, &start), end) in tokens.iter().zip(&offsets).zip(ends) {
                    let (bytes, shown) =
                        (model.vocabulary().bytes(token), &before.as_bytes()[start..end]);
                    let is_whole = shown == bytes || (start == 0 && bytes.ends_with(shown));
                    assert!(shown.is_empty() || is_whole, "{kind:?} {markers:?} {offsets:?}");
                }
                assert_eq!(offsets[0] == 0, room == 4000);
                assert!(before.len() - offsets[0] > 50, "{kind:?} {markers:?} {offsets:?}");
            }
        }
    }
}
