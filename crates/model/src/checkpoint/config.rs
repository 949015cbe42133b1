//! Reads JSON config files. Every error names the file, the field and the value.

use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::files::Files;
use super::read::read_json;

/// Far above any real dimension, and low enough that a product of a few cannot overflow.
pub const MAX_SIZE: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct Config {
    /// The name of the file or section, for error messages.
    origin: String,
    fields: Map<String, Value>,
    defaults: Map<String, Value>,
    /// A field's usual name, and what this family calls it.
    renamed: &'static [(&'static str, &'static str)],
}

impl Config {
    pub fn new(origin: &str, fields: Map<String, Value>) -> Self {
        Self { origin: origin.into(), fields, ..Self::default() }
    }

    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(&path.file_name().unwrap_or_default().to_string_lossy(), read_json(path)?))
    }

    /// Returns an empty config if there is no such file.
    pub fn optional(files: &Files, name: &str) -> Result<Self> {
        files.get(name)?.map_or(Ok(Self::default()), |path| Self::read(&path))
    }

    pub fn with_defaults(
        self,
        defaults: Map<String, Value>,
        renamed: &'static [(&'static str, &'static str)],
    ) -> Self {
        Self { defaults, renamed, ..self }
    }

    /// The file's own fields, without the defaults.
    pub fn into_json(self) -> Value {
        self.fields.into()
    }

    /// Whether the field is in the file itself, and not only in the defaults.
    pub fn states(&self, key: &str) -> bool {
        self.fields.contains_key(self.own_name(key))
    }

    /// An absent field has its default, while a null one is `None`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        match self.value(key) {
            None | Some(Value::Null) => Ok(None),
            Some(value) => T::deserialize(value).map(Some).map_err(|why| self.fault(key, why)),
        }
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.fault(key, "a value is required"))
    }

    /// Null is false, as it is to Python.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| self.fault(key, "a value is required"))
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.within(key, 1..=MAX_SIZE)
    }

    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        self.within(key, 1e-12..=1e12)
    }

    pub fn within<T>(&self, key: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + std::fmt::Debug,
    {
        let value = self.get(key)?;
        ensure!(
            value.as_ref().is_none_or(|value| range.contains(value)),
            self.fault(key, format!("it must be from {:?} to {:?}", range.start(), range.end()))
        );
        Ok(value)
    }

    /// A nested object, unless it is absent or empty.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let fields = self.get::<Map<String, Value>>(key)?.filter(|fields| !fields.is_empty());
        Ok(fields.map(|fields| Self::new(&format!("{}, {key}", self.origin), fields)))
    }

    /// Returns the config with the fields of `other` replacing its own.
    pub fn overridden(mut self, other: impl IntoIterator<Item = (&'static str, Value)>) -> Self {
        self.fields.extend(other.into_iter().map(|(key, value)| (key.into(), value)));
        self
    }

    pub fn fault(&self, key: &str, problem: impl std::fmt::Display) -> anyhow::Error {
        let value = self.value(key).map_or("absent".into(), Value::to_string);
        anyhow!("{}: {} is {value:.200}: {problem}", self.origin, self.own_name(key))
    }

    fn value(&self, key: &str) -> Option<&Value> {
        self.fields.get(self.own_name(key)).or_else(|| self.defaults.get(key))
    }

    fn own_name<'a>(&self, key: &'a str) -> &'a str {
        let renamed = self.renamed.iter().find(|(usual, _)| *usual == key);
        renamed.filter(|_| !self.fields.contains_key(key)).map_or(key, |(_, own)| own)
    }
}
