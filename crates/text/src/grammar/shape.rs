//! The output constraints that a client may request, and their translation for `llguidance`.

use serde_json::{Value, json};
use wingbeat_core::Error;

use super::gbnf;
use super::schema::normalise;

pub const ANY_TEXT: &str = "/(?s:.*)/";
/// The limit on a regex or grammar that a client writes. It is lower than the limit on generated
/// grammars, because written ones are far smaller and can chain rules in a few bytes each.
const MAX_WRITTEN_BYTES: usize = 128 << 10;

#[derive(Clone, Debug)]
pub enum Shape {
    Schema(Value),
    Regex(String),
    Choice(Vec<String>),
    /// A grammar in llama.cpp's GBNF or in Lark.
    Grammar(String),
}

impl Shape {
    fn to_lark(&self) -> Result<String, Error> {
        Ok(match self {
            Self::Regex(text) | Self::Grammar(text) if text.len() > MAX_WRITTEN_BYTES => {
                let problem =
                    format!("{} bytes exceed the limit of {MAX_WRITTEN_BYTES}", text.len());
                return Err(Error::invalid("grammar", problem));
            }
            Self::Schema(schema) => {
                let mut schema = schema.clone();
                normalise(&mut schema);
                format!("start: {}", json_rule(schema, false))
            }
            Self::Regex(regex) => format!("start: /{}/", llguidance::regex_to_lark(regex, "dw")),
            Self::Choice(choices) => {
                format!(
                    "start: CHOICE\nCHOICE: {}",
                    choices.iter().map(|choice| quoted(choice)).collect::<Vec<_>>().join(" | ")
                )
            }
            Self::Grammar(text) if gbnf::is_gbnf(text) => gbnf::to_lark(text)?,
            Self::Grammar(lark) => lark.trim_start_matches('\u{feff}').replace("\r\n", "\n"),
        })
    }
}

/// The source of a grammar. `start` may refer to `shape` as `@answer`.
pub fn grammar_list(start: Option<String>, shape: Option<&Shape>) -> Result<String, Error> {
    let answer = shape.map(Shape::to_lark).transpose()?;
    let named = [("reply", start), ("answer", answer)].into_iter();
    let grammars =
        named.filter_map(|(name, lark)| Some(json!({"name": name, "lark_grammar": lark?})));
    Ok(json!({"grammars": Value::from_iter(grammars)}).to_string())
}

pub fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

/// A Lark rule for JSON that matches `schema`. White space is fixed, so that the constant parts are
/// forced and a model cannot fill its answer with white space. A lenient rule ignores keywords that
/// cannot be enforced.
pub fn json_rule(schema: Value, is_lenient: bool) -> String {
    let mut schema = if schema == true { json!({}) } else { schema };
    if let Value::Object(map) = &mut schema {
        map.entry("x-guidance").or_insert(json!({
            "whitespace_flexible": false,
            "item_separator": ", ",
            "key_separator": ": ",
            "json_allow_general_unicode_escapes": true,
            "lenient": is_lenient,
            "coerce_one_of": is_lenient,
        }));
    }
    format!("%json {schema}")
}
