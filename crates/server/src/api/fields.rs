//! Takes typed fields out of a JSON object. `null` is absent, and unknown fields are ignored.

use serde_json::{Map, Value};

use super::error::{ApiError, Result};
use crate::completion::limits;

/// Maps the server's name for a field to the name that a dialect uses.
pub type Names = &'static [(&'static str, &'static str)];

pub fn rename(names: Names, name: &str) -> &str {
    names.iter().find(|(ours, _)| *ours == name).map_or(name, |(_, theirs)| theirs)
}

#[derive(Clone)]
pub struct Fields {
    map: Map<String, Value>,
    names: Names,
    /// The path of this object within the body, such as `messages[2].`.
    path: String,
}

impl Fields {
    pub fn new(map: Map<String, Value>, names: Names) -> Self {
        Self { map, names, path: String::new() }
    }

    pub fn into_map(self) -> Map<String, Value> {
        self.map
    }

    /// An object with the same path, and other fields.
    pub fn replaced(self, map: Map<String, Value>) -> Self {
        Self { map, ..self }
    }

    pub fn set(&mut self, name: &str, value: Value) {
        self.map.insert(name.into(), value);
    }

    pub fn invalid(&self, name: &str, problem: &str) -> ApiError {
        ApiError::invalid(&format!("{}{}", self.path, rename(self.names, name)), problem)
    }

    /// Looks up the dialect's name for the field and then the server's name, as `take` does.
    pub fn peek(&self, name: &str) -> &Value {
        let present = |name| self.map.get(name).filter(|value| !value.is_null());
        present(rename(self.names, name)).or_else(|| present(name)).unwrap_or(&Value::Null)
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        let mut present = |name| self.map.remove(name).filter(|value| !value.is_null());
        present(rename(self.names, name)).or_else(|| present(name))
    }

    /// `convert` returns `None` for an invalid value, and `expected` describes a valid one.
    pub fn read<T>(
        &mut self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.take(name) else { return Ok(None) };
        let found = match &value {
            Value::Number(_) | Value::Bool(_) => format!(", not {value}"),
            _ => String::new(),
        };
        let problem = || self.invalid(name, &format!("must be {expected}{found}"));
        convert(value).map(Some).ok_or_else(problem)
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>> {
        self.read(name, "true or false", |value| value.as_bool())
    }

    /// False if absent.
    pub fn is_set(&mut self, name: &str) -> Result<bool> {
        Ok(self.flag(name)?.unwrap_or(false))
    }

    pub fn number(&mut self, name: &str) -> Result<Option<f32>> {
        self.read(name, "a number", |value| Some(value.as_f64()? as f32))
    }

    pub fn count(&mut self, name: &str) -> Result<Option<usize>> {
        self.read(name, "a whole number from 0 to 4294967295", |value| Some(whole(value)? as usize))
    }

    /// Like `count`, but -1 means the default.
    pub fn count_or_default(&mut self, name: &str) -> Result<Option<usize>> {
        if *self.peek(name) == -1 {
            self.take(name);
        }
        self.count(name)
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>> {
        self.read(name, "a string", string)
    }

    /// Reads a list of strings, or a single string.
    pub fn texts(&mut self, name: &str) -> Result<Vec<String>> {
        let texts = self.read(name, "a string or a list of strings", |value| match value {
            Value::String(text) => Some(vec![text]),
            other => list(other, string),
        });
        Ok(texts?.unwrap_or_default())
    }

    /// OpenAI's content: a string, or a list of parts that each have a `text`.
    pub fn text_parts(&mut self, name: &str) -> Result<Vec<String>> {
        if !self.peek(name).is_array() {
            return Ok(self.text(name)?.into_iter().collect());
        }
        let text = |mut part: Self| {
            part.text("text")?.ok_or_else(|| part.invalid("type", "only text is supported"))
        };
        self.objects(name)?.into_iter().map(text).collect()
    }

    /// Empty if absent.
    pub fn object(&mut self, name: &str) -> Result<Self> {
        let map = self.read(name, "an object", object)?.unwrap_or_default();
        Ok(self.child(map, name))
    }

    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>> {
        let maps = self.read(name, "a list of objects", |value| list(value, object))?;
        let maps = maps.unwrap_or_default();
        if maps.len() > limits::PARTS {
            let problem = format!("{} entries exceed the limit of {}", maps.len(), limits::PARTS);
            return Err(self.invalid(name, &problem));
        }
        let entry = |(index, map)| self.child(map, &format!("{name}[{index}]"));
        Ok(maps.into_iter().enumerate().map(entry).collect())
    }

    /// Fails if any of these fields is set. Ignoring one would give a wrong answer that looks
    /// right.
    pub fn refuse(&self, names: &[&str]) -> Result<()> {
        let asked = |name: &&&str| match self.peek(name) {
            Value::Null => false,
            Value::Array(items) => !items.is_empty(),
            other => other != "",
        };
        names.iter().find(asked).map_or(Ok(()), |name| Err(self.invalid(name, "is not supported")))
    }

    fn child(&self, map: Map<String, Value>, name: &str) -> Self {
        Self { map, names: self.names, path: format!("{}{name}.", self.path) }
    }
}

pub fn string(value: Value) -> Option<String> {
    if let Value::String(text) = value { Some(text) } else { None }
}

fn object(value: Value) -> Option<Map<String, Value>> {
    if let Value::Object(map) = value { Some(map) } else { None }
}

/// Lua and JavaScript clients may write 128 as `128.0`.
pub fn whole(value: Value) -> Option<u32> {
    let number = value.as_f64()?;
    (f64::from(number as u32) == number).then_some(number as u32)
}

pub fn list<T>(value: Value, item: impl Fn(Value) -> Option<T>) -> Option<Vec<T>> {
    match value {
        Value::Array(items) => items.into_iter().map(item).collect(),
        // Lua cannot tell an empty list from an empty object.
        Value::Object(map) if map.is_empty() => Some(Vec::new()),
        _ => None,
    }
}
