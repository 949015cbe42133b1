//! Encodes a text in cached pieces, so that a keystroke re-encodes only the last piece.
//!
//! Pieces are split at seams, which lie between an ASCII letter and a following space. Tokenizers
//! split words there regardless of context. [`seams_hold`] checks that for each tokenizer before
//! the cache is used.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;
use std::sync::Mutex;

use wingbeat_core::Error;
use wingbeat_system::sync::lock;

use super::vocabulary::Vocabulary;
use crate::editor::cuts::hash;

/// On average one seam in this many ends a piece, chosen by a hash of the bytes before it
/// (content-defined chunking). So a window that has moved along a file splits into the same pieces.
const SEAMS_PER_PIECE: u64 = 12;
const FINGERPRINT_BYTES: usize = 8;
/// A piece is never ended before the start of this range, and any seam ends it after the range's
/// end.
const PIECE_BYTES: Range<usize> = 64..1024;
/// The size of each of the cache's two generations.
const GENERATION_BYTES: usize = 16 << 20;

const PROBE: &str = "def it's x  y\tz \n\n  a 12 b 3456c (d) e\r\n f 'g h\u{301} i é j 字 k  \nl ";

/// Encodes one text, which may be the continuation of another.
pub trait Encode: Fn(&str, bool) -> Result<Vec<u32>, Error> {}
impl<F: Fn(&str, bool) -> Result<Vec<u32>, Error>> Encode for F {}

fn seams(bytes: &[u8]) -> impl Iterator<Item = usize> {
    let is_seam = |pair: &[u8]| pair[0].is_ascii_alphabetic() && pair[1] == b' ';
    bytes.windows(2).enumerate().filter(move |(_, pair)| is_seam(pair)).map(|(at, _)| at + 1)
}

fn piece_end(bytes: &[u8]) -> Option<usize> {
    let is_chosen =
        |at: usize| hash(&bytes[at - FINGERPRINT_BYTES..at]).is_multiple_of(SEAMS_PER_PIECE);
    seams(bytes).find(|&at| at >= PIECE_BYTES.end || at >= PIECE_BYTES.start && is_chosen(at))
}

/// Checks that no token spans a seam, and that splitting the `PROBE` text at any seam does not
/// change its tokens.
pub fn seams_hold(vocabulary: &Vocabulary, encode: impl Encode) -> Result<bool, Error> {
    let whole = encode(PROBE, false)?;
    for seam in seams(PROBE.as_bytes()) {
        if [encode(&PROBE[..seam], false)?, encode(&PROBE[seam..], true)?].concat() != whole {
            return Ok(false);
        }
    }
    Ok(vocabulary.spellings().all(|bytes| seams(bytes).next().is_none()))
}

#[derive(Default)]
pub struct PieceCache(Mutex<Generations>);

/// When `young` is full it replaces `old`, which evicts the entries unused for a whole generation.
#[derive(Default)]
struct Generations {
    young: HashMap<Key, Vec<u32>>,
    old: HashMap<Key, Vec<u32>>,
    young_bytes: usize,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    salt: Vec<u8>,
    continues: bool,
    text: String,
}

impl PieceCache {
    pub fn encode(
        &self,
        mut text: &str,
        mut continues: bool,
        salt: &[u8],
        encode: impl Encode,
    ) -> Result<Vec<u32>, Error> {
        let mut tokens = Vec::new();
        while let Some(end) = piece_end(text.as_bytes()) {
            let (piece, rest) = text.split_at(end);
            let key = Key { salt: salt.to_vec(), continues, text: piece.to_owned() };
            let known = lock(&self.0).take(&key);
            let encoded = known.map_or_else(|| encode(piece, continues), Ok)?;
            tokens.extend(&encoded);
            lock(&self.0).put(key, encoded);
            (text, continues) = (rest, true);
        }
        tokens.extend(encode(text, continues)?);
        Ok(tokens)
    }
}

impl Generations {
    fn take(&mut self, key: &Key) -> Option<Vec<u32>> {
        self.young.get(key).cloned().or_else(|| self.old.remove(key))
    }

    fn put(&mut self, key: Key, tokens: Vec<u32>) {
        let bytes = key.salt.len() + key.text.len() + size_of_val(&tokens[..]);
        if self.young.insert(key, tokens).is_none() {
            self.young_bytes += bytes;
        }
        if self.young_bytes > GENERATION_BYTES {
            self.old = mem::take(&mut self.young);
            self.young_bytes = 0;
        }
    }
}
