//! Builds the Lark grammar for a reply's tool calls, starting after the opener.

use std::collections::HashSet;

use wingbeat_core::Error;

use super::arguments::{Arguments, Steps, Types};
use super::lark::Lark;
use super::values::{Enforcement, Values};
use super::{CallFormat, bare, tagged};
use crate::chat::{Calling, Chat, Tool};
use crate::grammar::{json_rule, quoted};

/// Defines the rules `calls`, `named_calls` (which starts at the first tool name) and `bare_calls`.
/// For the tools named in `types_only`, only the arguments' names and types are enforced.
pub fn call_rules(
    format: &CallFormat,
    chat: &Chat,
    types_only: &HashSet<String>,
) -> Result<String, Error> {
    let (mut lark, steps) = (Lark::default(), Steps::default());
    let (mut calls, mut bare_calls) = (Vec::new(), Vec::new());
    for tool in callable(chat) {
        let enforcement = match tool.is_strict() {
            true => Enforcement::Strict,
            false if types_only.contains(&tool.name) => Enforcement::TypesOnly,
            false => Enforcement::Lenient,
        };
        let arguments = Arguments::of(tool, &steps);
        let mut values = Values::new(&mut lark, &arguments, enforcement);
        let rule = match &format.tags {
            Some(tags) => tagged::rule(&mut values, tags)?,
            None if tool.is_strict() => {
                values.lark.rule(json_rule(arguments.root.clone(), false))?
            }
            None => values.rule(&[&arguments.root], Types::OBJECT)?.unwrap_or(quoted("{}")),
        };
        calls.push(format!("{} {rule}", quoted(&format!("{}{}", tool.name, format.after_name))));
        if format.has_bare_calls && tool.is_strict() {
            bare_calls.push(bare::rule(&mut lark, &tool.name, &rule)?);
        }
    }
    let is_single = chat.has_one_call || matches!(chat.calling, Calling::Named(_));
    let between = format.between.filter(|_| !is_single);
    let leads =
        between.map(quoted).into_iter().chain(format.short_between().as_deref().map(quoted));
    let more = match between {
        Some(_) => format!("(({}) call)*", Vec::from_iter(leads).join(" | ")),
        None => String::new(),
    };
    // Allow a final line feed, so that writing one does not force the model into another call.
    let line_end =
        if between.is_some_and(|between| between.starts_with('\n')) { r#""\n"?"# } else { "" };
    lark.define("calls", &format!("{} named_calls", quoted(format.before_name)))?;
    lark.define("named_calls", &format!("call {more} {} {line_end}", quoted(format.closer)))?;
    lark.define("call", &format!("({}) {}", calls.join(" | "), quoted(format.after_arguments)))?;
    let bare_calls =
        if bare_calls.is_empty() { quoted("") } else { format!("({})*", bare_calls.join(" | ")) };
    lark.define("bare_calls", &bare_calls)?;
    Ok(lark.text)
}

/// The tools that a reply may call.
pub fn callable(chat: &Chat) -> impl Iterator<Item = &Tool> {
    chat.tools
        .iter()
        .filter(|tool| !matches!(&chat.calling, Calling::Named(name) if *name != tool.name))
}
