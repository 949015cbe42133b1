//! Rewrites a JSON schema into the keywords that the compiler supports. Generators such as pydantic
//! and Zod write many keywords that constrain nothing, and a few that have a supported equivalent.

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

/// The keywords that constrain a value itself, and not its properties or items.
pub const LIMITING: [&str; 12] = [
    "type",
    "enum",
    "const",
    "pattern",
    "format",
    "minLength",
    "maxLength",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];
const ANNOTATIONS: [&str; 11] = [
    "title",
    "description",
    "default",
    "examples",
    "$comment",
    "deprecated",
    "readOnly",
    "writeOnly",
    "contentMediaType",
    "contentEncoding",
    "contentSchema",
];
/// Any other format is treated as an annotation.
const ENFORCED_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// In each pair, the first keywords have no effect unless one of the second is present.
const DEPENDENT: [(&[&str], &[&str]); 3] = [
    (&["if"], &["then", "else"]),
    (&["then", "else"], &["if"]),
    (&["minContains", "maxContains"], &["contains"]),
];
/// Zod's patterns for these formats begin with look-aheads, which the compiler does not support.
/// The `format` keyword already implies the look-aheads for an email address, and the whole pattern
/// for a duration.
const ZOD_EMAIL: &str = r"^(?!\.)(?!.*\.\.)";
const ZOD_DURATION: &str = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)";
const ZOD_HOSTNAME: &str = r"^(?=.{1,253}\.?$)";
/// Rewriting `propertyNames` copies the values' schema for each key, up to this many bytes in
/// total.
const MOST_COPIED_BYTES: usize = 32 << 10;

/// Keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
const WITH_SCHEMAS: [&str; 8] = [
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "propertyNames",
    "allOf",
    "anyOf",
    "oneOf",
];
const WITH_NAMED_SCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

pub fn is_annotation(keyword: &str) -> bool {
    ANNOTATIONS.contains(&keyword)
}

/// The part of `root` that the fragment of a reference points to.
pub fn at_fragment<'a>(root: &'a Value, fragment: &str) -> Option<&'a Value> {
    root.pointer(&percent_decode_str(fragment).decode_utf8().ok()?)
}

/// The direct subschemas of `schema`.
pub fn subschemas(schema: &mut Value) -> impl Iterator<Item = &mut Value> {
    schema.as_object_mut().into_iter().flatten().flat_map(|(keyword, value)| {
        let keyword = keyword.as_str();
        if WITH_NAMED_SCHEMAS.contains(&keyword) {
            return value.as_object_mut().into_iter().flat_map(Map::values_mut).collect();
        }
        match value {
            _ if !WITH_SCHEMAS.contains(&keyword) => Vec::new(),
            Value::Array(list) => list.iter_mut().collect(),
            _ => vec![value],
        }
    })
}

pub fn normalise(schema: &mut Value) {
    let mut may_copy = MOST_COPIED_BYTES;
    restate(schema, &mut may_copy);
}

fn restate(schema: &mut Value, may_copy: &mut usize) {
    subschemas(schema).for_each(|schema| restate(schema, may_copy));
    // This is how Zod says that no value is allowed.
    if schema.get("not").is_some_and(allows_all) {
        *schema = false.into();
    }
    let Value::Object(keywords) = schema else { return };
    keywords.retain(|keyword, value| !has_no_effect(keyword, value));
    for (dependent, needed) in DEPENDENT {
        if !needed.iter().any(|keyword| keywords.contains_key(*keyword)) {
            keywords.retain(|keyword, _| !dependent.contains(&keyword.as_str()));
        }
    }
    restate_format(keywords);
    restate_property_names(keywords, may_copy);
    require_discriminator(keywords);
    restate_nullable(keywords);
}

fn allows_all(schema: &Value) -> bool {
    schema == true || is_empty(schema)
}

fn is_empty(value: &Value) -> bool {
    value.as_object().is_some_and(Map::is_empty)
}

fn has_no_effect(keyword: &str, value: &Value) -> bool {
    match keyword {
        "uniqueItems" | "not" => value == false,
        "propertyNames" => allows_all(value) || *value == json!({"type": "string"}),
        "unevaluatedProperties" | "unevaluatedItems" => allows_all(value),
        "dependencies" | "dependentRequired" | "dependentSchemas" => is_empty(value),
        _ => is_annotation(keyword),
    }
}

fn restate_format(keywords: &mut Map<String, Value>) {
    let Some(format) = keywords.get("format").and_then(Value::as_str) else { return };
    let pattern = keywords.get("pattern").and_then(Value::as_str);
    let restated = match (format.strip_prefix("uuid"), pattern) {
        // pydantic names a UUID's version in its format.
        (Some(version @ ("1" | "3" | "4" | "5" | "6" | "7" | "8")), None) => {
            Some(("uuid", format!("^.{{14}}{version}.{{4}}[89ab]")))
        }
        (_, Some(pattern)) => match format {
            "email" => pattern.strip_prefix(ZOD_EMAIL).map(|rest| ("email", format!("^{rest}"))),
            "duration" if pattern.starts_with(ZOD_DURATION) => Some(("duration", "^P".into())),
            // The rest of Zod's pattern is equivalent to the format.
            "hostname" if pattern.starts_with(ZOD_HOSTNAME) => {
                Some(("hostname", "^.{1,253}$".into()))
            }
            _ => None,
        },
        _ => None,
    };
    if let Some((format, pattern)) = restated {
        keywords.extend([("format".into(), format.into()), ("pattern".into(), pattern.into())]);
    } else if !ENFORCED_FORMATS.contains(&format) {
        keywords.shift_remove("format");
    }
}

/// OpenAPI's `nullable`, which the `openai` package writes for Zod 3, adds null to what is allowed.
fn restate_nullable(keywords: &mut Map<String, Value>) {
    if keywords.shift_remove("nullable") != Some(true.into()) {
        return;
    }
    let add = |list: &mut Value, item: Value| match list {
        Value::Array(items) if items.contains(&item) => {}
        Value::Array(items) => items.push(item),
        single if *single == item => {}
        single => *single = json!([single.take(), item]),
    };
    // The other keywords stay where they are, since references may point into them.
    let mut apart = Map::new();
    for keyword in ["$ref", "const", "allOf", "anyOf", "oneOf"] {
        apart.extend(keywords.shift_remove_entry(keyword));
    }
    if !apart.is_empty() {
        keywords.insert("anyOf".into(), json!([apart, {"type": "null"}]));
    }
    for (keyword, null) in [("type", "null".into()), ("enum", Value::Null)] {
        if let Some(list) = keywords.get_mut(keyword) {
            add(list, null);
        }
    }
}

/// Rewrites `propertyNames` with a list of keys, a pattern or length limits as the equivalent
/// `properties` or `patternProperties`.
fn restate_property_names(keywords: &mut Map<String, Value>, may_copy: &mut usize) {
    let Some(Value::Object(mut names)) = keywords.get("propertyNames").cloned() else { return };
    names.retain(|keyword, value| !(keyword == "type" && value == "string"));
    if !names.is_empty() && names.keys().all(|key| key == "minLength" || key == "maxLength") {
        let least = names.get("minLength").map_or("0".into(), Value::to_string);
        let most = names.get("maxLength").map(Value::to_string).unwrap_or_default();
        names = Map::from_iter([("pattern".into(), format!("^(?s:.){{{least},{most}}}$").into())]);
    }
    if names.len() != 1
        || ["properties", "patternProperties"].iter().any(|key| keywords.contains_key(*key))
    {
        return;
    }
    let (keyword, keys) = match names.iter().next() {
        Some((keyword, Value::Array(keys))) if keyword == "enum" => ("properties", &keys[..]),
        Some((keyword, key)) if keyword == "const" => ("properties", std::slice::from_ref(key)),
        Some((keyword, key)) if keyword == "pattern" => {
            ("patternProperties", std::slice::from_ref(key))
        }
        _ => return,
    };
    let values = keywords.get("additionalProperties").unwrap_or(&Value::Bool(true));
    let Some(left) = may_copy.checked_sub(keys.len() * values.to_string().len()) else { return };
    *may_copy = left;
    let listed = keys.iter().filter_map(Value::as_str).map(|key| (key, values.clone()));
    let listed = listed.collect();
    keywords.insert(keyword.into(), listed);
    keywords.insert("additionalProperties".into(), false.into());
    keywords.shift_remove("propertyNames");
}

/// Makes a discriminator property required, even if it has a default, since pydantic needs it to
/// choose a branch.
fn require_discriminator(keywords: &mut Map<String, Value>) {
    let tag = keywords.get("discriminator").and_then(|each| each["propertyName"].as_str());
    if let Some(tag) = tag.map(Value::from)
        && let Value::Array(required) = keywords.entry("required").or_insert(json!([]))
        && !required.contains(&tag)
    {
        required.push(tag);
    }
}
