//! A streaming parser for tool calls. It can assume that they are well formed, since the grammar
//! enforces that.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::arguments::{Arguments, Steps, Types};
use super::rules::callable;
use super::tagged::{MAX_SCALAR_BYTES, Reading};
use super::{ArgumentTags, CallFormat, tagged};
use crate::boundary;
use crate::chat::Chat;

/// A fragment of a tool call.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CallPart {
    pub index: usize,
    /// Only a call's first part has this.
    pub name: Option<String>,
    /// A call's fragments concatenate to a JSON object.
    pub arguments: String,
}

impl CallPart {
    /// Appends this fragment to `parts`, merging it with the last one if both belong to the same
    /// call.
    pub fn join(self, parts: &mut Vec<Self>) {
        match parts.last_mut() {
            Some(last) if last.index == self.index => last.arguments += &self.arguments,
            _ => parts.push(self),
        }
    }
}

#[derive(Clone)]
pub struct CallReader {
    format: &'static CallFormat,
    /// How to read each tagged argument, by tool name and key. The key is `None` for unlisted
    /// arguments.
    readings: Arc<HashMap<(String, Option<String>), Reading>>,
    state: State,
    /// How many calls have begun.
    count: usize,
    /// The name of the last tool, and the key of its last tagged argument.
    argument: (String, Option<String>),
}

#[derive(Clone, Copy)]
enum State {
    /// This text is expected, followed by a tool's name. Any other text means that the calls are
    /// over.
    Before(&'static str),
    Name,
    Json {
        depth: usize,
        in_string: bool,
        is_escaped: bool,
    },
    Key {
        is_first: bool,
    },
    Value {
        is_text: bool,
    },
    /// A value that may be a string or something else begins here.
    Undecided,
    AfterArguments,
}

impl CallReader {
    pub fn new(format: &'static CallFormat, chat: &Chat) -> Self {
        let (mut readings, steps) = (HashMap::new(), Steps::default());
        for tool in callable(chat).filter(|_| format.tags.is_some()) {
            let arguments = Arguments::of(tool, &steps);
            // If this fails, so does the grammar, and no reply is read.
            for parameter in tagged::parameters(&arguments).unwrap_or_default() {
                let argument = (tool.name.clone(), parameter.key.map(str::to_owned));
                readings.insert(argument, parameter.reading(tool.is_strict()));
            }
        }
        let state = State::Before(format.before_name);
        Self { format, readings: readings.into(), state, count: 0, argument: Default::default() }
    }

    pub fn format(&self) -> &'static CallFormat {
        self.format
    }

    pub fn has_calls(&self) -> bool {
        self.count > 0
    }

    /// The calls have begun with the short opener, so a name comes next.
    pub fn skip_to_name(&mut self) {
        self.state = State::Name;
    }

    /// Adds a new call to `parts`, with as much of its `arguments` as is known.
    pub fn begin_call(&mut self, name: &str, arguments: &str, parts: &mut Vec<CallPart>) {
        parts.push(CallPart {
            index: self.count,
            name: Some(name.into()),
            arguments: arguments.into(),
        });
        self.argument.0 = name.into();
        self.count += 1;
    }

    /// Parses as much of `text`, which follows the opener, as is unambiguous, and returns the rest.
    pub fn read<'a>(
        &mut self,
        mut text: &'a str,
        is_last: bool,
        parts: &mut Vec<CallPart>,
    ) -> &'a str {
        while let Some(rest) = self.advance(text, is_last, parts) {
            text = rest;
        }
        text
    }

    fn advance<'a>(
        &mut self,
        text: &'a str,
        is_last: bool,
        parts: &mut Vec<CallPart>,
    ) -> Option<&'a str> {
        let format = self.format;
        let (rest, arguments, next) = match (self.state, &format.tags) {
            (State::Before(lead), _) => {
                let rest =
                    text.strip_prefix(lead).or_else(|| text.strip_prefix(&format.short_between()?));
                (rest?, String::new(), State::Name)
            }
            (State::Name, tags) => {
                let (name, rest) = text.split_once(format.after_name)?;
                self.begin_call(name, "", parts);
                let json = State::Json { depth: 0, in_string: false, is_escaped: false };
                (
                    rest,
                    String::new(),
                    if tags.is_some() { State::Key { is_first: true } } else { json },
                )
            }
            (State::Key { is_first }, Some(tags)) => self.key(text, tags, is_first)?,
            (State::Value { is_text }, Some(tags)) => value(text, tags, is_text, is_last)?,
            (State::Undecided, Some(tags)) => {
                undecided(text, tags, self.readings.get(&self.argument)?, is_last)?
            }
            (State::AfterArguments, _) => (
                text.strip_prefix(format.after_arguments)?,
                String::new(),
                State::Before(format.between?),
            ),
            (state, _) => json(text, state)?,
        };
        self.state = next;
        if !arguments.is_empty() {
            CallPart { index: self.count - 1, name: None, arguments }.join(parts);
        }
        Some(rest)
    }

    fn key<'a>(&mut self, text: &'a str, tags: &ArgumentTags, is_first: bool) -> Option<Step<'a>> {
        if text.starts_with(self.format.after_arguments) {
            return Some((text, if is_first { "{}" } else { "}" }.into(), State::AfterArguments));
        }
        let text = text.strip_prefix(tags.before_key)?;
        let split = |(before, is_text)| Some((text.split_once(before)?, is_text));
        let splits =
            [(tags.before_text, true), (tags.before_json, false)].into_iter().filter_map(split);
        let ((key, rest), is_text) = splits.min_by_key(|((key, _), _)| key.len())?;
        self.argument.1 = Some(key.into());
        if !self.readings.contains_key(&self.argument) {
            self.argument.1 = None;
        }
        let may_be_string = |reading: &&Reading| is_text && reading.types.has(Types::STRING);
        let (quote, next) = match self.readings.get(&self.argument).filter(may_be_string) {
            Some(reading) if reading.types != Types::STRING && !tags.name_the_type() => {
                ("", State::Undecided)
            }
            Some(_) => ("\"", State::Value { is_text: true }),
            None => ("", State::Value { is_text: false }),
        };
        let before = if is_first { "{" } else { ", " };
        Some((rest, format!("{before}{}: {quote}", Value::from(key)), next))
    }
}

/// The remaining text, the new argument text, and the next state.
type Step<'a> = (&'a str, String, State);

fn undecided<'a>(
    text: &'a str,
    tags: &ArgumentTags,
    reading: &Reading,
    is_last: bool,
) -> Option<Step<'a>> {
    let has_bracket = reading.begins_with_bracket(text);
    if has_bracket && reading.brackets_begin_json {
        return Some((text, String::new(), State::Value { is_text: false }));
    }
    let as_string = (text, "\"".into(), State::Value { is_text: true });
    let Some((value, rest)) = text.split_once(tags.end) else {
        let may_be_scalar = text.len() < MAX_SCALAR_BYTES + tags.padding.len() + tags.end.len();
        return (is_last || !(has_bracket || may_be_scalar)).then_some(as_string);
    };
    match reading.as_json(value.strip_suffix(tags.padding).unwrap_or(value)) {
        Some(json) => Some((rest.strip_prefix('\n')?, json.into(), State::Key { is_first: false })),
        None => Some(as_string),
    }
}

fn value<'a>(text: &'a str, tags: &ArgumentTags, is_text: bool, is_last: bool) -> Option<Step<'a>> {
    let escaped = |text: &str| {
        let quoted = Value::from(text).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    };
    // The closing tag may also occur inside a string of a JSON value.
    let is_end = |&(at, _): &(usize, &str)| {
        is_text || serde_json::from_str::<serde::de::IgnoredAny>(&text[..at]).is_ok()
    };
    let Some((at, _)) = text.match_indices(tags.end).find(is_end) else {
        let uncertain = if is_last { 0 } else { tags.padding.len() + tags.end.len() };
        let (certain, rest) = text.split_at(boundary(text, text.len().saturating_sub(uncertain)));
        let gained = if is_text { escaped(certain) } else { certain.into() };
        return ((is_text || is_last) && !certain.is_empty()).then_some((
            rest,
            gained,
            State::Value { is_text },
        ));
    };
    let rest = &text[at + tags.end.len()..];
    let rest = rest.strip_prefix('\n').or(is_last.then_some(rest))?;
    let value = text[..at].strip_suffix(tags.padding).unwrap_or(&text[..at]);
    Some((
        rest,
        if is_text { escaped(value) + "\"" } else { value.into() },
        State::Key { is_first: false },
    ))
}

/// Scans to the end of a JSON object, or to the end of the text.
fn json(text: &str, state: State) -> Option<Step<'_>> {
    let State::Json { mut depth, mut in_string, mut is_escaped } = state else { return None };
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            b'{' if !in_string => depth += 1,
            b'}' if !in_string && depth <= 1 => {
                return Some((&text[at + 1..], text[..=at].into(), State::AfterArguments));
            }
            b'}' if !in_string => depth -= 1,
            _ => {}
        }
    }
    (!text.is_empty()).then(|| ("", text.into(), State::Json { depth, in_string, is_escaped }))
}
