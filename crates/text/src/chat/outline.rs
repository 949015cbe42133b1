//! Checks whether a template keeps all of a chat's text. It renders a chat of the same structure
//! with a numbered placeholder for each text, since a template may trim, quote or repeat the real
//! text.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::{Call, Chat, Message, Tool};

const MARK: &str = "wingbeat_mark_";

pub struct Outline {
    pub chat: Chat,
    marks: usize,
}

impl Outline {
    /// Reasoning gets no placeholder, because templates drop earlier reasoning on purpose, to match
    /// training.
    pub fn of(chat: &Chat) -> Self {
        let mut marks = 0;
        let mut mark = || {
            marks += 1;
            format!("{MARK}{}_", marks - 1)
        };
        // One small tool stands in for all the tools, which are often most of a request's size.
        let tools = Vec::from_iter(chat.tools.first().map(|_| small_tool(&mark())));
        let message = |message: &Message| {
            let is_blank = message.content.trim().is_empty();
            let content = if is_blank { message.content.clone() } else { mark() };
            let call = |call: &Call| Call {
                id: call.id.clone(),
                name: mark(),
                arguments: match &call.arguments {
                    Value::Object(given) if given.is_empty() => Map::new().into(),
                    Value::Object(_) => json!({"key": mark()}),
                    _ => mark().into(),
                },
            };
            Message {
                content,
                calls: message.calls.iter().map(call).collect(),
                reasoning: message.reasoning.as_ref().map(|_| "Thoughts".into()),
                call_id: message.call_id.clone(),
                name: message.name.clone(),
                role: message.role,
            }
        };
        let messages = Vec::from_iter(chat.messages.iter().map(message));
        let (variables, ending) = (chat.variables.clone(), chat.ending);
        Self { chat: Chat { tools, variables, ending, ..Chat::of(messages) }, marks }
    }

    pub fn is_all_in(&self, prompt: &str) -> bool {
        let number = |rest: &str| rest.split_once('_')?.0.parse().ok();
        let found: HashSet<usize> = prompt.split(MARK).skip(1).filter_map(number).collect();
        (0..self.marks).all(|mark| found.contains(&mark))
    }
}

/// A tool with every field that a template may look for.
pub fn small_tool(name: &str) -> Tool {
    let properties = json!({"key": {"type": "string", "description": "A key."}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["key"]});
    let fields =
        [("name", name.into()), ("description", "A tool.".into()), ("parameters", parameters)];
    Tool {
        name: name.into(),
        function: fields.map(|(key, value)| (key.into(), value)).into_iter().collect(),
    }
}
