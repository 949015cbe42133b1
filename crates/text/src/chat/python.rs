//! Writes values as Python does, since that is how a model saw them in training.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use crate::tokenizer::BREAK;

/// A template may pass an indent from the request to `tojson`, so it is limited.
const MAX_INDENT: usize = 16;

pub fn str(value: &Value) -> String {
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            format!("[{}]", items(value).map(|item| repr(&item)).collect::<Vec<_>>().join(", "))
        }
        ValueKind::Map => {
            let entries =
                entries(value).map(|(key, item)| format!("{}: {}", repr(&key), repr(&item)));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
        ValueKind::Number if !value.is_integer() => {
            float(value.clone().try_into().unwrap_or(f64::NAN))
        }
        _ => value.to_string(),
    }
}

fn repr(value: &Value) -> String {
    let Some(text) = value.as_str() else { return str(value) };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |character: char| match character {
        '\n' | '\r' | '\t' | '\\' => character.escape_default().to_string(),
        _ if character == quote => format!("\\{quote}"),
        _ if character.is_control() => format!("\\x{:02x}", u32::from(character)),
        _ => character.into(),
    };
    format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
}

/// Rust's `Debug` format switches to an exponent at the same values as Python, but does not give
/// the exponent a sign or zero padding.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts =
        text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)));
    parts.map_or(text.clone(), |(digits, power)| format!("{digits}e{power:+03}"))
}

fn items(value: &Value) -> impl Iterator<Item = Value> + use<> {
    value.try_iter().into_iter().flatten()
}

fn entries(value: &Value) -> impl Iterator<Item = (Value, Value)> {
    items(value).map(|key| (key.clone(), value.get_item(&key).unwrap_or_default()))
}

/// Python's `json.dumps`, with `transformers`' default of leaving non-ASCII text unescaped.
pub fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let style = JsonStyle {
        indent,
        separators: separators.map_or(Ok(usual), |given| {
            given.try_into().map_err(|_| failure("tojson takes two separators"))
        })?,
        sorts_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        is_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    style.write(value, 0)
}

struct JsonStyle {
    indent: Option<usize>,
    /// The separator between items, and the one after a key.
    separators: [String; 2],
    sorts_keys: bool,
    is_ascii: bool,
}

impl JsonStyle {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let (brackets, parts): (_, Result<Vec<String>, Error>) = match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => {
                (['[', ']'], items(value).map(|item| self.write(&item, depth + 1)).collect())
            }
            ValueKind::Map => {
                let mut entries: Vec<_> = entries(value).collect();
                if self.sorts_keys {
                    entries.sort();
                }
                let entry = |(key, item): &(Value, Value)| {
                    Ok(self.string(&str(key))
                        + &self.separators[1]
                        + &self.write(item, depth + 1)?)
                };
                (['{', '}'], entries.iter().map(entry).collect())
            }
            ValueKind::String => return Ok(self.string(&str(value))),
            ValueKind::Number => return Ok(str(value)),
            ValueKind::Bool => return Ok(value.is_true().to_string()),
            ValueKind::None => return Ok("null".into()),
            kind => return Err(failure(format!("tojson cannot write a value that is {kind}"))),
        };
        let ([open, close], parts) = (brackets, parts?);
        let line = |depth| match self.indent {
            Some(indent) if !parts.is_empty() => format!("\n{}", " ".repeat(indent * depth)),
            _ => String::new(),
        };
        let joined = parts.join(&(self.separators[0].clone() + &line(depth + 1)));
        Ok(format!("{open}{}{joined}{}{close}", line(depth + 1), line(depth)))
    }

    fn string(&self, text: &str) -> String {
        let json = serde_json::Value::from(text).to_string();
        if !self.is_ascii {
            return json;
        }
        let unit = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        let pieces = json.split(&*BREAK).map(|piece| piece.encode_utf16().map(unit).collect());
        pieces.collect::<Vec<String>>().join(&BREAK)
    }
}

/// A template error, as when Python raises an exception.
pub fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
