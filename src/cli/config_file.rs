//! `--config FILE`: the flags of `wingbeat serve` in TOML, and a `[[model]]` table for each model.

use std::ops::Range;
use std::path::Path;

use anyhow::{Error, Result, anyhow};
use clap::Command;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::serve::{ModelFlags, ServeFlags};
use crate::flags::{self, Flags, command_of};
use crate::model::read_text;
use crate::model_list::{self, NAME_RULE};

#[derive(Default)]
pub struct ConfigFile {
    pub flags: Flags,
    /// Each has the flag `model`.
    pub models: Vec<Flags>,
    /// Each flag that it sets, and its file and line.
    pub origins: Vec<(String, String)>,
}

struct Reader<'a> {
    path: &'a Path,
    text: &'a str,
    origins: Vec<(String, String)>,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &read_text(path)?)
    }

    fn parse(path: &Path, text: &str) -> Result<Self> {
        let mut reader = Reader { path, text, origins: Vec::new() };
        // The library's own report would show the line, which may hold a key.
        let table = DeTable::parse(text)
            .map_err(|error| reader.mistake(error.span().unwrap_or_default(), error.message()))?;
        let (mut file, known) = (Self::default(), command_of::<ServeFlags>());
        for (key, value) in table.get_ref() {
            match (&**key.get_ref(), value.get_ref()) {
                ("model" | "models", DeValue::Array(models)) => {
                    file.models =
                        models.iter().map(|model| reader.model(model)).collect::<Result<_>>()?;
                }
                ("model" | "models", _) => file.models = vec![reader.model(value)?],
                (name, _) => reader.set(&mut file.flags, &known, name, value)?,
            }
        }
        Ok(Self { origins: reader.origins, ..file })
    }
}

impl Reader<'_> {
    fn model(&mut self, model: &Spanned<DeValue>) -> Result<Flags> {
        let (mut flags, known) = (Flags::new(), command_of::<ModelFlags>());
        let DeValue::Table(table) = model.get_ref() else {
            let text = self.text_of(model)?;
            let (name, source) = model_list::name_and_source(&text);
            return Ok(Flags::from([("model".into(), self.entry(name, source))]));
        };
        let (mut name, mut source) = (None, None);
        for (key, value) in table {
            match &**key.get_ref() {
                "name" if !model_list::is_name(&self.text_of(value)?) => {
                    return Err(self.mistake(value.span(), NAME_RULE));
                }
                "name" => name = Some(self.text_of(value)?),
                "source" | "model" => source = Some(self.text_of(value)?),
                key => self.set(&mut flags, &known, key, value)?,
            }
        }
        let missing = || self.mistake(model.span(), "a model needs a source, such as a hub id");
        flags.insert("model".into(), self.entry(name.as_deref(), &source.ok_or_else(missing)?));
        Ok(flags)
    }

    fn entry(&self, name: Option<&str>, source: &str) -> String {
        name.map_or(String::new(), |name| format!("{name}=")) + &self.beside_if_there(source)
    }

    fn set(
        &mut self,
        flags: &mut Flags,
        known: &Command,
        key: &str,
        value: &Spanned<DeValue>,
    ) -> Result<()> {
        let name = key.to_ascii_lowercase().replace('_', "-");
        let Some(flag) = flags::find(known, &name) else {
            let problem = match flags::find(&command_of::<ServeFlags>(), &name) {
                Some(_) => {
                    format!("{name} is for the whole server; put it above the first [[model]]")
                }
                None => format!("{key:.40?} is no flag of `wingbeat serve`"),
            };
            return Err(self.mistake(value.span(), &problem));
        };
        let text = match (&*name, value.get_ref()) {
            ("allow-origin", DeValue::Array(items)) => {
                items.iter().map(|item| self.text_of(item)).collect::<Result<Vec<_>>>()?.join(",")
            }
            ("users", _) => self.path.with_file_name(self.text_of(value)?).display().to_string(),
            ("tokenizer", _) => self.beside_if_there(&self.text_of(value)?),
            _ => self.text_of(value)?,
        };
        flags::check(flag, &text).map_err(|problem| self.mistake(value.span(), &problem))?;
        self.origins.push((name.clone(), self.place(value.span())));
        match flags.insert(name, text) {
            Some(_) => Err(self.mistake(value.span(), &format!("{key} is set twice"))),
            None => Ok(()),
        }
    }

    /// A relative path starts at the file's folder. What is not there may be a hub id.
    fn beside_if_there(&self, source: &str) -> String {
        let beside = self.path.with_file_name(source);
        if beside.exists() { beside.display().to_string() } else { source.into() }
    }

    fn text_of(&self, value: &Spanned<DeValue>) -> Result<String> {
        match value.get_ref() {
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Integer(number) => Ok(number.to_string()),
            DeValue::Float(number) => Ok(number.to_string()),
            DeValue::Boolean(switch) => Ok(switch.to_string()),
            other => {
                let problem = format!("expected one value, not this {}", other.type_str());
                Err(self.mistake(value.span(), &problem))
            }
        }
    }

    fn place(&self, span: Range<usize>) -> String {
        let line = 1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        format!("{}, line {line}", self.path.display())
    }

    fn mistake(&self, span: Range<usize>, problem: &str) -> Error {
        anyhow!("{}: {problem}", self.place(span))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<ConfigFile> {
        ConfigFile::parse(Path::new("/nowhere/w.toml"), text)
    }

    #[test]
    fn it_holds_the_servers_flags_and_each_models() {
        let text = "port = 5_001\r\nno_speculation = true\r\nusers = 'team'\r\n\
                    allow-origin = ['https://a', 'https://b']\r\n\
                    [[model]]\r\nsource = 'a/b'\r\n\
                    [[model]]\r\nname = 'chat'\r\nsource = 'c/d'\r\ntemperature = 0.5\r\n";
        let ConfigFile { flags, models, .. } = parse(text).unwrap();
        let show = |flags: &Flags| Vec::from_iter(flags.iter().map(|(a, b)| format!("{a} {b}")));
        let expected = [
            "allow-origin https://a,https://b",
            "no-speculation true",
            "port 5001",
            "users /nowhere/team",
        ];
        assert_eq!(show(&flags), expected);
        let models = Vec::from_iter(models.iter().map(show));
        assert_eq!(models, [vec!["model a/b"], vec!["model chat=c/d", "temperature 0.5"]]);
        assert_eq!(parse("model = ['a/b', 'x=c/d']").unwrap().models[1]["model"], "x=c/d");
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_a_key_is_not_shown() {
        for (text, expected) in [
            ("\napi-key = \"secret", "line 2"),
            ("port = 70000", "line 1: invalid value '70000' for 'port"),
            ("\n\nprot = 1", "line 3: \"prot\" is no flag"),
            ("api-key = ['secret']", "line 1: expected one value"),
            ("max_requests = 1\nmax-requests = 2", "line 2: max-requests is set twice"),
            ("[[model]]\nsource = 'a/b'\nport = 1", "line 3: port is for the whole server"),
            ("[[model]]\nsource = 'a/b'\ndtype = 'f64'", "line 3: invalid value 'f64'"),
            ("[[model]]\nsource = 'a/b'\n[[model]]\nname = 'x'", "line 3: a model needs a source"),
            ("[[model]]\nname = 'my model'", "line 2: a name is"),
        ] {
            let error = parse(text).err().unwrap().to_string();
            assert!(error.contains(expected) && !error.contains("secret"), "{error}");
        }
    }
}
