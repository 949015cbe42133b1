//! A model's chat templates, the abilities detected in them at load, and the repair of chats that
//! they cannot render.

use minijinja::{Error, ErrorKind};
use serde_json::{Map, Value, json};

use super::jinja::Template;
use super::outline::{Outline, small_tool};
use super::python::failure;
use super::repairs::{REPAIRS, Repair, complete_tool, sample};
use super::reply::Thinking;
use super::tools::CallFormat;
use super::{Call, Chat, Ending, Message, Tool, jinja, tools};

/// This marker is appended to a message that the reply continues. The rendered prompt is cut there.
const CONTINUES: &str = "\u{f0001}continues\u{f0001}";
const LISTED: &str = "listed_tool";
const CALLED: &str = "called_tool";

/// Escapes a request's text so that no tag in it becomes a special token, except the listed tags.
pub type Escape<'a> = &'a dyn Fn(&str, &[&str]) -> String;
pub const UNESCAPED: Escape = &|text, _| text.into();

pub struct Templates {
    pub usual: Template,
    /// A few models have a separate template for chats with tools.
    for_tools: Option<Template>,
    pub thinking: Option<&'static Thinking>,
    /// The tool call format that the template writes.
    pub calls: Option<&'static CallFormat>,
    pub listing: Listing,
    /// The repairs that this template needs, for chats without tools and for chats with tools.
    repairs: [Vec<&'static Repair>; 2],
}

/// How the list of tools gets into the prompt.
#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    ByTemplate,
    /// Wingbeat appends the list to the system message.
    InSystemMessage,
}

impl Templates {
    pub fn new(source: &str, for_tools: Option<&str>, config: &Value) -> Result<Self, Error> {
        let mut this = Self {
            usual: Template::new(source, config)?,
            for_tools: for_tools.and_then(|source| Template::new(source, config).ok()),
            thinking: Thinking::of_template(source),
            calls: None,
            listing: Listing::ByTemplate,
            repairs: Default::default(),
        };
        let written = this.render(&chat_with_call(), this.listing, UNESCAPED).unwrap_or_default();
        this.calls = tools::format_of(&written, CALLED);
        if !written.contains(LISTED) {
            this.listing = Listing::InSystemMessage;
        }
        this.repairs = [Vec::new(), vec![small_tool(LISTED)]].map(|tools| {
            let fails = |names: &&str| {
                let chat = Chat { tools: tools.clone(), ..Chat::of(sample(names)) };
                this.check(&chat, this.listing).is_err()
            };
            REPAIRS.iter().filter(|repair| repair.samples.iter().any(fails)).collect()
        });
        Ok(this)
    }

    /// Renders the chat unchanged if the template keeps all its text. Otherwise it tries
    /// increasingly many repairs. If none works, it returns the unchanged chat's error.
    pub fn render_whole(&self, chat: &Chat, escape: Escape) -> Result<String, Error> {
        let attempt = |chat: &Chat, listing| {
            self.check(chat, listing).and_then(|()| self.render(chat, listing, escape))
        };
        let is_final = |result: &Result<String, Error>| {
            // No repair helps a chat that exceeds a limit on work or size.
            let kind = result.as_ref().err().map(Error::kind);
            matches!(kind, None | Some(ErrorKind::OutOfFuel | ErrorKind::WriteFailure))
        };
        let unchanged = attempt(chat, self.listing);
        if is_final(&unchanged) {
            return unchanged;
        }
        let needed = &self.repairs[usize::from(!chat.tools.is_empty())];
        let all = Vec::from_iter(&REPAIRS);
        // Some templates fail on a tool schema that they did not expect. The second attempt
        // therefore lists the tools in the system message instead.
        for (repairs, listing) in
            [(needed, self.listing), (needed, Listing::InSystemMessage), (&all, self.listing)]
        {
            let mut repaired = chat.clone();
            repairs.iter().for_each(|repair| (repair.apply)(&mut repaired));
            let mut result = attempt(&repaired, listing);
            if !is_final(&result) && !repaired.tools.is_empty() {
                repaired.tools.iter_mut().for_each(complete_tool);
                result = attempt(&repaired, listing);
            }
            if is_final(&result) {
                return result;
            }
        }
        unchanged
    }

    /// Fails unless the template renders a chat of this structure with all its text.
    fn check(&self, chat: &Chat, listing: Listing) -> Result<(), Error> {
        let outline = Outline::of(chat);
        match outline.is_all_in(&self.render(&outline.chat, listing, UNESCAPED)?) {
            true => Ok(()),
            false => Err(failure("it leaves out the text of some messages")),
        }
    }

    fn render(&self, chat: &Chat, listing: Listing, escape: Escape) -> Result<String, Error> {
        let tool =
            |tool: &Tool| escaped(json!({"type": "function", "function": tool.function}), escape);
        let mut tools: Vec<Value> = chat.tools.iter().map(tool).collect();
        let mut messages: Vec<Value> =
            chat.messages.iter().map(|each| self.message(each, escape)).collect();
        let template = self.for_tools.as_ref().filter(|_| !tools.is_empty());
        if let (Some(format), Listing::InSystemMessage, [_, ..]) = (self.calls, listing, &tools[..])
        {
            if messages.first().is_none_or(|first| first["role"] != "system") {
                messages.insert(0, json!({"role": "system", "content": ""}));
            }
            append(&mut messages[0], &format.instructions(&std::mem::take(&mut tools)));
        }
        if let (Ending::Continued, Some(last)) = (chat.ending, messages.last_mut()) {
            append(last, &format!("{CONTINUES} "));
        }

        // A request may not override the special token variables. A template writes them right next
        // to a message, so the two could combine into a tag.
        let given = chat.variables.iter().filter(|(name, _)| !jinja::TOKENS.contains(&&***name));
        let mut variables: Map<String, Value> =
            given.map(|(name, value)| (name.clone(), escaped(value.clone(), escape))).collect();
        variables.entry("documents").or_insert(Value::Null);
        variables.insert("messages".into(), messages.into());
        variables.insert("tools".into(), (!tools.is_empty()).then_some(tools).into());
        variables.insert("add_generation_prompt".into(), (chat.ending == Ending::NewTurn).into());
        let text = template.unwrap_or(&self.usual).render(&variables)?;
        if chat.ending != Ending::Continued {
            return Ok(text);
        }
        // If the space after the marker is gone, the template trims messages, so trim here too.
        match text.rsplit_once(CONTINUES) {
            Some((before, after)) if after.starts_with(' ') => Ok(before.into()),
            Some((before, _)) => Ok(before.trim_end().into()),
            None => Err(failure("it leaves out the message that is to be continued")),
        }
    }

    fn message(&self, message: &Message, escape: Escape) -> Value {
        let has_short_ids = self.calls.is_some_and(|format| format.has_short_ids);
        let mut value = escaped(message.details(has_short_ids), escape);
        let thinking = self.thinking.filter(|_| message.role == "assistant");
        let spared = match thinking {
            // gpt-oss's template expects reasoning under `thinking`, and rejects a message that has
            // both reasoning and content.
            Some(tags) if tags.has_channels() => {
                if message.content.is_empty() && message.reasoning.is_some() {
                    value["thinking"] = value["reasoning_content"].clone();
                }
                Vec::new()
            }
            // Other templates search the content for these tags, to remove earlier reasoning.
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

/// A probe chat. Rendering it shows whether a template lists tools, and how it writes a call.
fn chat_with_call() -> Chat {
    let id = Some("a1b2c3d4e".to_owned());
    let call = Call { id: id.clone(), name: CALLED.into(), arguments: json!({"key": "value"}) };
    Chat {
        tools: vec![small_tool(LISTED)],
        ..Chat::of([
            Message::new("user", "Hello"),
            Message { calls: vec![call], ..Message::new("assistant", "") },
            Message { call_id: id, ..Message::new("tool", "Done") },
        ])
    }
}
