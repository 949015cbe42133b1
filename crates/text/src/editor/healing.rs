//! Token healing. A cursor may stand inside a token. The prompt then ends in tokens that the model never saw
//! before the rest of the word, so they are taken off, and the output must spell them again.
//!
//! However the text goes on, the tokenizer's own spelling of it must be allowed. Other spellings
//! must not. Left free, a model takes a likely short token such as ` re`, and is then forced through
//! a spelling of ` retu` that it has never seen. So the tokenizer is asked, with trial continuations.

use std::collections::{BTreeSet, HashSet};

use wingbeat_core::Transition;

use crate::{Tokenizer, Vocabulary};

/// How far back from the cursor a token may begin.
pub const REACH_BYTES: usize = 256;
/// A token that begins elsewhere can change this many of the tokens before it.
const LEAD_TOKENS: usize = 2;
/// How many of the commonest tokens are tried, to see whether any can begin at a given byte. In
/// real code the first one nearly always settles it.
const TRIALS: usize = 32;
/// What follows can also change how words are split: `\t\t` is one token, but two before a letter.
const NEXT_WORDS: [&str; 5] = ["x", "0", ".", " ", "\n"];

#[derive(Debug, Default)]
pub struct Healing {
    /// The bytes with which the output only repeats the prompt.
    pub removed: Vec<u8>,
    /// The most tokens that the output can need to repeat those bytes.
    pub spelling_tokens: usize,
    /// The constraint on the output's first tokens, as a state machine whose states are offsets into
    /// the removed bytes. The likeliest tokenisation comes first.
    pub opening: Vec<Transition>,
}

/// Takes off the end of `prompt` whatever the text after it might change.
pub fn heal(tokenizer: &Tokenizer, prompt: &mut Vec<u32>) -> Healing {
    let vocabulary = tokenizer.vocabulary();
    let Some(tail) = Tail::of(tokenizer, prompt) else { return Healing::default() };
    let spellings = tail.spellings();
    let agreed = |spelling: &Vec<u32>| {
        spelling.iter().zip(&tail.tokens).take_while(|(one, other)| one == other).count()
    };
    let kept = spellings.iter().map(agreed).min().unwrap_or(0);
    let removed = prompt.split_off(prompt.len() - (tail.tokens.len() - kept));
    let spellings = spellings.iter().map(|spelling| &spelling[kept..]);
    reopen(vocabulary, vocabulary.spell(&removed), spellings)
}

/// The last tokens of a prompt, which the tokenizer spells the same with nothing before them.
struct Tail<'a> {
    tokenizer: &'a Tokenizer,
    tokens: Vec<u32>,
    bytes: Vec<u8>,
}

impl<'a> Tail<'a> {
    fn of(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Option<Self> {
        let vocabulary = tokenizer.vocabulary();
        let mut reach = 0;
        let within_reach = prompt.iter().rev().take_while(|&&token| {
            let length = vocabulary.bytes(token).len();
            reach += length;
            reach <= REACH_BYTES && length > 0 && !vocabulary.is_marker(token)
        });
        let tokens = &prompt[prompt.len() - within_reach.count()..];
        let bytes = vocabulary.spell(tokens);
        let earliest =
            (0..bytes.len()).find(|&at| !vocabulary.starting_with(&bytes[at..]).is_empty());
        let settled = ends(vocabulary, tokens).take_while(|&end| Some(end) <= earliest).count();
        // Some tokenizers split a number into threes, from its start.
        let is_in_number = |first: usize| {
            vocabulary.bytes(tokens[first - 1]).last().is_some_and(u8::is_ascii_digit)
        };
        let preferred = (1..=settled.saturating_sub(LEAD_TOKENS))
            .rfind(|&first| !is_in_number(first))
            .unwrap_or(0);
        (0..=preferred).rev().chain(preferred + 1..tokens.len()).find_map(|first| {
            let tokens = tokens[first..].to_vec();
            let tail = Self { tokenizer, bytes: vocabulary.spell(&tokens), tokens };
            (tail.spelling_before(b"")? == tail.tokens).then_some(tail)
        })
    }

    /// Every way in which the tokenizer spells these bytes before some text, the likeliest first.
    /// Each stops short of any token that reaches past the cursor.
    fn spellings(&self) -> Vec<Vec<u32>> {
        let vocabulary = self.tokenizer.vocabulary();
        let mut found = vec![self.tokens.clone()];
        found.extend(NEXT_WORDS.iter().filter_map(|word| self.spelling_before(word.as_bytes())));
        // A word is likelier after a blank than more blanks are.
        if found.len() > 1 && matches!(self.bytes.last(), Some(b' ' | b'\t')) {
            found.swap(0, 1);
        }
        let length = |spelling: &[u32]| ends(vocabulary, spelling).last().unwrap_or(0);
        let mut last_starts: HashSet<usize> = found.iter().map(|each| length(each)).collect();
        let mut tried = HashSet::new();
        for start in 0..self.bytes.len() {
            if last_starts.contains(&start) {
                continue;
            }
            let rest = &self.bytes[start..];
            for token in commonest(vocabulary.starting_with(rest)) {
                let next = &vocabulary.bytes(token)[rest.len()..];
                if tried.insert(next)
                    && let Some(spelling) = self.spelling_before(next)
                {
                    last_starts.insert(length(&spelling));
                    found.push(spelling);
                }
                if last_starts.contains(&start) {
                    break;
                }
            }
        }
        found
    }

    /// The tokens that end by the cursor, if `next` follows it.
    fn spelling_before(&self, next: &[u8]) -> Option<Vec<u32>> {
        let vocabulary = self.tokenizer.vocabulary();
        let mut bytes = [&self.bytes, next].concat();
        // A token may end inside a character, which any continuation byte will finish.
        while str::from_utf8(&bytes).is_err_and(|error| error.error_len().is_none()) {
            bytes.push(0xa0);
        }
        let text = self.tokenizer.escape(str::from_utf8(&bytes).ok()?);
        let mut tokens = self.tokenizer.encode_whole(&text, true).ok()?;
        // A tokenizer that normalises may have made other bytes of them.
        let is_faithful = vocabulary.spell(&tokens).starts_with(&self.bytes);
        tokens
            .truncate(ends(vocabulary, &tokens).take_while(|&end| end <= self.bytes.len()).count());
        is_faithful.then_some(tokens)
    }
}

/// The offset at which each token ends.
fn ends(vocabulary: &Vocabulary, tokens: &[u32]) -> impl Iterator<Item = usize> {
    tokens.iter().scan(0, |end, &token| {
        *end += vocabulary.bytes(token).len();
        Some(*end)
    })
}

/// A lower id was merged earlier: it is commoner, and likelier to win a contested letter.
fn commonest(tokens: &[u32]) -> Vec<u32> {
    let mut tokens = tokens.to_vec();
    if tokens.len() > TRIALS {
        tokens.select_nth_unstable(TRIALS);
        tokens.truncate(TRIALS);
    }
    tokens.sort_unstable();
    tokens
}

/// Allows each of the `spellings`, and wherever one of their tokens begins or ends, any token that
/// reaches the end of `removed`.
fn reopen<'a>(
    vocabulary: &Vocabulary,
    removed: Vec<u8>,
    spellings: impl Iterator<Item = &'a [u32]>,
) -> Healing {
    let end = removed.len();
    let (mut opening, mut taken) = (Vec::new(), HashSet::new());
    let mut states = BTreeSet::from([0]);
    let edge =
        |from: usize, token, to: usize| Transition { from: from as u32, token, to: to as u32 };
    for spelling in spellings {
        let mut from = 0;
        for (&token, to) in spelling.iter().zip(ends(vocabulary, spelling)) {
            if taken.insert((from, token)) {
                opening.push(edge(from, token, to));
            }
            states.insert(to);
            from = to;
        }
    }
    states.remove(&end);
    for &state in &states {
        let last_tokens = vocabulary.starting_with(&removed[state..]).iter();
        let is_whole = |token| vocabulary.bytes(token).len() == end - state;
        let others = last_tokens.filter(|&&id| !(is_whole(id) && taken.contains(&(state, id))));
        opening.extend(others.map(|&token| edge(state, token, end)));
    }
    Healing { removed, spelling_tokens: states.len(), opening }
}
