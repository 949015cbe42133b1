//! Rewrites a chat whose structure a template would reject, or from which it would drop text.
//!
//! Each repair comes with sample chats that have the problem. A template needs the repair if it
//! cannot render one of those samples with all its text.

use std::mem::take;

use serde_json::{Map, Value, json};

use super::{Call, Chat, Ending, Message, Tool};

/// The text of the turns that are inserted only to keep the roles alternating.
const ASSISTANT_FILLER: &str = "Understood.";
const USER_FILLER: &str = "Continue.";

pub struct Repair {
    /// Each sample is a space-separated list of message names, as [`sample`] takes it.
    pub samples: &'static [&'static str],
    pub apply: fn(&mut Chat),
}

/// The repairs are applied in this order, since one may leave a structure that a later one repairs.
pub static REPAIRS: [Repair; 11] = [
    Repair { samples: &["user empty user"], apply: drop_empty_turns },
    Repair { samples: &["system system user"], apply: join_leading_system_messages },
    Repair { samples: &["system user assistant system user"], apply: later_system_to_user },
    Repair { samples: &["user call result"], apply: calls_to_text },
    Repair { samples: &["user assistant result"], apply: stray_results_to_text },
    Repair { samples: &["user malformed result"], apply: wrap_malformed_arguments },
    Repair { samples: &["user calls result result"], apply: one_call_a_turn },
    Repair { samples: &["user text+call result assistant user"], apply: text_before_calls },
    Repair { samples: &["system", "assistant user", "call result user"], apply: begin_with_user },
    Repair { samples: &["system user", "system user assistant"], apply: system_to_user },
    Repair { samples: &["user user", "user assistant assistant user"], apply: alternate_roles },
];

pub fn sample(names: &str) -> Vec<Message> {
    let call = |arguments: Value| Call { id: None, name: "tool".into(), arguments };
    let calling = |text, calls| Message { calls, ..Message::new("assistant", text) };
    let plain = || call(json!({"key": "value"}));
    let message = |name| match name {
        "system" => Message::new("system", "Text"),
        "user" => Message::new("user", "Text"),
        "assistant" => Message::new("assistant", "Text"),
        "empty" => Message::new("assistant", ""),
        "result" => Message::new("tool", "Text"),
        "call" => calling("", vec![plain()]),
        "calls" => calling("", vec![plain(), plain()]),
        "text+call" => calling("Text", vec![plain()]),
        "malformed" => calling("", vec![call("{".into())]),
        _ => unreachable!("{name} is not the name of a sample message"),
    };
    names.split(' ').map(message).collect()
}

/// Fills in the fields of a tool that are optional in OpenAI's API, but that some templates
/// require.
pub fn complete_tool(Tool { function, .. }: &mut Tool) {
    function.entry("description").or_insert("".into());
    let schema = function.entry("parameters").or_insert(json!({"type": "object"}));
    if let Value::Object(schema) = schema {
        schema.entry("properties").or_insert(json!({}));
    }
}

fn drop_empty_turns(chat: &mut Chat) {
    let continued = chat.messages.pop_if(|_| chat.ending == Ending::Continued);
    let is_empty = |each: &Message| each.calls.is_empty() && each.content.is_empty();
    chat.messages.retain(|each| each.role != "assistant" || !is_empty(each));
    chat.messages.extend(continued);
}

fn join_leading_system_messages(chat: &mut Chat) {
    let count = chat.messages.iter().take_while(|each| each.role == "system").count();
    let rest = chat.messages.split_off(count);
    chat.messages.dedup_by(|next, first| {
        join(first, next);
        true
    });
    chat.messages.extend(rest);
}

/// The text is not moved to the start, so the earlier turns still hit the prefix cache.
fn later_system_to_user(chat: &mut Chat) {
    let later = chat.messages.iter_mut().skip_while(|each| each.role == "system");
    later.filter(|each| each.role == "system").for_each(|each| each.role = "user");
}

fn calls_to_text(chat: &mut Chat) {
    for message in &mut chat.messages {
        for Call { name, arguments, .. } in take(&mut message.calls) {
            let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), Into::into);
            add_paragraph(&mut message.content, &format!("Call of {name}: {arguments}"));
        }
        if message.role == "tool" {
            result_to_text(message);
        }
    }
}

/// A client that shortens its history may keep a result and drop its call.
fn stray_results_to_text(chat: &mut Chat) {
    let mut follows_call = false;
    for message in &mut chat.messages {
        if message.role != "tool" {
            follows_call = !message.calls.is_empty();
        } else if !follows_call {
            result_to_text(message);
        }
    }
}

fn result_to_text(result: &mut Message) {
    let tool = result.name.as_deref().unwrap_or("the tool");
    *result = Message::new("user", format!("Result of {tool}:\n{}", result.content));
}

fn wrap_malformed_arguments(chat: &mut Chat) {
    let calls = chat.messages.iter_mut().flat_map(|message| &mut message.calls);
    for call in calls.filter(|call| !call.arguments.is_object()) {
        call.arguments = Map::from_iter([("invalid_json".into(), call.arguments.take())]).into();
    }
}

/// Gives each call its own turn, followed by the result with its id, or else by the first result
/// that matches no call.
fn one_call_a_turn(chat: &mut Chat) {
    let mut messages = take(&mut chat.messages).into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.calls.len() < 2 {
            chat.messages.push(message);
            continue;
        }
        let calls = take(&mut message.calls);
        let mut results =
            Vec::from_iter(std::iter::from_fn(|| messages.next_if(|next| next.role == "tool")));
        let mut take_result = |id: &Option<String>| {
            let at = results.iter().position(|result| result.call_id == *id)?;
            Some(results.remove(at))
        };
        let named = Vec::from_iter(calls.iter().map(|call| take_result(&call.id)));
        let (mut others, mut first) = (results.into_iter(), Some(message));
        for (call, result) in calls.into_iter().zip(named) {
            let turn = first.take().unwrap_or_else(|| Message::new("assistant", ""));
            chat.messages.push(Message { calls: vec![call], ..turn });
            chat.messages.extend(result.or_else(|| others.next()));
        }
        chat.messages.extend(others);
    }
}

fn text_before_calls(chat: &mut Chat) {
    for mut message in take(&mut chat.messages) {
        if !message.calls.is_empty() && !message.content.is_empty() {
            let text = take(&mut message.content);
            chat.messages
                .extend((!text.trim().is_empty()).then(|| Message::new("assistant", text)));
        }
        chat.messages.push(message);
    }
}

fn begin_with_user(chat: &mut Chat) {
    let at = chat.messages.iter().take_while(|each| each.role == "system").count();
    if chat.messages.get(at).is_none_or(|first| first.role != "user") {
        chat.messages.insert(at, Message::new("user", USER_FILLER));
    }
}

/// Moves the system messages to the start of the first user turn.
fn system_to_user(chat: &mut Chat) {
    join_leading_system_messages(chat);
    later_system_to_user(chat);
    match &mut chat.messages[..] {
        [first, next, ..] if (first.role, next.role) == ("system", "user") => {
            first.role = "user";
            join(first, next);
            chat.messages.remove(1);
        }
        [first, ..] if first.role == "system" => first.role = "user",
        _ => {}
    }
}

/// Joins adjacent turns of the same role. Templates that require alternation do not count tool
/// calls and results, so a filler turn is inserted where only those separate two turns of one role.
fn alternate_roles(chat: &mut Chat) {
    let is_turn =
        |each: &Message| matches!(each.role, "user" | "assistant") && each.calls.is_empty();
    // The role of the last turn, and the index after it.
    let mut last = None;
    for message in take(&mut chat.messages) {
        let (role, counts) = (message.role, is_turn(&message));
        match last.filter(|&(earlier, _)| counts && earlier == role) {
            Some((_, end)) if end == chat.messages.len() => {
                join(&mut chat.messages[end - 1], &message);
                continue;
            }
            Some(("user", _)) => chat.messages.push(Message::new("assistant", ASSISTANT_FILLER)),
            Some((_, end)) => chat.messages.insert(end, Message::new("user", USER_FILLER)),
            None => {}
        }
        chat.messages.push(message);
        if counts {
            last = Some((role, chat.messages.len()));
        }
    }
}

fn join(first: &mut Message, next: &Message) {
    add_paragraph(&mut first.content, &next.content);
    if let Some(thoughts) = &next.reasoning {
        add_paragraph(first.reasoning.get_or_insert_default(), thoughts);
    }
}

fn add_paragraph(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}
