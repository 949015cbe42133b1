//! Reads the items and the tools of a request for a response.

use std::collections::HashMap;

use serde_json::{Value, json};
use wingbeat_text::{Chat, Message};

use crate::api::conversation;
use crate::api::error::Result;
use crate::api::fields::Fields;
use crate::api::history::{Content, History};

pub const STATELESS: &str =
    "is not supported, since nothing is stored; send the whole conversation in input";
/// A custom tool takes free text. The model sees it as a function with this one argument.
pub const CUSTOM_ARGUMENT: &str = "input";

/// A tool as the client knows it.
pub struct ClientTool {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// The request's tools, keyed by the names that the model sees.
pub type ClientTools = HashMap<String, ClientTool>;

pub fn read(fields: &mut Fields) -> Result<(Chat, ClientTools)> {
    let mut history = History::default();
    if let Some(instructions) = fields.text("instructions")?.filter(|text| !text.is_empty()) {
        history.push(Message::new("system", instructions), Content::default());
    }
    if fields.peek("input").is_string() {
        history.push(Message::new("user", ""), Content::read(fields, "input")?);
    }
    for item in fields.objects("input")? {
        add_item(&mut history, item)?;
    }
    let messages = history.finish(fields)?;

    let mut variables = conversation::variables(fields)?;
    conversation::add_effort(&mut variables, fields.object("reasoning")?.text("effort")?);
    let (functions, known) = tools(fields)?;
    let choice = fields.read("tool_choice", "auto, none, required or a function", |value| {
        let name = value["name"].as_str().map(|name| full_name(value["namespace"].as_str(), name));
        conversation::tool_choice(value.as_str(), name.as_deref())
    })?;
    let has_one_call = fields.flag("parallel_tool_calls")? == Some(false);
    let with_tools = conversation::with_tools(fields, functions, choice)?;
    Ok((Chat { messages, variables, has_one_call, ..with_tools }, known))
}

/// An assistant's reasoning, text and tool calls are separate items, which are merged into one
/// message.
fn add_item(history: &mut History, mut item: Fields) -> Result<()> {
    match item.peek("type").as_str().unwrap_or("message").to_owned().as_str() {
        "message" => match (conversation::role(&mut item)?, Content::read(&mut item, "content")?) {
            // Text that follows a call must not come between the call and its result.
            ("assistant", content) => {
                let message =
                    history.assistant(|last| last.content.is_empty() || !last.calls.is_empty());
                if !message.content.is_empty() {
                    message.content.push('\n');
                }
                message.content += &content.text();
            }
            (role, content) => history.push(Message::new(role, ""), content),
        },
        "reasoning" => {
            let whole = Content::read(&mut item, "content")?;
            let thoughts =
                if whole.is_empty() { Content::read(&mut item, "summary")? } else { whole };
            if !thoughts.is_empty() {
                let message =
                    history.assistant(|last| last.content.is_empty() && last.calls.is_empty());
                message.reasoning.get_or_insert_default().push_str(&thoughts.text());
            }
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let mut call = conversation::call(item.text("call_id")?, &mut item, "arguments")?;
            call.name = full_name(item.text("namespace")?.as_deref(), &call.name);
            if kind == "custom_tool_call" {
                call.arguments = json!({CUSTOM_ARGUMENT: item.text("input")?.unwrap_or_default()});
            }
            history.assistant(|_| true).calls.push(call);
        }
        "function_call_output" | "custom_tool_call_output" => {
            let result = Message { call_id: item.text("call_id")?, ..Message::new("tool", "") };
            history.push(result, Content::read(&mut item, "output")?);
        }
        "item_reference" | "compaction" => return Err(item.invalid("type", STATELESS)),
        // The record of a tool that another server ran, such as a search of the web.
        _ => {
            item.take("encrypted_content");
            let record = Value::from(item.into_map()).to_string();
            history.push(Message::new("user", record), Content::default());
        }
    }
    Ok(())
}

fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace
        .map_or(name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

/// Tools that OpenAI's own servers would run are left out, so the model never calls them. Codex
/// lists one for searching the web by default.
fn tools(fields: &mut Fields) -> Result<(Vec<Fields>, ClientTools)> {
    let (mut functions, mut known) = (Vec::new(), ClientTools::new());
    for mut listed in fields.objects("tools")? {
        let (namespace, mut about, members) = match listed.peek("type") == "namespace" {
            true => {
                // Each member gets a copy of the name, so its length is checked first.
                let name = conversation::tool_name(&listed)?.to_owned();
                (Some(name), listed.text("description")?, listed.objects("tools")?)
            }
            false => (None, None, vec![listed]),
        };
        for mut tool in members {
            let is_custom = match tool.text("type")?.as_deref() {
                None | Some("function") => false,
                Some("custom") => true,
                Some(_) => continue,
            };
            let name = tool.text("name")?.ok_or_else(|| tool.invalid("name", "is required"))?;
            let grammar = tool.object("format")?.text("definition")?;
            let grammar =
                grammar.map(|grammar| format!("The input follows this grammar:\n{grammar}"));
            // A namespace's description goes before that of its first tool.
            let texts = Vec::from_iter(
                [about.take(), tool.text("description")?, grammar].into_iter().flatten(),
            );
            let full_name = full_name(namespace.as_deref(), &name);
            tool.set("name", full_name.as_str().into());
            tool.set("description", (!texts.is_empty()).then(|| texts.join("\n\n")).into());
            if is_custom {
                let properties = json!({CUSTOM_ARGUMENT: {"type": "string"}});
                let schema = json!({"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]});
                tool.set("parameters", schema);
            }
            functions.push(conversation::function(tool, "parameters"));
            known.insert(full_name, ClientTool { name, namespace: namespace.clone(), is_custom });
        }
    }
    Ok((functions, known))
}
