//! A chat as its client sent it, and as a template sees it.

use std::hash::Hasher;

use serde_json::{Map, Value, json};

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub calling: Calling,
    /// Whether a reply is limited to one tool call (`parallel_tool_calls: false`).
    pub has_one_call: bool,
    /// Extra variables for the template, such as those from `chat_template_kwargs`.
    pub variables: Map<String, Value>,
    pub ending: Ending,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// In a tool result, the id of the call that it answers.
    pub call_id: Option<String>,
    pub name: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub id: Option<String>,
    pub name: String,
    /// A JSON object, or the raw text that the client sent if that was not one.
    pub arguments: Value,
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// OpenAI's complete `function` object, since templates print all of it.
    pub function: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Calling {
    #[default]
    Auto,
    Required,
    Named(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ending {
    /// The prompt ends by opening the assistant's turn (`add_generation_prompt`).
    #[default]
    NewTurn,
    /// The reply continues the last message (`continue_final_message`).
    Continued,
    /// Nothing follows the last message.
    Closed,
}

impl Chat {
    pub fn of(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { messages: messages.into_iter().collect(), ..Self::default() }
    }
}

impl Message {
    pub fn new(role: &'static str, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    /// All fields except the content, in `transformers`' format. Null fields are omitted, because
    /// templates test whether a key is present.
    pub(super) fn details(&self, has_short_ids: bool) -> Value {
        let id = |id: &Option<String>| match has_short_ids {
            true => Some(short_id(id.as_deref().unwrap_or_default())),
            false => id.clone(),
        };
        let call = |call: &Call| {
            let function = json!({"name": call.name, "arguments": call.arguments});
            present(json!({"id": id(&call.id), "type": "function", "function": function}))
        };
        present(json!({
            "role": self.role,
            "name": self.name,
            "reasoning_content": self.reasoning,
            "tool_calls": (!self.calls.is_empty()).then(|| Value::from_iter(self.calls.iter().map(call))),
            "tool_call_id": id(&self.call_id).filter(|_| self.role == "tool"),
        }))
    }
}

impl Tool {
    pub fn is_strict(&self) -> bool {
        self.function.get("strict") == Some(&Value::Bool(true))
    }
}

fn present(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|map| map.retain(|_, value| !value.is_null()));
    object
}

/// Mistral's templates accept only ids of exactly nine letters and digits.
fn short_id(id: &str) -> String {
    if id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.into();
    }
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(id.as_bytes());
    format!("{:09x}", hasher.finish() % (1 << 36))
}
