//! `--config FILE`: the flags of `wingbeat serve` in TOML, and a `[[model]]` table for each model.

use std::ops::Range;
use std::path::Path;

use anyhow::{Error, Result, anyhow};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use wingbeat_model::model_list::NAME_RULE;
use wingbeat_model::{model_list, read_text};

use super::engine::EngineOptions;
use super::setting::{Assignment, Form, Layer, Options, Origin};
use super::{ProxyOptions, ServerOptions, model_layer};

#[derive(Default)]
pub struct ConfigFile {
    /// The settings above the first `[[model]]`.
    pub shared: Layer,
    /// Each has the setting `model`.
    pub models: Vec<Layer>,
}

struct Reader<'a> {
    path: &'a Path,
    text: &'a str,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &read_text(path)?)
    }

    fn parse(path: &Path, text: &str) -> Result<Self> {
        let reader = Reader { path, text };
        // The library's own report would show the line, which may hold a key.
        let table = DeTable::parse(text)
            .map_err(|error| reader.error_at(error.span().unwrap_or_default(), error.message()))?;
        let mut file = Self::default();
        for (key, value) in table.get_ref() {
            match (&**key.get_ref(), value.get_ref()) {
                ("model" | "models", DeValue::Array(models)) => {
                    file.models =
                        models.iter().map(|model| reader.model(model)).collect::<Result<_>>()?;
                }
                ("model" | "models", _) => file.models = vec![reader.model(value)?],
                (key, _) => reader.set(&mut file.shared, key, value)?,
            }
        }
        // An invalid value is an error even if a flag overrides it.
        for layer in file.models.iter().chain([&file.shared]) {
            ServerOptions::from_layer(layer)?;
            ProxyOptions::from_layer(layer)?;
            EngineOptions::from_layer(layer)?;
        }
        Ok(file)
    }
}

fn setting_name(key: &str) -> String {
    key.to_ascii_lowercase().replace('_', "-")
}

impl Reader<'_> {
    fn model(&self, model: &Spanned<DeValue>) -> Result<Layer> {
        let entry = |name: Option<&str>, source: &str| {
            let origin = Origin::File(self.place(model.span()));
            model_layer(model_list::entry(name, &self.resolve_if_exists(source)), origin)
        };
        let DeValue::Table(table) = model.get_ref() else {
            let text = self.text_of(model)?;
            let (name, source) = model_list::name_and_source(&text);
            return Ok(entry(name, source));
        };
        let (mut layer, mut name, mut source) = (Layer::new(), None, None);
        for (key, value) in table {
            match &**key.get_ref() {
                "name" if !model_list::is_name(&self.text_of(value)?) => {
                    return Err(self.error_at(value.span(), NAME_RULE));
                }
                "name" => name = Some(self.text_of(value)?),
                "source" | "model" => source = Some(self.text_of(value)?),
                key if ServerOptions::setting(&setting_name(key)).is_some() => {
                    let problem =
                        format!("{key} is for the whole server; put it above the first [[model]]");
                    return Err(self.error_at(value.span(), &problem));
                }
                key => self.set(&mut layer, key, value)?,
            }
        }
        let missing = || self.error_at(model.span(), "a model needs a source, such as a hub id");
        layer.extend(entry(name.as_deref(), &source.ok_or_else(missing)?));
        Ok(layer)
    }

    fn set(&self, layer: &mut Layer, key: &str, value: &Spanned<DeValue>) -> Result<()> {
        let name = setting_name(key);
        let form = (ServerOptions::setting(&name).map(|setting| setting.form))
            .or(ProxyOptions::setting(&name).map(|setting| setting.form))
            .or(EngineOptions::setting(&name).map(|setting| setting.form));
        let text = match (&*name, form, value.get_ref()) {
            (_, None, _) => {
                let problem = format!("{key:.40?} is no flag of `wingbeat serve`");
                return Err(self.error_at(value.span(), &problem));
            }
            (_, Some(Form::List(_)), DeValue::Array(items)) => {
                items.iter().map(|item| self.text_of(item)).collect::<Result<Vec<_>>>()?.join(",")
            }
            ("users", ..) => self.path.with_file_name(self.text_of(value)?).display().to_string(),
            ("tokenizer", ..) => self.resolve_if_exists(&self.text_of(value)?),
            _ => self.text_of(value)?,
        };
        let origin = Origin::File(self.place(value.span()));
        match layer.insert(name, Assignment { text, origin }) {
            Some(_) => Err(self.error_at(value.span(), &format!("{key} is set twice"))),
            None => Ok(()),
        }
    }

    /// Resolves a relative path from the config file's folder. If nothing is there, it may be a hub
    /// id.
    fn resolve_if_exists(&self, source: &str) -> String {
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
                Err(self.error_at(value.span(), &problem))
            }
        }
    }

    fn place(&self, span: Range<usize>) -> String {
        let line = 1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        format!("{}, line {line}", self.path.display())
    }

    fn error_at(&self, span: Range<usize>, problem: &str) -> Error {
        anyhow!("{}: {problem}", self.place(span))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, ModelConfig};

    fn parse(text: &str) -> Result<ConfigFile> {
        ConfigFile::parse(Path::new("/nowhere/w.toml"), text)
    }

    #[test]
    fn it_holds_the_servers_flags_and_each_models() {
        let text = "port = 5_001\r\nno_speculation = true\r\nusers = 'team'\r\n\
                    allow-origin = ['https://a', 'https://b']\r\n\
                    [[model]]\r\nsource = 'a/b'\r\n\
                    [[model]]\r\nname = 'chat'\r\nsource = 'c/d'\r\ntemperature = 0.5\r\n";
        let config = Config::resolve(Layer::new(), parse(text).unwrap(), Layer::new()).unwrap();
        let ServerOptions { port, users, allow_origin, .. } = &config.server;
        assert_eq!((*port, users.as_deref()), (5001, Some(Path::new("/nowhere/team"))));
        assert_eq!(allow_origin, &["https://a", "https://b"]);
        let models = config.models.iter().map(|ModelConfig { engine, proxy, .. }| {
            (engine.name(), engine.source(), engine.no_speculation, proxy.defaults.temperature)
        });
        let expected = [(None, "a/b", true, None), (Some("chat"), "c/d", true, Some(0.5))];
        assert_eq!(Vec::from_iter(models), expected);
        assert_eq!(parse("model = ['a/b', 'x=c/d']").unwrap().models[1]["model"].text, "x=c/d");
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_a_key_is_not_shown() {
        for (text, expected) in [
            ("\napi-key = \"secret", "line 2"),
            ("port = 70000", "line 1: invalid value '70000' for 'port"),
            ("\n\nprot = 1", "line 3: \"prot\" is no flag"),
            ("api-key = ['secret']", "line 1: expected one value"),
            ("api-key = 'a secret'", "line 1: invalid value for 'api-key'"),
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
