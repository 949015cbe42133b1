//! Tagged arguments: each has its own tag, with strings written unquoted and other values as JSON.

use std::collections::HashMap;

use serde_json::Value;
use wingbeat_core::Error;

use super::ArgumentTags;
use super::arguments::{Arguments, Branch, Conjunction, Types, choices, for_unlisted};
use super::lark::Member;
use super::values::{Enforcement, Values, limits};
use crate::grammar::{ANY_TEXT, quoted};

/// Templates write these values in Python's spelling, so models do too.
const PYTHON_WORDS: [(&str, &str); 3] = [("None", "null"), ("True", "true"), ("False", "false")];
const ANY_KEY: &str = r#"/[^<>"\n]+/"#;
/// A longer value is a string, unless it is an array or an object.
pub const MAX_SCALAR_BYTES: usize = 64;

/// One argument of a tool.
#[derive(Default)]
pub struct Parameter<'a> {
    /// With `None`, it stands for every argument that the schema does not list.
    pub key: Option<&'a str>,
    is_required: bool,
    /// Its schemas in each of the tool's branches that lists it.
    schemas: Vec<Conjunction<'a>>,
    branches: Vec<Branch<'a>>,
}

/// The information needed to decide whether an unquoted value is a string or another type.
pub struct Reading {
    pub types: Types,
    /// Whether a leading bracket always means JSON, because the grammar forbids strings that start
    /// like one of the argument's arrays or objects.
    pub brackets_begin_json: bool,
    /// The types and constraints of each branch that allows a number, a boolean or null.
    scalars: Vec<(Types, Vec<Value>)>,
}

pub fn parameters<'a>(arguments: &'a Arguments) -> Result<Vec<Parameter<'a>>, Error> {
    let (mut parameters, mut found) = (Vec::new(), HashMap::new());
    let branches = arguments.branches(&[&arguments.root])?;
    for branch in &branches {
        for property in arguments.properties(branch)? {
            let (index, required_by) = found.entry(property.key).or_insert_with(|| {
                parameters.push(Parameter { key: Some(property.key), ..Parameter::default() });
                (parameters.len() - 1, 0)
            });
            *required_by += usize::from(property.is_required);
            let parameter = &mut parameters[*index];
            parameter.is_required = *required_by == branches.len();
            parameter.branches.extend(arguments.branches(&property.schemas)?);
            parameter.schemas.push(property.schemas);
        }
    }
    // Unlisted arguments are allowed if the schema says so, or if it lists none and does not forbid
    // them.
    let mut unlisted = Parameter::default();
    for Branch { parts, .. } in &branches {
        let schemas: Conjunction = parts.iter().filter_map(|part| for_unlisted(part)).collect();
        let has_patterns = parts.iter().any(|part| part.get("patternProperties").is_some());
        if !has_patterns && (!schemas.is_empty() || parameters.is_empty()) {
            unlisted.branches.extend(arguments.branches(&schemas)?);
            unlisted.schemas.push(schemas);
        }
    }
    parameters.push(unlisted);
    Ok(parameters)
}

/// Returns a grammar expression for all of a tool's arguments.
pub fn rule(values: &mut Values<'_>, tags: &ArgumentTags) -> Result<String, Error> {
    let end = quoted(&format!("{}{}", tags.padding, tags.end));
    let (mut members, mut other) = (Vec::new(), None);
    let parameters = parameters(values.arguments)?;
    for parameter in parameters.iter().filter(|parameter| !parameter.branches.is_empty()) {
        let mut head = |before: &str| match parameter.key {
            Some(key) => Ok(quoted(&format!("{}{key}{before}", tags.before_key))),
            None => {
                let listed = parameters.iter().filter_map(|parameter| parameter.key);
                let listed = Vec::from_iter(listed.chain([""]).map(quoted)).join(" | ");
                let (before_key, before) = (quoted(tags.before_key), quoted(before));
                values.lark.terminal(format!("{before_key} ({ANY_KEY} & ~({listed})) {before}"))
            }
        };
        let (text_head, json_head) = (head(tags.before_text)?, head(tags.before_json)?);
        let mut options = Vec::new();
        if parameter.types().has(Types::STRING) {
            let text = parameter.text_rule(tags, values.enforcement);
            values.arguments.steps.add(text.len() / 8)?;
            options.push(format!("{text_head} {}", values.lark.lazy_rule(text)?));
        }
        let others =
            if options.is_empty() { Types::ALL } else { Types::ALL.without(Types::STRING) };
        for schemas in &parameter.schemas {
            let json = values.rule(schemas, others)?;
            options.extend(json.map(|json| format!("{json_head} {json} {end}")));
        }
        options.dedup();
        let rule = format!(r#"({}) "\n""#, options.join(" | "));
        match parameter.key {
            Some(_) => members.push(Member { rule, is_required: parameter.is_required }),
            None => other = Some(rule),
        }
    }
    values.lark.any_order(members, other, "")
}

impl Parameter<'_> {
    fn types(&self) -> Types {
        self.branches.iter().fold(Types::NONE, |types, branch| types.or(branch.types))
    }

    /// An expression for each branch that allows strings, or `None` if some branch allows any
    /// string.
    fn string_limits(&self) -> Option<Vec<String>> {
        let strings = self.branches.iter().filter(|branch| branch.types.has(Types::STRING));
        let of_branch = |branch: &Branch| {
            let limits: Vec<_> = branch.parts.iter().flat_map(|part| string_limits(part)).collect();
            (!limits.is_empty()).then(|| format!("({})", limits.join(" & ")))
        };
        strings.map(of_branch).collect()
    }

    /// A value with a leading bracket may be read as a string only if no constraint could be
    /// bypassed that way.
    fn brackets_begin_json(&self, is_strict: bool) -> bool {
        self.types().and(Types::CONTAINERS) != Types::NONE
            && (is_strict || self.string_limits().is_some())
    }

    /// An expression for a string value and its closing tag.
    fn text_rule(&self, tags: &ArgumentTags, enforcement: Enforcement) -> String {
        let (padding, end) = (quoted(tags.padding), quoted(tags.end));
        let limited = self.string_limits().filter(|_| enforcement != Enforcement::TypesOnly);
        let mut limits =
            Vec::from_iter(limited.map(|options| format!("({})", options.join(" | "))));
        let (types, is_bare) = (self.types(), !tags.name_the_type());
        if is_bare && self.brackets_begin_json(enforcement == Enforcement::Strict) {
            limits.extend(
                brackets(types).map(|bracket| format!("~({} {ANY_TEXT})", quoted(bracket))),
            );
        }
        if limits.is_empty() {
            return format!("{ANY_TEXT} {end}");
        }
        let none = if is_bare && types.has(Types::NULL) { r#" | "None""# } else { "" };
        let limits = limits.join(" & ");
        format!("(({ANY_TEXT} & {limits} & ~({ANY_TEXT} {end} {ANY_TEXT})){none}) {padding} {end}")
    }

    pub fn reading(&self, is_strict: bool) -> Reading {
        let scalar = |branch: &Branch| {
            let types = branch.types.without(Types::STRING.or(Types::CONTAINERS));
            let of_part = |part: &&Value| {
                let mut limits = limits(part);
                limits.retain(|_, limit| !limit.is_string());
                if let Some(Value::Array(values)) = limits.get_mut("enum") {
                    values.retain(|value| types.has(Types::of(value)));
                }
                limits.into()
            };
            (types != Types::NONE).then(|| (types, branch.parts.iter().map(of_part).collect()))
        };
        Reading {
            types: self.types(),
            brackets_begin_json: self.brackets_begin_json(is_strict),
            scalars: self.branches.iter().filter_map(scalar).collect(),
        }
    }
}

impl Reading {
    pub fn begins_with_bracket(&self, text: &str) -> bool {
        brackets(self.types).any(|bracket| text.starts_with(bracket))
    }

    /// The JSON value that `text` represents, or `None` if it is a string.
    pub fn as_json<'t>(&self, text: &'t str) -> Option<&'t str> {
        let json =
            PYTHON_WORDS.iter().find(|(word, _)| *word == text).map_or(text, |(_, json)| json);
        let value: Value = serde_json::from_str(json).ok()?;
        let is_allowed = |(types, parts): &(Types, Vec<Value>)| {
            types.has(Types::of(&value)) && parts.iter().all(|part| is_within(part, &value))
        };
        let is_scalar = text.len() <= MAX_SCALAR_BYTES && text.trim() == text;
        (self.begins_with_bracket(text) || is_scalar && self.scalars.iter().any(is_allowed))
            .then_some(json)
    }
}

fn brackets(types: Types) -> impl Iterator<Item = &'static str> {
    let all = [(Types::ARRAY, "["), (Types::OBJECT, "{")].into_iter();
    all.filter(move |(container, _)| types.has(*container)).map(|(_, bracket)| bracket)
}

/// Whether a number, a boolean or null satisfies the constraints of `part`.
fn is_within(part: &Value, value: &Value) -> bool {
    let holds = |keyword: &str, test: fn(f64, f64) -> bool| {
        value.as_f64().zip(part[keyword].as_f64()).is_none_or(|(value, limit)| test(value, limit))
    };
    let is_equal =
        |choice: &Value| choice == value || value.is_number() && choice.as_f64() == value.as_f64();
    choices(part).is_none_or(|choices| choices.iter().any(is_equal))
        && holds("minimum", |value, limit| value >= limit)
        && holds("maximum", |value, limit| value <= limit)
        && holds("exclusiveMinimum", |value, limit| value > limit)
        && holds("exclusiveMaximum", |value, limit| value < limit)
        && holds("multipleOf", |value, step| (value / step - (value / step).round()).abs() < 1e-9)
}

/// An expression for each constraint that `part` puts on a string.
fn string_limits(part: &Value) -> Vec<String> {
    let mut limits = Vec::new();
    if let Some(choices) = choices(part) {
        let choices: Vec<String> = choices.iter().filter_map(Value::as_str).map(quoted).collect();
        limits.push(format!("({})", choices.join(" | ")));
    }
    let [least, most] = ["minLength", "maxLength"].map(|key| part[key].as_u64());
    if least.or(most).is_some() {
        let most = most.map_or(String::new(), |most| most.to_string());
        limits.push(format!("/(?s:.){{{},{most}}}/", least.unwrap_or(0)));
    }
    if let Some(pattern) = part["pattern"].as_str() {
        let options: Vec<String> = alternatives(pattern).into_iter().map(searched).collect();
        limits.push(format!("({})", options.join(" | ")));
    }
    limits
}

/// An expression for the strings in which `pattern` matches: anywhere, unless it is anchored.
fn searched(pattern: &str) -> String {
    let (before, inner) = pattern.strip_prefix('^').map_or((ANY_TEXT, pattern), |rest| ("", rest));
    let is_unescaped =
        |rest: &&str| (rest.len() - rest.trim_end_matches('\\').len()).is_multiple_of(2);
    let anchored = inner.strip_suffix('$').filter(is_unescaped);
    let (inner, after) = anchored.map_or((inner, ANY_TEXT), |rest| (rest, ""));
    format!("({before} /(?:{})/ {after})", llguidance::regex_to_lark(inner, "dw"))
}

/// Splits a pattern at each `|` outside its groups and classes, since each part has its own anchors.
fn alternatives(pattern: &str) -> Vec<&str> {
    let (mut depth, mut in_class, mut is_escaped) = (0, false, false);
    let is_divider = |character| {
        match character {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '[' | ']' => in_class = character == '[',
            _ if in_class => {}
            '(' => depth += 1,
            ')' => depth -= 1,
            _ => return character == '|' && depth == 0,
        }
        false
    };
    // A flag such as `(?i)` also applies to the later alternatives, so such a pattern is not split.
    if pattern.starts_with("(?i)") { vec![pattern] } else { pattern.split(is_divider).collect() }
}
