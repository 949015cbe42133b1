//! Takes calls apart as they are written. The grammar has vouched for their form.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::tagged::{self, Written};
use super::{ArgumentTags, CallFormat};
use crate::text::boundary;
use crate::text::chat::Tool;

/// What a call has gained.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CallPart {
    pub index: usize,
    /// Only a call's first part has this.
    pub name: Option<String>,
    /// The parts join to a JSON object.
    pub arguments: String,
}

impl CallPart {
    /// Adds it to `parts`, as a part of the last if that is of the same call.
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
    /// Each argument that is written as plain text, by its tool's name and its key, and whether it may be null.
    texts: Arc<HashMap<(String, String), bool>>,
    place: Place,
    /// How many calls have begun, and the name of the last.
    count: usize,
    name: String,
}

#[derive(Clone, Copy)]
enum Place {
    /// A name follows this text. If another text comes, the calls are over.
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
    /// A value that is either null or text begins here.
    Nullable,
    AfterArguments,
}

impl CallReader {
    pub fn new(format: &'static CallFormat, tools: &[Tool]) -> Self {
        let texts = tools.iter().filter(|_| format.tags.is_some()).flat_map(|tool| {
            tagged::parameters(tool).into_iter().filter_map(|parameter| match parameter.value {
                Written::Text { is_nullable, .. } => {
                    Some(((tool.name.clone(), parameter.key), is_nullable))
                }
                Written::Json(_) => None,
            })
        });
        let place = Place::Before(format.before_name);
        Self { format, texts: Arc::new(texts.collect()), place, count: 0, name: String::new() }
    }

    pub fn format(&self) -> &'static CallFormat {
        self.format
    }

    pub fn has_calls(&self) -> bool {
        self.count > 0
    }

    /// Reads what is certain of `text`, which follows the opener, and gives the rest.
    pub fn read<'a>(&mut self, mut text: &'a str, parts: &mut Vec<CallPart>) -> &'a str {
        while let Some(rest) = self.advance(text, parts) {
            text = rest;
        }
        text
    }

    fn advance<'a>(&mut self, text: &'a str, parts: &mut Vec<CallPart>) -> Option<&'a str> {
        let format = self.format;
        let (rest, arguments, next) = match (self.place, &format.tags) {
            (Place::Before(lead), _) => (text.strip_prefix(lead)?, String::new(), Place::Name),
            (Place::Name, tags) => {
                let (name, rest) = text.split_once(format.after_name)?;
                self.name = name.into();
                parts.push(CallPart {
                    index: self.count,
                    name: Some(name.into()),
                    arguments: String::new(),
                });
                self.count += 1;
                let json = Place::Json { depth: 0, in_string: false, is_escaped: false };
                (
                    rest,
                    String::new(),
                    if tags.is_some() { Place::Key { is_first: true } } else { json },
                )
            }
            (Place::Key { is_first }, Some(tags)) => self.key(text, tags, is_first)?,
            (Place::Value { is_text }, Some(tags)) => value(text, tags, is_text)?,
            (Place::Nullable, Some(tags)) => nullable(text, tags)?,
            (Place::AfterArguments, _) => (
                text.strip_prefix(format.after_arguments)?,
                String::new(),
                Place::Before(format.between?),
            ),
            (place, _) => json(text, place)?,
        };
        self.place = next;
        if !arguments.is_empty() {
            CallPart { index: self.count - 1, name: None, arguments }.join(parts);
        }
        Some(rest)
    }

    fn key<'a>(&self, text: &'a str, tags: &ArgumentTags, is_first: bool) -> Option<Step<'a>> {
        if text.starts_with(self.format.after_arguments) {
            return Some((text, if is_first { "{}" } else { "}" }.into(), Place::AfterArguments));
        }
        let text = text.strip_prefix(tags.before_key)?;
        let splits = [tags.before_text, tags.before_json].map(|before| text.split_once(before));
        let (key, rest) = splits.into_iter().flatten().min_by_key(|(key, _)| key.len())?;
        let (quote, next) = match self.texts.get(&(self.name.clone(), key.into())) {
            Some(true) => ("", Place::Nullable),
            Some(false) => ("\"", Place::Value { is_text: true }),
            None => ("", Place::Value { is_text: false }),
        };
        let before = if is_first { "{" } else { ", " };
        Some((rest, format!("{before}{}: {quote}", Value::from(key)), next))
    }
}

/// The text that is left, what the arguments have gained, and the place that has been reached.
type Step<'a> = (&'a str, String, Place);

fn nullable<'a>(text: &'a str, tags: &ArgumentTags) -> Option<Step<'a>> {
    let nulls = tagged::NULLS.map(|null| format!("{null}{}{}\n", tags.padding, tags.end));
    match nulls.iter().find_map(|null| text.strip_prefix(null)) {
        Some(rest) => Some((rest, "null".into(), Place::Key { is_first: false })),
        None if nulls.iter().any(|null| null.starts_with(text)) => None,
        None => Some((text, "\"".into(), Place::Value { is_text: true })),
    }
}

fn value<'a>(text: &'a str, tags: &ArgumentTags, is_text: bool) -> Option<Step<'a>> {
    let escaped = |text: &str| {
        let quoted = Value::from(text).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    };
    // The tag may also stand in a string within a JSON value.
    let is_end = |&(at, _): &(usize, &str)| {
        is_text || serde_json::from_str::<serde::de::IgnoredAny>(&text[..at]).is_ok()
    };
    let Some((at, _)) = text.match_indices(tags.end).find(is_end) else {
        let certain =
            boundary(text, text.len().saturating_sub(tags.padding.len() + tags.end.len()));
        return (is_text && certain > 0)
            .then(|| (&text[certain..], escaped(&text[..certain]), Place::Value { is_text }));
    };
    let rest = text[at + tags.end.len()..].strip_prefix('\n')?;
    let value = text[..at].strip_suffix(tags.padding).unwrap_or(&text[..at]);
    Some((
        rest,
        if is_text { escaped(value) + "\"" } else { value.into() },
        Place::Key { is_first: false },
    ))
}

/// Goes to the end of an object, or of the text.
fn json(text: &str, place: Place) -> Option<Step<'_>> {
    let Place::Json { mut depth, mut in_string, mut is_escaped } = place else { return None };
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            b'{' if !in_string => depth += 1,
            b'}' if !in_string && depth <= 1 => {
                return Some((&text[at + 1..], text[..=at].into(), Place::AfterArguments));
            }
            b'}' if !in_string => depth -= 1,
            _ => {}
        }
    }
    (!text.is_empty()).then(|| ("", text.into(), Place::Json { depth, in_string, is_escaped }))
}
