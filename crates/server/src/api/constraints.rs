//! Reads the fields that ask for constrained output, such as a JSON schema or a regex. Every route
//! accepts all of them.

use std::sync::Arc;

use serde_json::{Value, json};
use wingbeat_text::Shape;

use super::error::Result;
use super::fields::Fields;
use crate::completion::job::Constraint;

type Read = fn(&mut Fields, &str) -> Result<Option<Shape>>;

const FIELDS: [(&str, Read); 10] = [
    ("response_format", response_format),
    ("json_schema", schema),
    ("grammar", grammar),
    ("regex", regex),
    ("ebnf", grammar),
    ("structured_outputs", structured_outputs),
    ("guided_json", schema),
    ("guided_regex", regex),
    ("guided_choice", choice),
    ("guided_grammar", grammar),
];
const UNSUPPORTED: [&str; 4] =
    ["structural_tag", "grammar_triggers", "guided_whitespace_pattern", "stop_regex"];

pub fn read(fields: &mut Fields) -> Result<Option<Constraint>> {
    fields.refuse(&UNSUPPORTED)?;
    if fields.is_set("grammar_lazy")? {
        return Err(fields.invalid("grammar_lazy", "is not supported"));
    }
    only_one(fields, &FIELDS)
}

/// Ollama's `format`.
pub fn read_format(fields: &mut Fields) -> Result<Option<Constraint>> {
    only_one(
        fields,
        &[("format", |fields, name| match fields.peek(name) == "json" {
            true => Ok(Some(any_object())),
            false => schema(fields, name),
        })],
    )
}

/// Reads the `format` field of `settings` in the same way as `response_format`. `field` is its full
/// path, for errors.
pub fn read_nested(settings: &mut Fields, field: &'static str) -> Result<Option<Constraint>> {
    Ok(response_format(settings, "format")?.map(|shape| Constraint { field, shape: shape.into() }))
}

/// Returns whichever constraint is present. It is an error to give both.
pub fn either(
    fields: &Fields,
    first: Option<Constraint>,
    second: Option<Constraint>,
) -> Result<Option<Constraint>> {
    match (first, second) {
        (Some(first), Some(second)) => {
            Err(fields.invalid(second.field, &format!("cannot be combined with {}", first.field)))
        }
        (first, second) => Ok(first.or(second)),
    }
}

fn only_one(fields: &mut Fields, known: &[(&'static str, Read)]) -> Result<Option<Constraint>> {
    let mut found: Option<Constraint> = None;
    for &(field, read) in known {
        // Some clients send every field, and leave the unused ones empty.
        if fields.peek(field) == "" {
            continue;
        }
        let next = read(fields, field)?.map(|shape| Constraint { field, shape: shape.into() });
        found = either(fields, found, next)?;
    }
    Ok(found)
}

fn response_format(fields: &mut Fields, name: &str) -> Result<Option<Shape>> {
    let mut format = fields.object(name)?;
    match format.text("type")?.map(|kind| kind.to_ascii_lowercase()).as_deref() {
        None if ["schema", "json_schema"].iter().any(|key| !format.peek(key).is_null()) => {
            Err(format.invalid("type", "is required"))
        }
        None | Some("text") => Ok(None),
        // llama.cpp's clients put the schema beside the type.
        Some("json_object") => Ok(Some(schema(&mut format, "schema")?.unwrap_or_else(any_object))),
        Some("json_schema") => {
            let given = schema(&mut format.object("json_schema")?, "schema")?
                .or(schema(&mut format, "schema")?);
            given.map(Some).ok_or_else(|| format.invalid("json_schema.schema", "is required"))
        }
        Some(_) => Err(format.invalid("type", "must be text, json_object or json_schema")),
    }
}

fn structured_outputs(fields: &mut Fields, name: &str) -> Result<Option<Shape>> {
    let mut outputs = fields.object(name)?;
    outputs.refuse(&["structural_tag", "whitespace_pattern"])?;
    let known: [(_, Read); 5] = [
        ("json", schema),
        ("regex", regex),
        ("choice", choice),
        ("grammar", grammar),
        ("json_object", |fields, name| Ok(fields.is_set(name)?.then(any_object))),
    ];
    Ok(only_one(&mut outputs, &known)?.map(|found| Arc::unwrap_or_clone(found.shape)))
}

fn any_object() -> Shape {
    Shape::Schema(json!({"type": "object"}))
}

fn schema(fields: &mut Fields, name: &str) -> Result<Option<Shape>> {
    fields.read(name, "a JSON schema", |value| {
        let schema =
            value.as_str().map_or(Some(value.clone()), |text| serde_json::from_str(text).ok());
        schema
            .filter(|schema| matches!(schema, Value::Object(_) | Value::Bool(true)))
            .map(Shape::Schema)
    })
}

fn regex(fields: &mut Fields, name: &str) -> Result<Option<Shape>> {
    Ok(fields.text(name)?.map(Shape::Regex))
}

fn grammar(fields: &mut Fields, name: &str) -> Result<Option<Shape>> {
    Ok(fields.text(name)?.map(Shape::Grammar))
}

fn choice(fields: &mut Fields, name: &str) -> Result<Option<Shape>> {
    Ok(Some(fields.texts(name)?).filter(|choices| !choices.is_empty()).map(Shape::Choice))
}
