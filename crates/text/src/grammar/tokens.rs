//! A model's tokens as `llguidance` sees them.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};

use crate::Tokenizer;

/// Every mask tokenises all the text that the grammar forces. Longer text than this is tokenised
/// greedily, which is faster.
const MAX_TOKENIZED_BYTES: usize = 512;

pub struct Tokens {
    tokenizer: Arc<Tokenizer>,
    trie: TokTrie,
    pub fingerprint: u64,
}

impl Tokens {
    /// `ends` must not be empty.
    pub fn new(tokenizer: Arc<Tokenizer>, size: usize, ends: &[u32]) -> Self {
        let vocabulary = tokenizer.vocabulary();
        let spell = |id| {
            let is_silent =
                ends.contains(&id) || vocabulary.is_marker(id) && !vocabulary.is_spoken(id);
            let mark = is_silent.then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            // The byte 0xFF is `llguidance`'s special token marker, and never occurs in UTF-8 text.
            let bytes = Some(vocabulary.bytes(id)).filter(|bytes| !bytes.contains(&0xff));
            mark.into_iter().chain(bytes.into_iter().flatten().copied()).collect()
        };
        let words: Vec<Vec<u8>> = (0..size as u32).map(spell).collect();
        let mut hasher = fnv::FnvHasher::default();
        words.hash(&mut hasher);
        let trie =
            TokTrie::from(&TokRxInfo::new(size as u32, ends[0]), &words).with_eos_tokens(ends);
        Self { tokenizer, trie, fingerprint: hasher.finish() }
    }
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Tokenises forced text with the model's own tokenizer, or greedily if that would alter the
    /// bytes.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        if bytes.len() > MAX_TOKENIZED_BYTES {
            return self.trie.greedy_tokenize(bytes);
        }
        let usual = self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            self.tokenizer.encode_whole(text, true).unwrap_or_default()
        });
        let spelled = usual.iter().flat_map(|&token| self.trie.token(token));
        if spelled.eq(bytes) { usual } else { self.trie.greedy_tokenize(bytes) }
    }
}
