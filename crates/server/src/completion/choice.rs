//! Turns one sequence's events into the parts of one choice in the reply.

use std::sync::Arc;
use std::time::{Duration, Instant};

use wingbeat_core::{Error, Event, Finish, Logprobs, Request};
use wingbeat_text::{CallPart, Cut, Output, ReplyReader, Vocabulary};

use super::overlap::Overlap;

/// What has been added to a choice since its last part. Appending all its parts gives the choice.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Part {
    pub index: usize,
    pub text: String,
    pub thoughts: String,
    pub calls: Vec<CallPart>,
    /// Whether the choice so far has called a tool.
    pub has_calls: bool,
    /// How many of the choice's calls came before its text.
    pub leading_calls: usize,
    /// How many bytes at the start of `text` are the echoed prompt.
    pub echoed: usize,
    /// The prompt's tokens. Only the first part has them, and only if the prompt is scored.
    pub prompt: Vec<Token>,
    /// The new tokens whose text has begun to be shown.
    pub tokens: Vec<Token>,
    /// The usage of the whole choice so far.
    pub usage: Usage,
    pub end: Option<End>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: u32,
    /// How many of its bytes were already in the prompt.
    pub repeated: usize,
    /// In characters, from the start of the choice's text. It is 0 for a prompt's token, which
    /// only `echo_offsets` can place.
    pub offset: usize,
    pub logprobs: Option<Logprobs>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
    /// The tokens of the prediction, and how many of them the output has had.
    pub predicted: usize,
    pub accepted: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum End {
    Token(u32),
    Cut(Cut),
    Length,
}

/// The part of the prompt that is echoed in the reply.
pub struct Echo {
    pub text: String,
    pub tokens: Vec<u32>,
}

pub struct Choice {
    pub echo: Option<Arc<Echo>>,
    pub time_limit: Option<Duration>,
    /// Whether the text starts afresh, so that SentencePiece's leading space is no part of it.
    pub drops_space: bool,
    pub shows_markers: bool,
    /// Whether the markers around thoughts and calls count as text.
    pub shows_tags: bool,
    pub reader: Option<ReplyReader>,
    index: usize,
    output: Output,
    overlap: Overlap,
    /// This limit leaves out the tokens that only regenerate what token healing removed.
    max_tokens: usize,
    usage: Usage,
    echoed_characters: usize,
    first_event: Option<Instant>,
    /// Tokens whose text is held back.
    held: Vec<Token>,
}

impl Choice {
    pub fn new(index: usize, request: &Request, output: Output, max_tokens: usize) -> Self {
        Self {
            echo: None,
            time_limit: None,
            drops_space: false,
            shows_markers: false,
            shows_tags: false,
            reader: None,
            index,
            output,
            overlap: Overlap::default(),
            max_tokens,
            usage: Usage { prompt: request.prompt.len(), ..Usage::default() },
            echoed_characters: 0,
            first_event: None,
            held: Vec::new(),
        }
    }

    /// Makes the usage report how many tokens of `prediction` appear in the output.
    pub fn compare_with(&mut self, prediction: Arc<[u32]>) {
        self.usage.predicted = prediction.len();
        self.overlap = Overlap::new(prediction);
    }

    /// Must not be called again after an error, or a part that has an end.
    pub fn read(&mut self, event: Event, vocabulary: &Vocabulary) -> Result<Part, Error> {
        let finish = match event.end.transpose()? {
            Some(Finish::Cancelled) => return Err(cut_short()),
            finish => finish,
        };
        self.first_event.get_or_insert_with(Instant::now);
        self.usage.cached = event.cached_tokens;
        let mut part = Part { index: self.index, ..Part::default() };
        if let Some(echo) = self.echo.take() {
            self.echoed_characters = echo.text.chars().count();
            part.text = echo.text.clone();
            part.echoed = echo.text.len();
            part.prompt = prompt_tokens(&echo.tokens, event.prompt_logprobs);
        }

        let mut logprobs = event.logprobs.into_iter();
        let mut tokens = event.tokens.iter().peekable();
        while let (None, Some(&id)) = (&part.end, tokens.next()) {
            let ends = finish == Some(Finish::EndToken) && tokens.peek().is_none();
            part.end = self.push(id, logprobs.next(), ends, vocabulary, &mut part.text);
        }
        part.end = part.end.or(finish.map(|_| End::Length));
        if let Some(End::Token(_) | End::Length) = part.end {
            part.end = self.output.finish(&mut part.text).map(End::Cut).or(part.end);
        }
        if let Some(reader) = &mut self.reader {
            let said = reader.read(&part.text, part.end.is_some());
            (part.text, part.thoughts, part.calls) = (said.answer, said.thoughts, said.calls);
            (part.has_calls, part.leading_calls) = (reader.has_calls(), reader.leading_calls());
        }

        let shown = self.echoed_characters + self.output.released();
        let count = match part.end {
            Some(End::Token(_) | End::Length) => self.held.len(),
            _ => self.held.partition_point(|token| token.offset < shown),
        };
        part.tokens = self.held.drain(..count).collect();
        part.usage = self.usage;
        Ok(part)
    }

    fn push(
        &mut self,
        id: u32,
        logprobs: Option<Logprobs>,
        ends: bool,
        vocabulary: &Vocabulary,
        text: &mut String,
    ) -> Option<End> {
        let mut bytes = vocabulary.bytes(id);
        let repeated = self.output.repeated().min(bytes.len());
        let is_hidden = vocabulary.is_marker(id)
            && !self.shows_markers
            && !(self.shows_tags && vocabulary.is_spoken(id));
        if repeated == 0 || repeated < bytes.len() {
            let shown = if ends || is_hidden { &[] } else { bytes };
            let offset = self.echoed_characters + self.output.offset_of(shown);
            self.held.push(Token { id, repeated, offset, logprobs });
            self.usage.completion += 1;
            self.usage.accepted = self.overlap.push(id);
        }
        if ends {
            return Some(End::Token(id));
        }
        if std::mem::take(&mut self.drops_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let cut = match is_hidden {
            true => self.output.push_marker(bytes, text),
            false => self.output.push(bytes, text),
        };
        let overdue = || {
            let times = self.time_limit.zip(self.first_event);
            times.is_some_and(|(limit, first)| first.elapsed() > limit)
        };
        let ends_line = vocabulary.bytes(id)[repeated..].contains(&b'\n');
        let enough = self.usage.completion == self.max_tokens || (ends_line && overdue());
        cut.map(End::Cut).or(enough.then_some(End::Length))
    }
}

fn prompt_tokens(ids: &[u32], scores: Vec<Logprobs>) -> Vec<Token> {
    let scores = [None].into_iter().chain(scores.into_iter().map(Some));
    let token = |(&id, logprobs)| Token { id, repeated: 0, offset: 0, logprobs };
    ids.iter().zip(scores).map(token).collect()
}

pub fn cut_short() -> Error {
    Error::Unavailable("the generation was cut short".into())
}

impl Part {
    pub fn append(&mut self, next: Self) {
        self.text += &next.text;
        self.thoughts += &next.thoughts;
        next.calls.into_iter().for_each(|call| call.join(&mut self.calls));
        (self.has_calls, self.leading_calls) = (next.has_calls, next.leading_calls);
        self.echoed += next.echoed;
        self.prompt.extend(next.prompt);
        self.tokens.extend(next.tokens);
        (self.index, self.usage, self.end) = (next.index, next.usage, next.end);
    }

    /// Whether there is nothing in it to send.
    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
            && self.thoughts.is_empty()
            && self.calls.is_empty()
            && self.prompt.is_empty()
            && self.tokens.is_empty()
            && self.end.is_none()
    }

    pub fn mean_logprob(&self) -> f32 {
        let scores = self.tokens.iter().flat_map(|token| &token.logprobs);
        match self.tokens.len() {
            0 => f32::NEG_INFINITY,
            count => scores.map(|score| score.chosen).sum::<f32>() / count as f32,
        }
    }
}

impl Token {
    /// The bytes that it added to the text.
    pub fn bytes<'a>(&self, vocabulary: &'a Vocabulary) -> &'a [u8] {
        &vocabulary.bytes(self.id)[self.repeated..]
    }

    /// The likeliest tokens in its place that agree with the prompt: id, bytes, log-probability.
    pub fn alternatives<'a>(
        &'a self,
        vocabulary: &'a Vocabulary,
    ) -> impl Iterator<Item = (u32, &'a [u8], f32)> {
        let repeated = &vocabulary.bytes(self.id)[..self.repeated];
        let top = self.logprobs.iter().flat_map(|logprobs| &logprobs.top);
        top.filter_map(move |&(id, score)| {
            Some((id, vocabulary.bytes(id).strip_prefix(repeated)?, score))
        })
    }

    pub fn logprob(&self) -> Option<f32> {
        self.logprobs.as_ref().map(|logprobs| logprobs.chosen)
    }
}
