//! Arguments that each have their own tag: strings as they are, and other values as JSON.

use std::collections::HashSet;

use serde_json::Value;

use super::ArgumentTags;
use super::rules::schema;
use crate::text::chat::Tool;
use crate::text::grammar::{ANY_TEXT, json_rule, quoted};

/// A rule's parameter has a bit for each argument that has been given.
const TRACKED: usize = 63;

/// How models write null where a string could be.
pub const NULLS: [&str; 2] = ["null", "None"];

/// One argument of a tool.
pub struct Parameter {
    pub key: String,
    is_required: bool,
    pub value: Written,
}

pub enum Written {
    /// The value is a string with this schema, or maybe null.
    Text {
        schema: Value,
        is_nullable: bool,
    },
    Json(Value),
}

/// The required ones come first.
pub fn parameters(tool: &Tool) -> Vec<Parameter> {
    let root = schema(tool);
    let object = resolved(&root, &root);
    let branches =
        |key| object[key].as_array().into_iter().flatten().map(|branch| resolved(branch, &root));
    let certain = || [object].into_iter().chain(branches("allOf"));
    let all = certain().chain(branches("anyOf")).chain(branches("oneOf"));
    let mut seen = HashSet::new();
    let listed = all
        .flat_map(|part| part["properties"].as_object())
        .flatten()
        .filter(|(key, _)| seen.insert(*key));
    let mut parameters: Vec<Parameter> = listed
        .map(|(key, schema)| Parameter {
            key: key.clone(),
            is_required: certain()
                .flat_map(|part| part["required"].as_array())
                .flatten()
                .any(|name| name == key),
            value: match string_schema(schema, &root) {
                Some(string) => Written::Text {
                    schema: string.clone(),
                    is_nullable: is_nullable(schema, &root),
                },
                None => Written::Json(with_definitions(schema, &root)),
            },
        })
        .collect();
    parameters.sort_by_key(|parameter| !parameter.is_required);
    parameters
}

/// Defines `rule`, which takes the arguments in any order, since models do not keep to the listed one.
pub fn rules(rule: &str, tags: &ArgumentTags, tool: &Tool) -> String {
    let parameters = parameters(tool);
    let (free, ordered) = parameters.split_at(parameters.len().min(TRACKED));
    let mut rules = String::new();
    for (index, Parameter { key, value, .. }) in parameters.iter().enumerate() {
        let (name, end) =
            (format!("{rule}_{index}"), quoted(&format!("{}{}", tags.padding, tags.end)));
        let (before, value) = match value {
            Written::Json(schema) => (
                tags.before_json,
                format!("{} {end}", json_rule(schema.clone(), !tool.is_strict())),
            ),
            Written::Text { schema, is_nullable } => {
                rules += &format!("{name}_text[lazy]: {}\n", text_rule(schema, *is_nullable, tags));
                (tags.before_text, format!("{name}_text"))
            }
        };
        let head = quoted(&format!("{}{key}{before}", tags.before_key));
        rules += &format!("{name}: {head} {value} \"\\n\"\n");
    }
    if free.is_empty() {
        return format!("{rule}: \"\"\n");
    }
    let required = free.iter().filter(|parameter| parameter.is_required).count();
    let is_whole =
        if required > 0 { format!("%if is_ones([0:{required}])") } else { String::new() };
    let any = (0..free.len()).map(|index| {
        format!("\n  | {rule}_{index} {rule}_rest::set_bit({index}) %if bit_clear({index})")
    });
    let rest = (TRACKED..).zip(ordered).map(|(index, parameter)| {
        format!(" {rule}_{index}{}", if parameter.is_required { "" } else { "?" })
    });
    let (any, rest): (String, String) = (any.collect(), rest.collect());
    format!("{rule}: {rule}_rest::0x0{rest}\n{rule}_rest::_ : \"\" {is_whole}{any}\n{rules}")
}

/// A string and the tag that ends it.
fn text_rule(schema: &Value, is_nullable: bool, tags: &ArgumentTags) -> String {
    let mut limits = Vec::new();
    let choices = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
    let choices: Vec<String> = choices.filter_map(Value::as_str).map(quoted).collect();
    if !choices.is_empty() {
        limits.push(format!("({})", choices.join(" | ")));
    }
    let [least, most] = ["minLength", "maxLength"].map(|key| schema[key].as_u64());
    if least.or(most).is_some() {
        let most = most.map_or(String::new(), |most| most.to_string());
        limits.push(format!("/(?s:.){{{},{most}}}/", least.unwrap_or(0)));
    }
    if let Some(pattern) = schema["pattern"].as_str() {
        // A schema's pattern may match anywhere, unless it is anchored.
        let side = |is_anchored| if is_anchored { "" } else { ANY_TEXT };
        let inner = pattern.strip_prefix('^').unwrap_or(pattern);
        let inner = inner.strip_suffix('$').filter(|rest| !rest.ends_with('\\')).unwrap_or(inner);
        let inner = llguidance::regex_to_lark(inner, "dw");
        limits.push(format!(
            "({} /{inner}/ {})",
            side(pattern.starts_with('^')),
            side(pattern.ends_with('$'))
        ));
    }
    let (padding, end) = (quoted(tags.padding), quoted(tags.end));
    match limits.is_empty() {
        true => format!("{ANY_TEXT} {end}"),
        false => {
            let nulls =
                NULLS.iter().filter(|_| is_nullable).map(|null| format!(" | {}", quoted(null)));
            let (limits, nulls) = (limits.join(" & "), String::from_iter(nulls));
            format!("(({limits} & ~({ANY_TEXT} {end} {ANY_TEXT})){nulls}) {padding} {end}")
        }
    }
}

/// The schema of the strings that a value can be, if it can be nothing else but null.
fn string_schema<'a>(schema: &'a Value, root: &'a Value) -> Option<&'a Value> {
    let schema = resolved(schema, root);
    if let Some(options) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
        let mut options = options
            .iter()
            .map(|option| resolved(option, root))
            .filter(|option| option["type"] != "null");
        return options.next().filter(|only| options.next().is_none() && is_string(only));
    }
    is_string(schema).then_some(schema)
}

fn is_nullable(schema: &Value, root: &Value) -> bool {
    let schema = resolved(schema, root);
    let list = |key| schema[key].as_array().into_iter().flatten();
    let kinds = list("anyOf").chain(list("oneOf")).map(|option| &resolved(option, root)["type"]);
    kinds.chain(list("type")).any(|kind| kind == "null")
}

fn is_string(schema: &Value) -> bool {
    match (&schema["type"], schema["enum"].as_array()) {
        (Value::Array(kinds), _) => {
            kinds.iter().filter(|kind| *kind != "null").eq([&Value::from("string")])
        }
        (Value::Null, Some(choices)) => choices.iter().all(Value::is_string),
        (Value::Null, None) => schema["const"].is_string(),
        (kind, _) => kind == "string",
    }
}

fn resolved<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
    target.unwrap_or(schema)
}

/// A part of `root` as a schema of its own, in which references still find their targets.
fn with_definitions(schema: &Value, root: &Value) -> Value {
    let mut schema = schema.clone();
    if schema.to_string().contains("\"$ref\"")
        && let Value::Object(map) = &mut schema
    {
        let definitions =
            ["$defs", "definitions"].map(|key| Some((key.into(), root.get(key)?.clone())));
        map.extend(definitions.into_iter().flatten());
    }
    schema
}
