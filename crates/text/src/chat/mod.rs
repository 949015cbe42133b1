//! Renders a conversation into a prompt with the model's own Jinja template.

mod conversation;
mod jinja;
mod outline;
mod python;
mod repairs;
pub mod reply;
mod templates;
pub mod tools;

use std::borrow::Cow;

pub use conversation::{Call, Calling, Chat, Ending, Message, Tool};
use reply::ReplyForm;
use serde_json::Value;
use templates::{Listing, Templates, UNESCAPED};
use tools::CallFormat;
use wingbeat_core::{Error, QUOTING};

use crate::Tokenizer;

pub struct ChatTemplate {
    /// The templates, or the reason why there are none. A model without one still serves
    /// completions.
    templates: Result<Templates, String>,
    /// The system message for a chat that does not begin with one.
    pub(super) default_system: Option<String>,
}

/// A rendered chat. The request's text is escaped, so only the tags that the template itself wrote
/// are encoded as special tokens.
pub struct Rendered {
    pub text: String,
    pub reply: ReplyForm,
}

impl ChatTemplate {
    /// `file` is the content of `chat_template.jinja`, which takes precedence over the template in
    /// `tokenizer_config.json`.
    pub fn new(file: Option<String>, config: &Value) -> Self {
        let named = |name: &str| {
            let entries = config["chat_template"].as_array()?;
            entries.iter().find(|entry| entry["name"] == name)?["template"].as_str()
        };
        let for_tools = named("tool_use").filter(|_| file.is_none());
        let templates =
            match file.as_deref().or(named("default")).or(config["chat_template"].as_str()) {
                Some(source) => Templates::new(source, for_tools, config)
                    .map_err(|error| format!("the model's chat template cannot be read: {error}")),
                None => Err(NO_TEMPLATE.into()),
            };
        Self { templates, default_system: None }
    }

    pub fn source(&self) -> Option<&str> {
        Some(&self.templates.as_ref().ok()?.usual.source)
    }

    /// The error, if the model has a template that fails on even the simplest chat.
    pub fn fault(&self) -> Option<String> {
        match &self.templates {
            Err(why) => (why != NO_TEMPLATE).then(|| why.clone()),
            Ok(templates) => {
                let greeting = Chat::of([Message::new("user", "Hello")]);
                let error = templates.render_whole(&greeting, UNESCAPED).err()?;
                Some(format!("the model's chat template cannot be rendered: {error}"))
            }
        }
    }

    /// The name of the model family whose tool call format this template uses.
    pub fn call_family(&self) -> Option<&'static str> {
        Some(self.templates.as_ref().ok()?.calls?.family)
    }

    pub fn thinks(&self) -> bool {
        self.templates.as_ref().is_ok_and(|templates| templates.thinking.is_some())
    }

    pub fn render(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Rendered, Error> {
        let templates = self.templates.as_ref().map_err(|why| Error::invalid("messages", why))?;
        let calls = (!chat.tools.is_empty()).then(|| call_format(templates)).transpose()?;
        let escape = |text: &str, spared: &[&str]| match UNESCAPED_WORDS.contains(&text) {
            true => text.into(),
            false => tokenizer.escape_tags(text, spared).into(),
        };
        let mut chat = Cow::Borrowed(chat);
        if let Some(system) = &self.default_system
            && chat.messages.first().is_none_or(|first| first.role != "system")
        {
            chat.to_mut().messages.insert(0, Message::new("system", system));
        }
        let text = templates.render_whole(&chat, &escape).map_err(|error| {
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

/// Templates compare values with these words, so they are not escaped even if a tag has the same
/// name.
const UNESCAPED_WORDS: [&str; 5] = ["system", "user", "assistant", "tool", "function"];

const NO_TEMPLATE: &str = "the model has no chat template; use /v1/completions, or serve it with a --tokenizer that has one";

fn call_format(templates: &Templates) -> Result<&'static CallFormat, Error> {
    templates.calls.ok_or_else(|| {
        let problem = match templates.listing {
            Listing::ByTemplate => "the model's chat template writes calls in a form that Wingbeat cannot read",
            Listing::InSystemMessage => "the model's chat template has no place for tools; serve a model that was trained on them",
        };
        Error::invalid("tools", problem)
    })
}
