//! Builds the equivalent of `tokenizer.json` for a checkpoint that stores its tokenizer in another
//! format.

mod legacy;
mod splitting;

use std::collections::HashSet;

use anyhow::{Context, Result};
pub use legacy::from_older_files;
use serde_json::{Map, Value, json};
pub use splitting::Splitting;

/// No merges are generated for a longer token, which bounds the work of finding them.
const LONGEST_PIECE_BYTES: usize = 256;

/// A token's id is its index in the list of tokens.
#[derive(Clone, Default)]
pub struct Token {
    pub text: String,
    pub kind: TokenKind,
    /// SentencePiece merges first the pair whose token has the highest score.
    pub score: f32,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum TokenKind {
    Piece,
    /// This is matched whole, before the text is split.
    Added,
    /// Like `Added`, and marked as a special (control) token.
    Special,
    /// It only fills a gap among the ids.
    #[default]
    Unused,
}

impl TokenKind {
    /// GGUF numbers the kinds as SentencePiece does.
    pub fn numbered(number: i32) -> Self {
        match number {
            2 | 3 => Self::Special,
            4 => Self::Added,
            5 => Self::Unused,
            _ => Self::Piece,
        }
    }
}

/// Builds a byte-level BPE tokenizer like GPT-2's. Each of `merges` is two tokens separated by a
/// space.
pub fn byte_level(tokens: &[Token], merges: &[String], splitting: &Splitting) -> Result<Value> {
    let texts: HashSet<&str> =
        tokens.iter().filter(|it| it.kind != TokenKind::Unused).map(|it| &*it.text).collect();
    let pair = |merge: &String| {
        let pair = merge
            .split_once(' ')
            .filter(|(left, right)| texts.contains(&*[*left, *right].concat()));
        Ok(json!(pair.with_context(|| format!("the merge {merge:.100?} makes no token"))?))
    };
    let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let steps: Vec<Value> = splitting.patterns.iter().map(split).chain([bytes.clone()]).collect();
    let mut tokenizer = with_merges(tokens, merges.iter().map(pair).collect::<Result<_>>()?);
    tokenizer["model"]["ignore_merges"] = splitting.takes_whole_words.into();
    tokenizer["normalizer"] = splitting.composes.then(|| json!({"type": "NFC"})).into();
    tokenizer["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
    tokenizer["decoder"] = bytes;
    Ok(tokenizer)
}

/// Builds a SentencePiece BPE tokenizer like Llama 2's, in which any two pieces merge if the result
/// is a piece.
pub fn sentencepiece(tokens: &[Token], adds_space: bool) -> Value {
    let pieces = || tokens.iter().filter(|token| token.kind == TokenKind::Piece);
    let texts: HashSet<&str> = pieces().map(|token| &*token.text).collect();
    let mut merges = Vec::new();
    for Token { text, score, .. } in pieces().filter(|it| it.text.len() <= LONGEST_PIECE_BYTES) {
        let halves = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
        let known = halves.filter(|(left, right)| texts.contains(left) && texts.contains(right));
        merges.extend(known.map(|halves| (*score, halves)));
    }
    // All runs of spaces have the same score. Merging the longest first matches SentencePiece's
    // left-to-right order.
    merges.sort_by(|(score, (left, right)), (other, (other_left, other_right))| {
        other
            .total_cmp(score)
            .then((other_left.len(), other_right.len()).cmp(&(left.len(), right.len())))
    });
    let mut tokenizer =
        with_merges(tokens, merges.iter().map(|(_, halves)| json!(halves)).collect());
    let space = adds_space.then(|| json!({"type": "Prepend", "prepend": "▁"}));
    let signs = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    tokenizer["normalizer"] = json!({"type": "Sequence", "normalizers": Vec::from_iter(space.into_iter().chain([signs]))});
    tokenizer["model"]["byte_fallback"] = true.into();
    tokenizer
}

fn with_merges(tokens: &[Token], merges: Value) -> Value {
    let used = || {
        tokens
            .iter()
            .enumerate()
            .filter(|(_, it)| it.kind != TokenKind::Unused && !it.text.is_empty())
    };
    let added = used().filter(|(_, token)| token.kind != TokenKind::Piece).map(|(id, token)| {
        json!({
            "id": id, "content": token.text, "special": token.kind == TokenKind::Special,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let mut tokenizer = json!({"model": {"type": "BPE"}});
    tokenizer["added_tokens"] = added.collect();
    tokenizer["model"]["vocab"] =
        Map::from_iter(used().map(|(id, token)| (token.text.clone(), id.into()))).into();
    tokenizer["model"]["merges"] = merges;
    tokenizer
}
