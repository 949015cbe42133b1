//! A conversation becomes a prompt, through the model's own Jinja template.

mod conversation;
mod jinja;
mod python;

use serde_json::{Map, Value, json};

pub use conversation::{Call, Calling, Chat, Ending, Message, Tool};

use super::Tokenizer;
use super::reply::{ReplyForm, Thinking};
use super::tools::{self, CallFormat};
use crate::generation::{Error, QUOTING};
use jinja::Template;

/// This follows a message that is to go on, and the prompt is cut where it is found.
const CONTINUES: &str = "\u{f0001}continues\u{f0001}";

/// The template, or why there is none. A model without one still serves completions.
pub struct ChatTemplate(Result<Templates, String>);

struct Templates {
    usual: Template,
    /// A few models have another for chats with tools.
    for_tools: Option<Template>,
    thinking: Option<&'static Thinking>,
    /// How the template writes a call.
    calls: Option<&'static CallFormat>,
    lists_tools: bool,
}

/// A chat as text, in which only the template's own tags become their tokens.
pub struct Rendered {
    pub text: String,
    pub reply: ReplyForm,
}

impl ChatTemplate {
    /// `file` is `chat_template.jinja`, which outranks the template in `tokenizer_config.json`.
    pub fn new(file: Option<String>, config: &Value) -> Self {
        let named = |name: &str| {
            let entries = config["chat_template"].as_array()?;
            entries.iter().find(|entry| entry["name"] == name)?["template"].as_str()
        };
        let for_tools = named("tool_use").filter(|_| file.is_none());
        Self(match file.as_deref().or(named("default")).or(config["chat_template"].as_str()) {
            Some(source) => Templates::new(source, for_tools, config)
                .map_err(|error| format!("the model's chat template cannot be read: {error}")),
            None => Err(NO_TEMPLATE.into()),
        })
    }

    pub fn source(&self) -> Option<&str> {
        Some(&self.0.as_ref().ok()?.usual.source)
    }

    /// Why even the simplest chat would fail, although the model has a template.
    pub fn fault(&self) -> Option<String> {
        match &self.0 {
            Err(why) => (why != NO_TEMPLATE).then(|| why.clone()),
            Ok(templates) => {
                let greeting = Chat::of([Message::new("user", "Hello")]);
                let error = templates.render(&greeting, &|text, _| text.into()).err()?;
                Some(format!("the model's chat template cannot be rendered: {error}"))
            }
        }
    }

    /// The family whose form the model's calls of tools have.
    pub fn call_family(&self) -> Option<&'static str> {
        Some(self.0.as_ref().ok()?.calls?.family)
    }

    pub fn thinks(&self) -> bool {
        self.0.as_ref().is_ok_and(|templates| templates.thinking.is_some())
    }

    pub fn render(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Rendered, Error> {
        let templates = self.0.as_ref().map_err(|why| Error::invalid("messages", why))?;
        let calls = (!chat.tools.is_empty()).then(|| templates.call_format()).transpose()?;
        let escape = |text: &str, spared: &[&str]| match OWN_WORDS.contains(&text) {
            true => text.into(),
            false => tokenizer.escape_tags(text, spared).into(),
        };
        let text = templates.render(chat, &escape).map_err(|error| {
            Error::invalid(
                "messages",
                format!(
                    "the model's chat template refused{QUOTING}{}",
                    Tokenizer::unescape(&error.to_string())
                ),
            )
        })?;
        let begun = chat.messages.last().filter(|_| chat.ending == Ending::Continued);
        let reply =
            ReplyForm::new(templates.thinking, calls, &text, begun.map(|last| &*last.content));
        Ok(Rendered { text, reply })
    }

    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        chat: &Chat,
        salt: &[u8],
    ) -> Result<Vec<u32>, Error> {
        tokenizer.encode(&self.render(tokenizer, chat)?.text, salt)
    }
}

/// Templates compare with these, so they stay as they are even if a tag has the same name.
const OWN_WORDS: [&str; 5] = ["system", "user", "assistant", "tool", "function"];

const NO_TEMPLATE: &str = "the model has no chat template; use /v1/completions";

/// Keeps a user's text from being read as tags, other than the ones given.
type Escape<'a> = &'a dyn Fn(&str, &[&str]) -> String;

impl Templates {
    fn new(
        source: &str,
        for_tools: Option<&str>,
        config: &Value,
    ) -> Result<Self, minijinja::Error> {
        let mut templates = Self {
            usual: Template::new(source, config)?,
            for_tools: for_tools.and_then(|source| Template::new(source, config).ok()),
            thinking: Thinking::of_template(source),
            calls: None,
            lists_tools: true,
        };
        let sample =
            templates.render(&chat_with_call(), &|text, _| text.into()).unwrap_or_default();
        templates.calls = tools::format_of(&sample, CALLED);
        templates.lists_tools = sample.contains(LISTED);
        Ok(templates)
    }

    fn call_format(&self) -> Result<&'static CallFormat, Error> {
        self.calls.ok_or_else(|| {
            let problem = match self.lists_tools {
                true => "the model's chat template writes calls in a form that Wingbeat cannot read",
                false => "the model's chat template has no place for tools; serve a model that was trained on them",
            };
            Error::invalid("tools", problem)
        })
    }

    fn render(&self, chat: &Chat, escape: Escape) -> Result<String, minijinja::Error> {
        let template = self.for_tools.as_ref().filter(|_| !chat.tools.is_empty());
        let tool =
            |tool: &Tool| escaped(json!({"type": "function", "function": tool.function}), escape);
        let mut tools: Vec<Value> = chat.tools.iter().map(tool).collect();
        // OpenAI's API lets a tool go without what gpt-oss's template cannot do without.
        for tool in tools.iter_mut().filter(|_| self.thinking.is_some_and(Thinking::has_channels)) {
            tool["function"]["description"] =
                tool["function"]["description"].as_str().unwrap_or_default().into();
        }
        let mut messages: Vec<Value> =
            chat.messages.iter().map(|each| self.message(each, escape)).collect();
        if let Some(format) = self.calls.filter(|_| !self.lists_tools && !tools.is_empty()) {
            if messages.first().is_none_or(|first| first["role"] != "system") {
                messages.insert(0, json!({"role": "system", "content": ""}));
            }
            append(&mut messages[0], &format.instructions(&tools));
        }
        if let (Ending::Continued, Some(last)) = (chat.ending, messages.last_mut()) {
            append(last, &format!("{CONTINUES} "));
        }

        let given = chat
            .variables
            .iter()
            .map(|(name, value)| (name.clone(), escaped(value.clone(), escape)));
        let mut variables: Map<String, Value> = given.collect();
        variables.entry("documents").or_insert(Value::Null);
        variables.insert("messages".into(), messages.into());
        variables.insert("tools".into(), (!tools.is_empty()).then_some(tools).into());
        variables.insert("add_generation_prompt".into(), (chat.ending == Ending::NewTurn).into());
        let text = template.unwrap_or(&self.usual).render(&variables)?;
        if chat.ending != Ending::Continued {
            return Ok(text);
        }
        // If the template took away the space after the mark, it trims messages.
        match text.rsplit_once(CONTINUES) {
            Some((before, after)) if after.starts_with(' ') => Ok(before.into()),
            Some((before, _)) => Ok(before.trim_end().into()),
            None => Err(jinja::failure("it leaves out the message that is to be continued")),
        }
    }

    fn message(&self, message: &Message, escape: Escape) -> Value {
        let has_short_ids = self.calls.is_some_and(|format| format.has_short_ids);
        let mut value = escaped(message.details(has_short_ids), escape);
        let thinking = self.thinking.filter(|_| message.role == "assistant");
        let spared = match thinking {
            // gpt-oss's template has its own name for thoughts, and refuses them beside content.
            Some(tags) if tags.has_channels() => {
                if message.content.is_empty() && message.reasoning.is_some() {
                    value["thinking"] = value["reasoning_content"].clone();
                }
                Vec::new()
            }
            // The others look for the model's own earlier thoughts, to leave them out.
            Some(tags) => vec![tags.open, tags.close],
            None => Vec::new(),
        };
        let content = escape(&message.content, &spared);
        value.as_object_mut().expect("it is an object").shift_insert(
            1,
            "content".into(),
            content.into(),
        );
        value
    }
}

fn append(message: &mut Value, text: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.push_str(text);
    }
}

fn escaped(value: Value, escape: Escape) -> Value {
    match value {
        Value::String(text) => escape(&text, &[]).into(),
        Value::Array(items) => items.into_iter().map(|item| escaped(item, escape)).collect(),
        Value::Object(map) => {
            map.into_iter().map(|(key, item)| (escape(&key, &[]), escaped(item, escape))).collect()
        }
        other => other,
    }
}

const LISTED: &str = "listed_tool";
const CALLED: &str = "called_tool";

/// What a template makes of this shows whether it lists tools, and how it writes a call.
fn chat_with_call() -> Chat {
    let object = |value: Value| value.as_object().cloned().unwrap_or_default();
    let properties = json!({"key": {"type": "string", "description": "A key."}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["key"]});
    let function = json!({"name": LISTED, "description": "A tool.", "parameters": parameters});
    let id = Some("a1b2c3d4e".to_owned());
    let call =
        Call { id: id.clone(), name: CALLED.into(), arguments: object(json!({"key": "value"})) };
    Chat {
        tools: vec![Tool { name: LISTED.into(), function: object(function) }],
        ..Chat::of([
            Message::new("user", "Hello"),
            Message { calls: vec![call], ..Message::new("assistant", "") },
            Message { call_id: id, ..Message::new("tool", "Done") },
        ])
    }
}
