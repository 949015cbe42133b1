//! Restates a JSON schema in the keywords that the compiler knows. Generators such as pydantic and
//! Zod write many that limit nothing, and a few that can be said in another way.

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

/// The keywords that limit a value itself, whatever its parts are.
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
/// Any other format only describes its string.
const ENFORCED_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// Each of the first keywords limits nothing unless one of the second is there.
const DEPENDENT: [(&[&str], &[&str]); 3] = [
    (&["if"], &["then", "else"]),
    (&["then", "else"], &["if"]),
    (&["minContains", "maxContains"], &["contains"]),
];
/// Zod's pattern for an email address begins with two look-aheads, which the format already implies.
const NO_STRAY_DOTS: &str = r"^(?!\.)(?!.*\.\.)";
/// Restating a map copies the schema of its values for each key, up to this much in all.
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

/// The schemas that stand directly in `schema`.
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
    let Value::Object(keywords) = schema else { return };
    keywords.retain(|keyword, value| !limits_nothing(keyword, value));
    for (dependent, needed) in DEPENDENT {
        if !needed.iter().any(|keyword| keywords.contains_key(*keyword)) {
            keywords.retain(|keyword, _| !dependent.contains(&keyword.as_str()));
        }
    }
    restate_format(keywords);
    restate_property_names(keywords, may_copy);
    require_discriminator(keywords);
}

fn limits_nothing(keyword: &str, value: &Value) -> bool {
    let is_empty = value.as_object().is_some_and(Map::is_empty);
    match keyword {
        "uniqueItems" | "not" => value == false,
        "propertyNames" => value == true || is_empty || *value == json!({"type": "string"}),
        "unevaluatedProperties" | "unevaluatedItems" => value == true || is_empty,
        "dependencies" | "dependentRequired" | "dependentSchemas" => is_empty,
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
        (_, Some(pattern)) if format == "email" => {
            pattern.strip_prefix(NO_STRAY_DOTS).map(|rest| ("email", format!("^{rest}")))
        }
        _ => None,
    };
    if let Some((format, pattern)) = restated {
        keywords.extend([("format".into(), format.into()), ("pattern".into(), pattern.into())]);
    } else if !ENFORCED_FORMATS.contains(&format) {
        keywords.shift_remove("format");
    }
}

/// A map whose keys come from a list, or match a pattern, is an object with just such properties.
fn restate_property_names(keywords: &mut Map<String, Value>, may_copy: &mut usize) {
    let Some(Value::Object(mut names)) = keywords.get("propertyNames").cloned() else { return };
    names.retain(|keyword, value| !(keyword == "type" && value == "string"));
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

/// pydantic chooses a branch by its tag, which must therefore be there even if it has a default.
fn require_discriminator(keywords: &mut Map<String, Value>) {
    let tag = keywords.get("discriminator").and_then(|each| each["propertyName"].as_str());
    if let Some(tag) = tag.map(Value::from)
        && let Value::Array(required) = keywords.entry("required").or_insert(json!([]))
        && !required.contains(&tag)
    {
        required.push(tag);
    }
}
