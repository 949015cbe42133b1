//! The grammar of a reply's calls, from after the opener, in Lark's notation.

use serde_json::{Value, json};

use super::{CallFormat, tagged};
use crate::text::chat::{Calling, Chat, Tool};
use crate::text::grammar::{json_rule, quoted};

/// Defines the rule `calls`.
pub fn call_rules(format: &CallFormat, chat: &Chat) -> String {
    let (mut rules, mut names) = (String::new(), Vec::new());
    for (index, tool) in chat.tools.iter().enumerate() {
        if matches!(&chat.calling, Calling::Named(name) if *name != tool.name) {
            continue;
        }
        let rule = format!("tool_{index}");
        rules += &match &format.tags {
            None => format!("{rule}: {}\n", json_rule(schema(tool), !tool.is_strict())),
            Some(tags) => tagged::rules(&rule, tags, tool),
        };
        names.push(format!("{} {rule}", quoted(&format!("{}{}", tool.name, format.after_name))));
    }
    let is_single = chat.has_one_call || matches!(chat.calling, Calling::Named(_));
    let between = format.between.filter(|_| !is_single);
    let more = between.map(|between| format!("({} call)*", quoted(between))).unwrap_or_default();
    // A model that ends its line must not be held to a further call.
    let line_end =
        if between.is_some_and(|between| between.starts_with('\n')) { r#""\n"?"# } else { "" };
    format!(
        "calls: {} call {more} {} {line_end}\ncall: ({}) {}\n{rules}",
        quoted(format.before_name),
        quoted(format.closer),
        names.join(" | "),
        quoted(format.after_arguments),
    )
}

/// The schema of a tool's arguments, which are an object. A tool takes those that it lists and no
/// others, unless it says so.
pub(super) fn schema(tool: &Tool) -> Value {
    let given = tool.function.get("parameters").and_then(Value::as_object);
    let mut schema = given
        .filter(|schema| !schema.is_empty())
        .cloned()
        .unwrap_or_else(|| [("properties".to_owned(), json!({}))].into_iter().collect());
    schema.insert("type".into(), "object".into());
    let listed = schema.get("properties").and_then(Value::as_object);
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    let is_whole = listed.is_some_and(|listed| {
        required.all(|key| listed.contains_key(key.as_str().unwrap_or_default()))
    });
    if is_whole && !["allOf", "anyOf", "oneOf", "$ref"].iter().any(|&key| schema.contains_key(key))
    {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    schema.into()
}
