//! A chat reply consists of reasoning ("thoughts"), then an answer, then tool calls. This module
//! builds the grammar that enforces that structure, and the streaming parser that splits it up.

use std::collections::HashSet;

use wingbeat_core::Error;

use super::tools::{BareReader, CallFormat, CallPart, CallReader, NotRead, call_rules};
use super::{Calling, Chat, tools};
use crate::grammar::{ANY_TEXT, Shape, grammar_list, quoted};

#[derive(Debug)]
pub struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
    /// gpt-oss begins each part of a reply with a channel header, and this is the answer's header.
    /// It is empty for other models.
    answer: &'static str,
}

/// These two tags enclose a gpt-oss channel header.
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";

static THINKING: [Thinking; 4] = [
    Thinking { open: "<think>", close: "</think>", answer: "" },
    Thinking { open: "<seed:think>", close: "</seed:think>", answer: "" },
    Thinking { open: "[THINK]", close: "[/THINK]", answer: "" },
    Thinking {
        open: "<|channel|>analysis<|message|>",
        close: "<|end|><|start|>assistant",
        answer: "<|channel|>final<|message|>",
    },
];

impl Thinking {
    pub fn has_channels(&self) -> bool {
        !self.answer.is_empty()
    }

    pub fn of_template(source: &str) -> Option<&'static Self> {
        THINKING.iter().find(|tags| {
            source.contains(tags.open) || !tags.has_channels() && source.contains(tags.close)
        })
    }
}

/// Whether this tag is part of any supported model's reasoning or tool call format.
pub fn has_tag(tag: &str) -> bool {
    let is_thinking =
        THINKING.iter().any(|tags| tags.open.contains(tag) || tags.close.contains(tag));
    tag.len() > 2 && (is_thinking || tools::has_tag(tag))
}

/// The structure that the reply to a given prompt may have.
#[derive(Clone, Copy, Default)]
pub struct ReplyForm {
    thinking: Option<&'static Thinking>,
    /// Whether the prompt ends inside an open reasoning block.
    is_thinking: bool,
    calls: Option<&'static CallFormat>,
}

impl ReplyForm {
    /// `begun` is the partial message that the reply continues, if any.
    pub fn new(
        thinking: Option<&'static Thinking>,
        calls: Option<&'static CallFormat>,
        prompt: &str,
        begun: Option<&str>,
    ) -> Self {
        let ends_with = |tag| prompt.trim_end().ends_with(tag);
        let is_thinking = thinking.is_some_and(|tags| match begun {
            Some(begun) => begun.contains(tags.open) && !begun.contains(tags.close),
            None => ends_with(tags.open),
        });
        let may_begin =
            |tags: &&Thinking| begun.is_none() && (tags.has_channels() || !ends_with(tags.close));
        Self {
            thinking: thinking.filter(|tags| is_thinking || may_begin(tags)),
            is_thinking,
            calls,
        }
    }

    pub fn has_calls(&self) -> bool {
        self.calls.is_some()
    }

    /// Whether the stop string `stop` would match one of the tags around the reply's reasoning.
    pub fn is_cut_at_a_tag_by(&self, stop: &str) -> bool {
        let tags = self.thinking.iter().flat_map(|tags| [tags.open, tags.close, tags.answer]);
        tags.filter(|tag| !tag.is_empty()).any(|tag| tag.contains(stop) || stop.contains(tag))
    }

    /// Whether the reply can have neither reasoning nor tool calls.
    pub fn is_plain(&self) -> bool {
        self.thinking.is_none() && self.calls.is_none()
    }

    /// The source of the grammar that the reply must follow, if it has tools or a `shape`. For the
    /// tools named in `types_only`, only the arguments' names and types are enforced.
    pub fn grammar(
        &self,
        chat: &Chat,
        shape: Option<&Shape>,
        types_only: &HashSet<String>,
    ) -> Result<Option<String>, Error> {
        let channel =
            self.thinking.filter(|tags| tags.has_channels()).map(|tags| quoted(tags.answer));
        let answer = format!("{} @answer", channel.as_deref().unwrap_or_default());
        let Some(format) = self.calls else {
            let start = self.thinking.map(|_| self.after_thoughts(&answer));
            return shape.map(|shape| grammar_list(start, Some(shape))).transpose();
        };
        let opener = match format.lead {
            Some(lead) => format!("{}? {}", quoted(lead), quoted(format.opener)),
            None => quoted(format.opener),
        };
        let shape = shape.filter(|_| chat.calling == Calling::Auto);
        let start = match (&chat.calling, shape, format.lead) {
            (Calling::Auto, None, _) if channel.is_some() => self.after_thoughts(&format!(
                "({} {ANY_TEXT} | {opener} calls)",
                channel.unwrap_or_default()
            )),
            (Calling::Auto, None, lead) => {
                let before = if lead.is_some() { "" } else { ANY_TEXT };
                let short = format.short_opener.map(|opener| {
                    format!(
                        "| short_head named_calls)\nshort_head[lazy]: {ANY_TEXT} {}",
                        quoted(opener)
                    )
                });
                let bare = if self.is_thinking { "" } else { "bare_calls" };
                let end = short.as_deref().unwrap_or(")");
                format!(
                    "start: {bare} ({ANY_TEXT} | head calls {end}\nhead[lazy]: {before} {opener}\n"
                )
            }
            (_, Some(_), Some(_)) => {
                let problem = "cannot be combined with a format for this model, whose calls are plain JSON too";
                return Err(Error::invalid("tools", problem));
            }
            (_, Some(_), None) => self.after_thoughts(&format!("({answer} | {opener} calls)")),
            (_, None, _) => self.after_thoughts(&format!("{opener} calls")),
        };
        grammar_list(Some(start + &call_rules(format, chat, types_only)?), shape).map(Some)
    }

    /// Returns `None` if the reply needs no parsing, because all of it is the answer.
    pub fn reader(&self, chat: &Chat, has_shape: bool) -> Option<ReplyReader> {
        let is_free = chat.calling == Calling::Auto
            && !has_shape
            && !self.thinking.is_some_and(Thinking::has_channels);
        let has_bare_calls = is_free && self.calls.is_some_and(|format| format.has_bare_calls);
        (!self.is_plain()).then(|| ReplyReader {
            thinking: self.thinking,
            calls: self.calls.map(|format| CallReader::new(format, chat)),
            bare: has_bare_calls.then(|| BareReader::new(chat)),
            bare_calls: 0,
            is_free,
            section: if self.is_thinking { Section::BeforeThoughts } else { Section::Start },
            held: String::new(),
        })
    }

    fn after_thoughts(&self, rest: &str) -> String {
        let Some(Thinking { open, close, .. }) = self.thinking else {
            return format!("start: {rest}\n");
        };
        let (open, optional) = if self.is_thinking { ("", "") } else { (*open, "?") };
        format!(
            "start: (thoughts /\\n{{1,2}}/?){optional} {rest}\nthoughts[lazy]: {} {ANY_TEXT} {}\n",
            quoted(open),
            quoted(close)
        )
    }
}

/// The new reasoning, answer text and tool call fragments that one piece of a reply adds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReplyDelta {
    pub thoughts: String,
    pub answer: String,
    pub calls: Vec<CallPart>,
}

/// A streaming parser for a reply. It holds text back until its meaning is certain, so the result
/// does not depend on how the stream was split.
#[derive(Clone)]
pub struct ReplyReader {
    thinking: Option<&'static Thinking>,
    calls: Option<CallReader>,
    bare: Option<BareReader>,
    bare_calls: usize,
    /// Whether tool calls may begin anywhere, even inside the reasoning. Otherwise they can only
    /// replace the answer.
    is_free: bool,
    section: Section,
    held: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Section {
    Start,
    BeforeThoughts,
    Thoughts,
    AfterThoughts,
    /// Tool calls written as plain JSON may come here.
    BareCalls,
    /// The answer or the calls begin here.
    Choice,
    Answer,
    /// The tool calls have begun with the format's `short_opener`, so a tool's name comes next.
    FirstName,
    Calls,
}

impl ReplyReader {
    pub fn has_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(CallReader::has_calls)
    }

    /// How many tool calls came before any answer text. These are the calls written as plain JSON.
    pub fn leading_calls(&self) -> usize {
        self.bare_calls
    }

    pub fn read(&mut self, text: &str, is_last: bool) -> ReplyDelta {
        let (all, mut delta) = (std::mem::take(&mut self.held) + text, ReplyDelta::default());
        let mut rest = &all[..];
        loop {
            let before = self.section;
            rest = self.advance(rest, is_last, &mut delta);
            if self.section == before {
                self.held = rest.into();
                return delta;
            }
        }
    }

    fn advance<'a>(&mut self, text: &'a str, is_last: bool, delta: &mut ReplyDelta) -> &'a str {
        let format = self.calls.as_ref().map(CallReader::format);
        let anywhere = format.filter(|format| self.is_free && format.lead.is_none());
        let call = anywhere.map(|format| (format.opener, Section::Calls));
        let short_call =
            anywhere.and_then(|format| Some((format.short_opener?, Section::FirstName)));
        let may_become = |text: &str, tag: &str| !is_last && tag.starts_with(text);
        let rest;
        (rest, self.section) = match self.section {
            Section::Start => match self.thinking.map(|tags| (text.trim_start(), tags.open)) {
                Some((text, open)) if text.starts_with(open) => {
                    (&text[open.len()..], Section::BeforeThoughts)
                }
                Some((begun, open)) if may_become(begun, open) => return text,
                _ => (text, Section::BareCalls),
            },
            Section::BareCalls => match self.read_bare_calls(text, delta) {
                (rest, NotRead::Unfinished) if !is_last => return rest,
                (rest, _) => (rest, Section::Choice),
            },
            Section::BeforeThoughts | Section::AfterThoughts => match text.trim_start_matches('\n')
            {
                "" => return "",
                rest if self.section == Section::BeforeThoughts => (rest, Section::Thoughts),
                rest => (rest, Section::Choice),
            },
            Section::Thoughts => {
                let close = self.thinking.map(|tags| (tags.close, Section::AfterThoughts));
                let (rest, next) =
                    read_until(text, [close, call, short_call], is_last, &mut delta.thoughts);
                (rest, next.unwrap_or(self.section))
            }
            Section::Choice => {
                let openers = format.iter().flat_map(|format| {
                    ["", format.lead.unwrap_or("")].map(|lead| format!("{lead}{}", format.opener))
                });
                let has_header = self.thinking.is_some_and(Thinking::has_channels)
                    && (text.starts_with(CHANNEL) || may_become(text, CHANNEL));
                match openers.clone().find_map(|opener| text.strip_prefix(&opener)) {
                    Some(rest) => (rest, Section::Calls),
                    None if openers.clone().any(|opener| may_become(text, &opener)) => return text,
                    None if has_header => match text.split_once(MESSAGE) {
                        Some((header, rest)) if header.contains("analysis") => {
                            (rest, Section::BeforeThoughts)
                        }
                        Some((_, rest)) => (rest, Section::Answer),
                        None => return text,
                    },
                    None => (text, Section::Answer),
                }
            }
            Section::Answer => {
                let (rest, next) =
                    read_until(text, [call, short_call, None], is_last, &mut delta.answer);
                (rest, next.unwrap_or(self.section))
            }
            Section::FirstName => {
                self.calls.iter_mut().for_each(CallReader::skip_to_name);
                (text, Section::Calls)
            }
            Section::Calls => {
                return self
                    .calls
                    .as_mut()
                    .map_or(text, |calls| calls.read(text, is_last, &mut delta.calls));
            }
        };
        rest
    }

    /// Reads tool calls written as plain JSON. Returns the remaining text, and why it stopped.
    fn read_bare_calls<'a>(
        &mut self,
        mut text: &'a str,
        delta: &mut ReplyDelta,
    ) -> (&'a str, NotRead) {
        let (Some(bare), Some(calls)) = (&mut self.bare, &mut self.calls) else {
            return (text, NotRead::NoCall);
        };
        loop {
            match bare.next(&mut text) {
                Ok((name, arguments)) => calls.begin_call(name, arguments, &mut delta.calls),
                Err(miss) => return (text, miss),
            }
            self.bare_calls += 1;
        }
    }
}

/// Moves `text` to `out` up to the first of `tags`, dropping the white space before that tag.
/// Returns the remaining text, and the section that the tag opens.
fn read_until<'a>(
    text: &'a str,
    tags: [Option<(&str, Section)>; 3],
    is_last: bool,
    out: &mut String,
) -> (&'a str, Option<Section>) {
    let tags = tags.iter().flatten();
    let found = tags.clone().filter_map(|&(tag, section)| Some((text.split_once(tag)?, section)));
    if let Some(((before, rest), section)) = found.min_by_key(|((before, _), _)| before.len()) {
        *out += before.trim_end();
        return (rest, Some(section));
    }
    let starts = text.char_indices().map(|(at, _)| at).chain([text.len()]);
    let mut uncertain =
        starts.filter(|&at| !is_last && tags.clone().any(|(tag, _)| tag.starts_with(&text[at..])));
    let certain = uncertain.next().map_or(text, |at| text[..at].trim_end());
    *out += certain;
    (&text[certain.len()..], None)
}
