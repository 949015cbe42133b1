//! The bytes of each token, so that decoding is one table lookup.

use std::collections::HashMap;

use crate::chat::reply;
use crate::editor::fim;

pub struct Vocabulary {
    bytes: Vec<Box<[u8]>>,
    /// The special tokens that control the model and are not text, sorted by id.
    markers: Vec<u32>,
    /// The text tokens, sorted by their bytes.
    sorted: Vec<u32>,
}

impl Vocabulary {
    /// `size` is the model's vocabulary size. Tokens beyond it can be decoded, but lookups by
    /// prefix never return them.
    pub fn new(tokenizer: &tokenizers::Tokenizer, size: usize) -> Self {
        let decoder = serde_json::to_string(&tokenizer.get_decoder()).unwrap_or_default();
        let alphabet = decoder.contains(r#""ByteLevel""#).then(byte_level_alphabet);
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let spell = |id| {
            let name = tokenizer.id_to_token(id).unwrap_or_default();
            match &alphabet {
                Some(_) if added.contains_key(&id) => name.into_bytes(),
                Some(alphabet) => name.chars().filter_map(|c| alphabet.get(&c).copied()).collect(),
                None => sentencepiece_bytes(&name),
            }
        };
        let count = added.keys().map(|&id| id as usize + 1).fold(size, usize::max);
        let bytes: Vec<Box<[u8]>> = (0..count as u32).map(|id| spell(id).into()).collect();

        // Qwen and DeepSeek do not flag their fill-in-the-middle tokens as special.
        let mut markers: Vec<u32> = added
            .iter()
            .filter(|(_, token)| {
                let name = &token.content;
                token.special || name.starts_with("<|") || name.starts_with("<｜")
            })
            .map(|(&id, _)| id)
            .chain(fim::marker_names().filter_map(|name| tokenizer.token_to_id(name)))
            .collect();
        markers.sort_unstable();
        markers.dedup();

        let mut sorted: Vec<u32> = (0..size as u32)
            .filter(|id| !bytes[*id as usize].is_empty() && markers.binary_search(id).is_err())
            .collect();
        sorted.sort_unstable_by_key(|&id| &bytes[id as usize]);
        Self { bytes, markers, sorted }
    }

    /// The token's bytes. They are empty for the ids that only pad a model's vocabulary.
    pub fn bytes(&self, token: u32) -> &[u8] {
        self.bytes.get(token as usize).map_or(&[], |bytes| bytes)
    }

    pub fn spell(&self, tokens: &[u32]) -> Vec<u8> {
        tokens.iter().flat_map(|&token| self.bytes(token)).copied().collect()
    }

    pub fn markers(&self) -> &[u32] {
        &self.markers
    }

    pub fn is_marker(&self, token: u32) -> bool {
        self.markers.binary_search(&token).is_ok()
    }

    /// Whether a marker is a tag that a model writes around its reasoning or tool calls. Grammars
    /// and the reply parser treat such a marker as text.
    pub fn is_spoken(&self, marker: u32) -> bool {
        str::from_utf8(self.bytes(marker)).is_ok_and(reply::has_tag)
    }

    /// The text tokens whose bytes begin with `prefix`.
    pub fn starting_with(&self, prefix: &[u8]) -> &[u32] {
        let rest = &self.sorted[self.sorted.partition_point(|&id| self.bytes(id) < prefix)..];
        &rest[..rest.partition_point(|&id| self.bytes(id).starts_with(prefix))]
    }

    pub fn spellings(&self) -> impl Iterator<Item = &[u8]> {
        self.bytes.iter().map(|bytes| &**bytes)
    }
}

/// GPT-2's alphabet: printable bytes stand for themselves, and the rest count up from U+0100.
pub(crate) fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff));
    let printable = printable.into_iter().map(|byte| (char::from(byte), byte));
    printable.chain(('\u{100}'..).zip(others)).collect()
}

fn sentencepiece_bytes(name: &str) -> Vec<u8> {
    let hex = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
        Some(byte) => vec![byte],
        None => name.replace('▁', " ").into_bytes(),
    }
}
