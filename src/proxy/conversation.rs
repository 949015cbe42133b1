//! Reads a chat's messages and tools, in OpenAI's form or in Ollama's, which differs little.

use serde_json::{Map, Value};

use super::error::Result;
use super::fields::Fields;
use super::limits;
use crate::text::{Call, Calling, Chat, Ending, Message, Tool};

pub fn read(fields: &mut Fields) -> Result<Chat> {
    fields.refuse(&["functions"])?;
    let messages = fields.objects("messages")?;
    if messages.is_empty() {
        return Err(fields.invalid("messages", "must hold at least one message"));
    }
    let mut tools = tools(fields)?;
    let calling = calling(fields, &tools)?;
    // A model that is told of tools would call them.
    tools.retain(|_| calling.is_some());
    Ok(Chat {
        messages: messages.into_iter().map(message).collect::<Result<_>>()?,
        tools,
        calling: calling.unwrap_or_default(),
        has_one_call: fields.flag("parallel_tool_calls")? == Some(false),
        variables: variables(fields)?,
        ending: ending(fields)?,
    })
}

/// What the request tells the template.
pub fn variables(fields: &mut Fields) -> Result<Map<String, Value>> {
    let mut variables = fields.object("chat_template_kwargs")?.into_map();
    // Ollama's `think` is either a switch or a level.
    let effort = match fields.read("think", "true, false or a level", |value| {
        (value.is_boolean() || value.is_string()).then_some(value)
    })? {
        Some(think) => {
            variables.entry("enable_thinking").or_insert((think != false).into());
            think.as_str().map(Into::into)
        }
        None => fields.peek("reasoning_effort").as_str().map(String::from),
    };
    if let Some(effort) = effort {
        if effort == "none" {
            variables.entry("enable_thinking").or_insert(false.into());
        }
        variables.entry("reasoning_effort").or_insert(effort.into());
    }
    Ok(variables)
}

fn ending(fields: &mut Fields) -> Result<Ending> {
    match (fields.is_set("continue_final_message")?, fields.flag("add_generation_prompt")?) {
        (true, Some(true)) => Err(fields
            .invalid("continue_final_message", "cannot be combined with add_generation_prompt")),
        (true, _) => Ok(Ending::Continued),
        (false, Some(false)) => Ok(Ending::Closed),
        (false, _) => Ok(Ending::NewTurn),
    }
}

fn message(mut fields: Fields) -> Result<Message> {
    fields.refuse(&["images"])?;
    let role = match fields.text("role")?.unwrap_or_default().to_ascii_lowercase().as_str() {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        "tool" => "tool",
        _ => {
            return Err(
                fields.invalid("role", "must be system, developer, user, assistant or tool")
            );
        }
    };
    let first =
        |names: &[&str]| names.iter().find_map(|name| fields.peek(name).as_str()).map(Into::into);
    Ok(Message {
        role,
        reasoning: first(&["reasoning_content", "reasoning", "thinking"]),
        call_id: first(&["tool_call_id"]),
        name: first(&["name", "tool_name"]),
        content: fields.text_parts("content")?.join("\n"),
        calls: fields.objects("tool_calls")?.into_iter().map(call).collect::<Result<_>>()?,
    })
}

fn call(mut fields: Fields) -> Result<Call> {
    let mut function = fields.object("function")?;
    let arguments = function.read(
        "arguments",
        "a JSON object, or a string that holds one",
        |value| match value {
            Value::String(text) => match serde_json::from_str::<Option<_>>(&text) {
                Ok(arguments) => Some(arguments.unwrap_or_default()),
                // A call that `max_tokens` cut short comes back in every later turn.
                Err(error) => error.is_eof().then(Map::new),
            },
            Value::Array(items) if items.is_empty() => Some(Map::new()),
            other => serde_json::from_value(other).ok(),
        },
    );
    Ok(Call {
        id: fields.text("id")?,
        arguments: arguments?.unwrap_or_default(),
        name: function.text("name")?.ok_or_else(|| function.invalid("name", "is required"))?,
    })
}

fn tools(fields: &mut Fields) -> Result<Vec<Tool>> {
    let listed = fields.objects("tools")?;
    limits::check("tools", listed.len(), limits::TOOLS, "tools")?;
    let mut tools: Vec<Tool> = Vec::new();
    for mut tool in listed {
        if tool.text("type")?.is_some_and(|kind| kind != "function") {
            return Err(tool.invalid("type", "only function is supported"));
        }
        let function = tool.object("function")?;
        let is_plain = |name: &&str| {
            (1..=128).contains(&name.len())
                && name.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
        };
        let name = function.peek("name").as_str().filter(is_plain);
        let name = name.ok_or_else(|| {
            function.invalid("name", "must be up to 128 letters, digits and _-.:/")
        })?;
        if tools.iter().any(|other| other.name == name) {
            return Err(function.invalid("name", "is another tool's too"));
        }
        // Lua cannot tell an empty object from an empty list.
        let is_empty = function.peek("parameters").as_array().is_some_and(Vec::is_empty);
        if !(is_empty || matches!(function.peek("parameters"), Value::Object(_) | Value::Null)) {
            return Err(function.invalid("parameters", "must be a JSON schema"));
        }
        let (name, mut function) = (name.into(), function.into_map());
        function.retain(|key, value| !(value.is_null() || key == "parameters" && is_empty));
        tools.push(Tool { name, function });
    }
    Ok(tools)
}

/// Gives `None` if no tool may be called.
fn calling(fields: &mut Fields, tools: &[Tool]) -> Result<Option<Calling>> {
    let calling = fields.read("tool_choice", "auto, none, required or a function", |value| {
        match value.as_str().map(str::to_ascii_lowercase).as_deref() {
            Some("auto") => Some(Some(Calling::Auto)),
            Some("none") => Some(None),
            Some("required" | "any") => Some(Some(Calling::Required)),
            _ => Some(Some(Calling::Named(value["function"]["name"].as_str()?.into()))),
        }
    });
    match calling?.unwrap_or(Some(Calling::Auto)) {
        Some(Calling::Required) if tools.is_empty() => {
            Err(fields.invalid("tool_choice", "needs tools"))
        }
        Some(Calling::Named(name)) if tools.iter().all(|tool| tool.name != name) => {
            Err(fields.invalid("tool_choice", "names none of the tools"))
        }
        calling => Ok(calling),
    }
}
