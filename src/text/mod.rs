//! Text to tokens and back.

mod block;
mod chat;
mod cursor;
mod cuts;
mod excerpt;
mod fim;
mod healing;
mod layout;
mod load;
mod other_files;
mod output;
mod pieces;
mod ruler;
mod stops;
#[cfg(test)]
pub mod tests;
mod tokenizer;
mod vocabulary;

pub use block::{Block, BlockRule};
pub use chat::{ChatTemplate, Message};
pub use cursor::{Cursor, Snippet};
pub use healing::Healing;
pub use layout::Room;
pub use load::TextFiles;
pub use output::{Cut, LineEnds, Output};
pub use tokenizer::Tokenizer;
pub use vocabulary::Vocabulary;

use crate::generation::Error;
use crate::model::Card;
use fim::{Fim, Written};

/// All of a model but its weights.
pub struct TextModel {
    pub card: Card,
    pub tokenizer: Tokenizer,
    pub chat: ChatTemplate,
    fim: Option<Fim>,
}

impl TextModel {
    pub fn new(card: Card, tokenizer: Tokenizer, chat: ChatTemplate) -> Self {
        let fim = Fim::find(&tokenizer, &card);
        Self { card, tokenizer, chat, fim }
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        self.tokenizer.vocabulary()
    }

    /// The family whose fill-in-the-middle format the model has, if any.
    pub fn fim_family(&self) -> Option<&'static str> {
        self.fim.as_ref().map(Fim::family)
    }

    /// A prompt that its client has laid out: markers written in it become their tokens.
    pub fn written_prompt(&self, text: &str, salt: &[u8]) -> Result<Vec<u32>, Error> {
        let mut tokens = self.written_tokens(text, salt)?;
        let start = self.tokenizer.start();
        if !tokens.starts_with(start) {
            tokens.splice(..0, start.iter().copied());
        }
        Ok(self.never_empty(tokens))
    }

    /// The tokens that end a middle, if `prompt` asks for one.
    pub fn middle_ends(&self, prompt: &[u32]) -> Option<&[u32]> {
        self.fim.as_ref().filter(|fim| prompt.contains(&fim.prefix)).map(|fim| &fim.ends[..])
    }

    fn written_tokens(&self, text: &str, salt: &[u8]) -> Result<Vec<u32>, Error> {
        let tokenizer = &self.tokenizer;
        let spaced = self.fim.as_ref().filter(|fim| fim.is_spaced());
        match spaced.and_then(|fim| Some((fim, fim.read(text)?))) {
            Some((fim, Written { preamble, prefix, suffix, middle })) => {
                let mut tokens = tokenizer.encode(preamble, salt)?;
                tokens.extend(fim.arrange(
                    &tokenizer.encode(prefix, salt)?,
                    &tokenizer.encode_continuation(suffix, salt)?,
                    &tokenizer.encode_continuation(middle, salt)?,
                ));
                Ok(tokens)
            }
            None => tokenizer.encode(text, salt),
        }
    }

    /// A model needs one token to go on from. In training, documents follow the end of text.
    fn never_empty(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        if tokens.is_empty() {
            let card = &self.card;
            let boundary = self.tokenizer.id("<|endoftext|>").or(card.start_token);
            tokens.extend(boundary.or(card.end_tokens.first().copied()));
        }
        tokens
    }
}
