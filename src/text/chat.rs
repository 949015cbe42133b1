//! A conversation becomes a prompt, through the model's own Jinja template.

use minijinja::{Environment, ErrorKind, context};
use serde_json::Value;

use super::Tokenizer;
use super::load::configured_token;
use crate::generation::{Error, QUOTING};

const NAME: &str = "chat";

#[derive(Clone, Debug)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
}

/// The template, or why there is none. A model without one still serves completions.
pub struct ChatTemplate(Result<Environment<'static>, String>);

impl ChatTemplate {
    /// `file` is `chat_template.jinja`, which outranks the template in `tokenizer_config.json`.
    pub fn new(file: Option<String>, config: &Value) -> Self {
        let configured = match &config["chat_template"] {
            Value::Array(named) => named
                .iter()
                .find(|entry| entry["name"] == "default")
                .and_then(|entry| entry["template"].as_str()),
            other => other.as_str(),
        };
        Self(match file.as_deref().or(configured) {
            Some(source) => compile(source, config)
                .map_err(|error| format!("the model's chat template cannot be read: {error}")),
            None => Err("the model has no chat template; use /v1/completions".into()),
        })
    }

    pub fn source(&self) -> Option<String> {
        Some(self.0.as_ref().ok()?.get_template(NAME).ok()?.source().into())
    }

    /// Only the template's own markers become tokens: those in a message stay text.
    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        salt: &[u8],
    ) -> Result<Vec<u32>, Error> {
        let environment = self.0.as_ref().map_err(|why| Error::invalid("messages", why))?;
        let messages: Vec<_> = messages
            .iter()
            .map(
                |Message { role, content }| context! { role, content => tokenizer.escape(content) },
            )
            .collect();
        let text = environment
            .get_template(NAME)
            .and_then(|chat| chat.render(context! { messages, add_generation_prompt => true }))
            .map_err(|error| {
                Error::invalid(
                    "messages",
                    format!("the model's chat template refused{QUOTING}{error}"),
                )
            })?;
        tokenizer.encode(&text, salt)
    }
}

/// With the settings and names that `transformers` gives a template.
fn compile(source: &str, config: &Value) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    for name in ["bos_token", "eos_token", "unk_token", "pad_token"] {
        environment.add_global(name, configured_token(config, name).unwrap_or_default());
    }
    environment.add_template_owned(NAME, source.to_owned())?;
    Ok(environment)
}
