//! Collects a chat's messages, whose content may have parts that are not text.
//!
//! An agent sends its whole history again on every turn, so refusing an image in it would end the
//! chat for good. A note takes the image's place. Only a user's newest message is refused for one,
//! because its answer would otherwise seem to be about the image.

use wingbeat_text::Message;

use super::error::{ApiError, Result};
use super::fields::Fields;
use crate::completion::limits::CALLS_AND_RESULTS;

/// The content of one message.
#[derive(Default)]
pub struct Content {
    texts: Vec<String>,
    /// The refusal for the first part that is not text.
    left_out: Option<ApiError>,
}

impl Content {
    /// The field `name` is a string or a list of parts.
    pub fn read(fields: &mut Fields, name: &str) -> Result<Self> {
        let mut content = Self::default();
        content.add_field(fields, name)?;
        Ok(content)
    }

    fn add_field(&mut self, fields: &mut Fields, name: &str) -> Result<()> {
        if !fields.peek(name).is_array() {
            self.texts.extend(fields.text(name)?);
            return Ok(());
        }
        fields.objects(name)?.into_iter().try_for_each(|part| self.add(part))
    }

    /// Adds a part in OpenAI's form or in Anthropic's.
    pub fn add(&mut self, mut part: Fields) -> Result<()> {
        let kind = part.text("type")?.unwrap_or_default();
        let source = part.peek("source")["type"].as_str().map(String::from);
        if matches!(&*kind, "document" | "search_result") {
            for name in ["title", "context"] {
                self.texts.extend(part.text(name)?);
            }
        }
        match (&*kind, source.as_deref()) {
            _ if !part.peek("text").is_null() => self.add_field(&mut part, "text")?,
            ("refusal", _) => self.add_field(&mut part, "refusal")?,
            ("search_result", _) => self.add_field(&mut part, "content")?,
            ("tool_reference", _) => self.add_field(&mut part, "tool_name")?,
            ("document", Some("text")) => self.add_field(&mut part.object("source")?, "data")?,
            ("document", Some("content")) => {
                self.add_field(&mut part.object("source")?, "content")?
            }
            ("text" | "input_text" | "output_text", _) => {}
            _ => {
                let what = if kind.contains("image") { "An image" } else { "An attachment" };
                self.leave_out(what, part.invalid("type", "only text is supported"));
            }
        }
        Ok(())
    }

    /// `what` begins the note, and `refusal` is for a message that cannot do with a note.
    pub fn leave_out(&mut self, what: &str, refusal: ApiError) {
        self.texts.push(format!("[{what} was left out here: this model reads only text.]"));
        self.left_out.get_or_insert(refusal);
    }

    pub fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    pub fn text(&self) -> String {
        self.texts.join("\n")
    }
}

#[derive(Default)]
pub struct History {
    messages: Vec<Message>,
    /// This holds unless another turn follows.
    refusal: Option<ApiError>,
}

impl History {
    /// Adds `message`, with `content` after any that it has.
    pub fn push(&mut self, mut message: Message, content: Content) {
        // Where a tool's result cannot hold an image, agents send it in the next user's message.
        let is_result = self.messages.last().is_some_and(|last| last.role == "tool");
        message.content += &content.text();
        if message.role != "system" {
            self.refusal = content.left_out.filter(|_| message.role == "user" && !is_result);
        }
        self.messages.push(message);
    }

    /// The assistant's message that is last, if `can_go_on` says so, or else a new one. It is for
    /// dialects in which thoughts, text and calls are separate items.
    pub fn assistant(&mut self, can_go_on: impl FnOnce(&Message) -> bool) -> &mut Message {
        if !self.messages.last().is_some_and(|last| last.role == "assistant" && can_go_on(last)) {
            self.push(Message::new("assistant", ""), Content::default());
        }
        self.messages.last_mut().expect("one was just added")
    }

    /// `fields` is the request's body.
    pub fn finish(self, fields: &Fields) -> Result<Vec<Message>> {
        let count = |message: &Message| message.calls.len() + usize::from(message.role == "tool");
        let count: usize = self.messages.iter().map(count).sum();
        match self.refusal {
            Some(refusal) => Err(refusal),
            None if count > CALLS_AND_RESULTS => {
                let problem =
                    format!("{count} calls and results exceed the limit of {CALLS_AND_RESULTS}");
                Err(fields.invalid("messages", &problem))
            }
            None if self.messages.is_empty() => {
                Err(fields.invalid("messages", "must hold at least one message"))
            }
            None => Ok(self.messages),
        }
    }
}
