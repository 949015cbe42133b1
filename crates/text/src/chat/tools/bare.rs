//! Tool calls written as plain JSON at the start of a reply, with or without a code fence, as
//! Qwen2.5-Coder writes them.
//!
//! Such text could also be an ordinary answer, so it is held back until it forms a complete call of
//! a listed tool. Models indent it freely, so the grammar constrains it only if the tool is strict.

use std::collections::HashMap;
use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::Deserializer;
use wingbeat_core::Error;

use super::lark::Lark;
use super::rules::callable;
use crate::chat::Chat;
use crate::grammar::quoted;

const FENCE: &str = "```";
const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];

/// A grammar expression for a call of the tool `name`. It matches every way of starting a call that
/// [`BareReader`] accepts.
pub fn rule(lark: &mut Lark, name: &str, arguments: &str) -> Result<String, Error> {
    let [before, after] = [r#"/~(```[a-z]*~){0,2}\{~"name"~:~"/"#, r#"/"~,~"arguments"~:/"#]
        .map(|regex| regex.replace('~', r"[ \t\r\n]*"));
    let head = lark.lazy_rule(format!("{before} {} {after}", quoted(name)))?;
    Ok(format!(r#"{head} " "? {arguments} /[ \t\r\n]{{0,16}}\}}/"#))
}

/// Why no call was read.
#[derive(PartialEq)]
pub enum NotRead {
    /// More text may still complete a call.
    Unfinished,
    NoCall,
}

#[derive(Clone)]
pub struct BareReader {
    /// Whether each tool is strict, by its name.
    tools: Arc<HashMap<String, bool>>,
    has_one_call: bool,
    has_read: bool,
    is_fenced: bool,
    /// Whether the grammar still constrains the calls. It stops after the first call of a tool that
    /// is not strict.
    is_constrained: bool,
}

impl BareReader {
    pub fn new(chat: &Chat) -> Self {
        let tools =
            Arc::new(callable(chat).map(|tool| (tool.name.clone(), tool.is_strict())).collect());
        let has_one_call = chat.has_one_call;
        Self { tools, has_one_call, has_read: false, is_fenced: false, is_constrained: true }
    }

    /// Reads the next call and returns its name and arguments. It advances `text` past what it has
    /// read.
    pub fn next<'a>(&mut self, text: &mut &'a str) -> Result<(&'a str, &'a str), NotRead> {
        if self.has_read {
            *text = text.trim_start_matches(SPACE);
        }
        if self.is_fenced {
            match after(text, FENCE) {
                Ok(rest) => (*text, self.is_fenced) = (rest.trim_start_matches(SPACE), false),
                Err(NotRead::Unfinished) => return Err(NotRead::Unfinished),
                Err(NotRead::NoCall) => {}
            }
        }
        if self.has_read && self.has_one_call && !text.is_empty() {
            return Err(NotRead::NoCall);
        }
        let (object, is_fenced) = match after(text, FENCE) {
            Ok(rest) => (rest.trim_start_matches(|c: char| c.is_ascii_lowercase()), true),
            Err(NotRead::Unfinished) => return Err(NotRead::Unfinished),
            Err(NotRead::NoCall) => (*text, self.is_fenced),
        };
        let rest = ["{", "\"name\"", ":", "\""].into_iter().try_fold(object, after)?;
        let Some((name, rest)) = rest.split_once('"') else {
            let is_begun = self.tools.keys().any(|name| name.starts_with(rest));
            return Err(if is_begun { NotRead::Unfinished } else { NotRead::NoCall });
        };
        let is_strict = *self.tools.get(name).ok_or(NotRead::NoCall)?;
        if is_strict && !self.is_constrained {
            return Err(NotRead::NoCall);
        }
        let rest = [",", "\"arguments\"", ":"].into_iter().try_fold(rest, after)?;
        let (arguments, rest) = split_object(rest.trim_start_matches(SPACE))?;
        *text = after(rest, "}")?;
        (self.has_read, self.is_fenced) = (true, is_fenced);
        self.is_constrained &= is_strict;
        Ok((name, arguments))
    }
}

/// The text after `expected`, which may be preceded by white space.
fn after<'a>(text: &'a str, expected: &str) -> Result<&'a str, NotRead> {
    let text = text.trim_start_matches(SPACE);
    let miss = if expected.starts_with(text) { NotRead::Unfinished } else { NotRead::NoCall };
    text.strip_prefix(expected).ok_or(miss)
}

fn split_object(text: &str) -> Result<(&str, &str), NotRead> {
    after(text, "{")?;
    let mut values = Deserializer::from_str(text).into_iter::<IgnoredAny>();
    match values.next() {
        Some(Ok(_)) => Ok(text.split_at(values.byte_offset())),
        // `serde_json` does not report a number cut off after its sign, point or exponent letter as
        // an early end of input.
        Some(Err(error)) if error.is_eof() || text.ends_with(['-', '+', '.', 'e', 'E']) => {
            Err(NotRead::Unfinished)
        }
        _ => Err(NotRead::NoCall),
    }
}
