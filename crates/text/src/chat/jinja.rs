//! Jinja, with the settings and names that `transformers` gives a template.

use std::io::{self, Write};

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};

use super::python::{self, failure};
use crate::tokenizer::load::configured_token;

const NAME: &str = "chat";
/// The special tokens that a template knows by name.
pub const TOKENS: [&str; 4] = ["bos_token", "eos_token", "unk_token", "pad_token"];
/// The limit on a template's instructions. It takes about two seconds to use up.
const FUEL: u64 = 50_000_000;
/// The limit on the rendered prompt. A template may repeat a request's text many times, as
/// gpt-oss's does with a call's name, so the request's size is no bound.
const PROMPT_BYTES: usize = 32 << 20;

pub struct Template {
    pub source: String,
    environment: Environment<'static>,
}

impl Template {
    pub fn new(source: &str, config: &serde_json::Value) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python::str(value))?));
        environment.add_filter("string", |value: &Value| python::str(value));
        environment.add_filter("tojson", python::to_json);
        environment.add_filter("length", |value: &Value| match value.is_undefined() {
            true => Ok(0),
            false => minijinja::filters::length(value),
        });
        // As in Python, None is not iterable, and strings and dictionaries count as sequences.
        let is_collection = |value: &Value| {
            use ValueKind::*;
            matches!(value.kind(), String | Seq | Map | Iterable | Undefined)
        };
        environment.add_test("iterable", is_collection);
        environment.add_test("sequence", is_collection);
        environment
            .add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        environment.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
        });
        for name in TOKENS {
            environment.add_global(name, configured_token(config, name).unwrap_or_default());
        }
        // Jinja reads every line end as a line feed.
        let lines = source.replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(NAME, without_generation_tags(&lines))?;
        Ok(Self { source: source.into(), environment })
    }

    pub fn render(
        &self,
        variables: &serde_json::Map<String, serde_json::Value>,
    ) -> Result<String, Error> {
        let mut prompt = Prompt(Vec::new());
        match self.environment.get_template(NAME)?.render_captured_to(variables, &mut prompt) {
            Ok(_) => String::from_utf8(prompt.0).map_err(failure),
            Err(error) if error.kind() == ErrorKind::WriteFailure => {
                let problem = format!("the prompt exceeds the limit of {PROMPT_BYTES} bytes");
                Err(Error::new(ErrorKind::WriteFailure, problem))
            }
            Err(error) => Err(error),
        }
    }
}

/// The template's output, limited to `PROMPT_BYTES`.
struct Prompt(Vec<u8>);

impl Write for Prompt {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.len() + bytes.len() <= PROMPT_BYTES {
            true => self.0.write(bytes),
            false => Err(io::ErrorKind::StorageFull.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `{% generation %}` only marks the text that training computes a loss on. It is replaced by an
/// empty `with` block, which has the same effect on white space.
fn without_generation_tags(source: &str) -> String {
    let replaced = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => piece.replacen("generation", "with", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endwith", 1),
            _ => piece.into(),
        }
    };
    source.split("{%").map(replaced).collect::<Vec<_>>().join("{%")
}
