//! Reads a chat's messages and tools, in OpenAI's format or in Ollama's, which is nearly the same.
//! The other chat dialects reuse parts of this module.

use serde_json::{Map, Value};
use wingbeat_text::{Call, Calling, Chat, Ending, Message, Tool};

use super::error::Result;
use super::fields::Fields;
use super::history::{Content, History};
use crate::completion::limits;

pub fn read(fields: &mut Fields) -> Result<Chat> {
    fields.refuse(&["functions"])?;
    let mut history = History::default();
    for mut fields in fields.objects("messages")? {
        let mut content = Content::read(&mut fields, "content")?;
        if let Err(refusal) = fields.refuse(&["images"]) {
            content.leave_out("An image", refusal);
        }
        history.push(message(fields)?, content);
    }
    let messages = history.finish(fields)?;
    let function = |mut tool: Fields| match tool.text("type")?.as_deref() {
        None | Some("function") => tool.object("function"),
        Some(_) => Err(tool.invalid("type", "only function is supported")),
    };
    let functions = fields.objects("tools")?.into_iter().map(function).collect::<Result<_>>()?;
    let choice = fields.read("tool_choice", "auto, none, required or a function", |value| {
        tool_choice(value.as_str(), value["function"]["name"].as_str())
    })?;
    Ok(Chat {
        messages,
        has_one_call: fields.flag("parallel_tool_calls")? == Some(false),
        variables: variables(fields)?,
        ending: ending(fields)?,
        ..with_tools(fields, functions, choice)?
    })
}

/// The variables that the request passes to the chat template.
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
    add_effort(&mut variables, effort);
    Ok(variables)
}

/// Passes the reasoning effort to the template, unless the request's template variables already set
/// it.
pub fn add_effort(variables: &mut Map<String, Value>, effort: Option<String>) {
    let Some(effort) = effort else { return };
    if effort == "none" {
        variables.entry("enable_thinking").or_insert(false.into());
    }
    variables.entry("reasoning_effort").or_insert(effort.into());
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

/// Reads every field of a message except its content.
fn message(mut fields: Fields) -> Result<Message> {
    let role = role(&mut fields)?;
    let first =
        |names: &[&str]| names.iter().find_map(|name| fields.peek(name).as_str()).map(Into::into);
    let read_call =
        |mut each: Fields| call(each.text("id")?, &mut each.object("function")?, "arguments");
    Ok(Message {
        reasoning: first(&["reasoning_content", "reasoning", "thinking"]),
        call_id: first(&["tool_call_id"]),
        name: first(&["name", "tool_name"]),
        calls: fields.objects("tool_calls")?.into_iter().map(read_call).collect::<Result<_>>()?,
        ..Message::new(role, "")
    })
}

pub fn role(fields: &mut Fields) -> Result<&'static str> {
    match fields.text("role")?.unwrap_or_default().to_ascii_lowercase().as_str() {
        "system" | "developer" => Ok("system"),
        "user" => Ok("user"),
        "assistant" => Ok("assistant"),
        "tool" => Ok("tool"),
        _ => Err(fields.invalid("role", "must be system, developer, user, assistant or tool")),
    }
}

/// Reads a tool call from the chat's history. Arguments that are not a JSON object are kept as
/// text, because a call that was truncated, or that another server accepted, is sent again in every
/// later turn.
pub fn call(id: Option<String>, fields: &mut Fields, arguments: &str) -> Result<Call> {
    let given = match fields.take(arguments).unwrap_or_default() {
        Value::String(text) if text.trim().is_empty() => Value::Null,
        Value::String(text) => serde_json::from_str(&text).unwrap_or(Value::String(text)),
        other => other,
    };
    let arguments = match given {
        Value::Null => Map::new().into(),
        // Lua cannot tell an empty object from an empty list.
        Value::Array(items) if items.is_empty() => Map::new().into(),
        Value::Object(_) | Value::String(_) => given,
        other => other.to_string().into(),
    };
    let name = fields.text("name")?.ok_or_else(|| fields.invalid("name", "is required"))?;
    Ok(Call { id, name, arguments })
}

/// What a request's `tool_choice` asks for.
pub enum ToolChoice {
    NoTools,
    Tools(Calling),
}

/// The tool choice that `word` names, such as `auto`, or else the choice of the tool `name`.
pub fn tool_choice(word: Option<&str>, name: Option<&str>) -> Option<ToolChoice> {
    Some(match word.map(str::to_ascii_lowercase).as_deref() {
        Some("none") => ToolChoice::NoTools,
        Some("auto") => ToolChoice::Tools(Calling::Auto),
        Some("required" | "any") => ToolChoice::Tools(Calling::Required),
        _ => ToolChoice::Tools(Calling::Named(name?.into())),
    })
}

/// A chat with no messages yet. Each of `functions` has the form of OpenAI's `function`.
pub fn with_tools(
    fields: &Fields,
    functions: Vec<Fields>,
    choice: Option<ToolChoice>,
) -> Result<Chat> {
    let tools = tools(functions)?;
    match choice.unwrap_or(ToolChoice::Tools(Calling::Auto)) {
        // If the prompt listed the tools, the model would call them.
        ToolChoice::NoTools => Ok(Chat::default()),
        ToolChoice::Tools(Calling::Required) if tools.is_empty() => {
            Err(fields.invalid("tool_choice", "needs tools"))
        }
        ToolChoice::Tools(Calling::Named(name)) if tools.iter().all(|tool| tool.name != name) => {
            Err(fields.invalid("tool_choice", "names none of the tools"))
        }
        ToolChoice::Tools(calling) => Ok(Chat { tools, calling, ..Chat::default() }),
    }
}

/// Converts a tool whose fields are not nested in `function`. `schema` names the field that holds
/// its parameters.
pub fn function(mut tool: Fields, schema: &str) -> Fields {
    let [name, description, parameters, strict] =
        ["name", "description", schema, "strict"].map(|key| tool.take(key).unwrap_or_default());
    // Templates print all the fields of a tool, and `"strict": false` tells a model nothing.
    let strict = if strict == true { strict } else { Value::Null };
    let fields = [
        ("name", name),
        ("description", description),
        ("parameters", parameters),
        ("strict", strict),
    ];
    tool.replaced(fields.map(|(key, value)| (key.into(), value)).into_iter().collect())
}

pub fn tool_name(function: &Fields) -> Result<&str> {
    let is_plain = |name: &&str| {
        (1..=128).contains(&name.len())
            && name.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
    };
    let name = function.peek("name").as_str().filter(is_plain);
    name.ok_or_else(|| function.invalid("name", "must be up to 128 letters, digits and _-.:/"))
}

fn tools(functions: Vec<Fields>) -> Result<Vec<Tool>> {
    limits::check("tools", functions.len(), limits::TOOLS, "tools")?;
    let mut tools: Vec<Tool> = Vec::new();
    for function in functions {
        let name = tool_name(&function)?;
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
