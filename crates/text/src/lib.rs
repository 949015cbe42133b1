//! Everything between text and tokens: the tokenizer, editor prompts, chat templates, tool calls,
//! grammars and detokenisation.

mod chat;
mod editor;
mod grammar;
mod output;
#[cfg(test)]
pub mod tests;
mod tokenizer;

use std::sync::Arc;

pub use chat::reply::{ReplyForm, ReplyReader};
pub use chat::tools::{CallPart, callable};
pub use chat::{Call, Calling, Chat, ChatTemplate, Ending, Message, Tool};
pub use editor::cursor::{Cursor, Snippet};
pub use editor::cuts::{boundary, last_bytes};
pub use editor::excerpt::with_lf;
pub use editor::fim::has_middle_markers;
use editor::fim::{Fim, Training, Written};
pub use editor::healing::Healing;
pub use editor::layout::{BegunLines, Room, Style};
pub use editor::motion::Motion;
pub use editor::next_edit::{unchanged_answer, unchanged_reply};
pub use editor::suggestion::{Block, BlockRule, Suggestion};
pub use grammar::{Grammars, Halt, Shape, Turn};
pub use output::{Cut, LineEnds, Output, echo_offsets};
pub use tokenizer::Tokenizer;
pub use tokenizer::load::TextFiles;
pub use tokenizer::vocabulary::Vocabulary;
use wingbeat_core::Error;
use wingbeat_model::Card;

/// Everything about a model except its weights.
pub struct TextModel {
    pub card: Card,
    pub tokenizer: Arc<Tokenizer>,
    pub grammars: Grammars,
    pub chat: ChatTemplate,
    pub is_tuned_for_chat: bool,
    fim: Option<Fim>,
}

impl TextModel {
    pub fn new(card: Card, tokenizer: impl Into<Arc<Tokenizer>>, mut chat: ChatTemplate) -> Self {
        let tokenizer = tokenizer.into();
        let grammars = Grammars::new(tokenizer.clone(), &card);
        let fim = Fim::find(&tokenizer, &card);
        // A model counts as chat-tuned if its template ends a turn with one of the model's own end
        // tokens. gpt-oss's template writes that token only after the final turn, hence two
        // samples.
        let turns =
            |roles: &[&'static str]| Chat::of(roles.iter().map(|role| Message::new(role, "Hello")));
        let closed = Chat { ending: Ending::Closed, ..turns(&["user", "assistant"]) };
        let ends = |id: &u32| card.end_tokens.contains(id) && !card.guessed_end_tokens.contains(id);
        let has_end = |sample: &Chat| {
            let prompt = chat.prompt(&tokenizer, sample, b"").unwrap_or_default();
            prompt.iter().skip(1).any(ends)
        };
        let is_tuned_for_chat = has_end(&turns(&["user", "assistant", "user"])) || has_end(&closed);
        if card.has_ollama_template && chat.source().is_none() {
            log::warn!(
                "{} has only Ollama's own chat template, which is not read; for chats, name the \
                 model's hub id with --tokenizer",
                card.name
            );
        }
        chat.default_system = card.system.clone();
        Self { card, tokenizer, grammars, chat, is_tuned_for_chat, fim }
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        self.tokenizer.vocabulary()
    }

    /// The family whose fill-in-the-middle format the model has, if any.
    pub fn fim_family(&self) -> Option<&'static str> {
        self.fim.as_ref().map(Fim::family)
    }

    /// A warning if the model has fill-in-the-middle tokens but was probably not trained on them.
    pub fn fim_warning(&self) -> Option<String> {
        let Training::Unlikely(trained) = self.fim_training()? else { return None };
        Some(format!(
            "{} has its family's markers for filling in the middle, but only some of the family \
             were trained on them, and it is not named as one; if its suggestions are poor, serve \
             {trained}",
            self.card.name
        ))
    }

    /// How well the model suits code completion, where 0 is best. Among models that may not have
    /// been trained to fill in the middle, a base model ranks first, since it could be a Coder
    /// model in a renamed folder.
    pub fn fim_rank(&self) -> u8 {
        match (self.fim_training(), self.is_tuned_for_chat) {
            (Some(Training::Known), _) => 0,
            (Some(Training::Unknown), false) => 1,
            (Some(Training::Unlikely(_)), false) => 2,
            (Some(Training::Unknown), true) => 3,
            (Some(Training::Unlikely(_)), true) => 4,
            (None, _) => 5,
        }
    }

    fn fim_training(&self) -> Option<Training> {
        self.fim.as_ref().map(|fim| fim.training(&self.card))
    }

    /// Tokenises a prompt that the client has formatted itself. Markers in it become special
    /// tokens.
    pub fn written_prompt(&self, text: &str, salt: &[u8]) -> Result<Vec<u32>, Error> {
        let mut tokens = self.written_tokens(text, salt)?;
        let start = self.tokenizer.start();
        if !tokens.starts_with(start) {
            tokens.splice(..0, start.iter().copied());
        }
        Ok(self.never_empty(tokens))
    }

    pub fn asks_for_middle(&self, prompt: &[u32]) -> bool {
        self.fim.as_ref().is_some_and(|fim| prompt.contains(&fim.prefix))
    }

    /// Whether [`Self::asks_for_middle`] will be true once this client-formatted prompt is
    /// tokenised.
    pub fn has_prefix_marker(&self, prompt: &str) -> bool {
        let marker = self.fim.as_ref().map(|fim| self.vocabulary().bytes(fim.prefix).trim_ascii());
        marker.is_some_and(|marker| prompt.contains(&*String::from_utf8_lossy(marker)))
    }

    /// The tokens that end a fill-in-the-middle output, or a file in a multi-file prompt.
    pub fn middle_ends(&self) -> &[u32] {
        self.fim.as_ref().map_or(&[], |fim| &fim.ends)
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

    /// A prompt needs at least one token. An empty one gets the end-of-text token, which precedes
    /// each document in training.
    fn never_empty(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        if tokens.is_empty() {
            let card = &self.card;
            let boundary = self.tokenizer.id("<|endoftext|>").or(card.start_token);
            tokens.extend(boundary.or(card.end_tokens.first().copied()));
        }
        tokens
    }
}
