//! Each setting is declared once, with the code that parses it into its typed field. Its flag, its
//! variable, its key in the config file and its Triton parameter all come from that declaration.

use std::collections::BTreeMap;
use std::env;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::{Arg, ArgAction, ArgMatches};

pub struct Setting<T> {
    /// The flag's name, without its dashes.
    pub name: &'static str,
    pub form: Form,
    pub help: &'static str,
    /// Parses a value into its field. An error says what the value should look like.
    pub set: fn(&mut T, &str) -> Result<(), String>,
}

/// How a flag takes its value, and what the help calls that value.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Switch,
    Value(&'static str),
    /// The flag may be repeated, and its values are joined with commas.
    List(&'static str),
    /// No error shows the value.
    Secret(&'static str),
}

/// The values from one source, such as the command line, keyed by setting name.
pub type Layer = BTreeMap<String, Assignment>;

#[derive(Clone)]
pub struct Assignment {
    pub text: String,
    pub origin: Origin,
}

#[derive(Clone)]
pub enum Origin {
    Flag,
    Variable,
    /// The config file's path and line.
    File(String),
    /// A parameter in a Triton model's config.
    Parameter,
}

/// A struct whose fields are set by name.
pub trait Options: Default + 'static {
    const SETTINGS: &'static [Setting<Self>];

    fn setting(name: &str) -> Option<&'static Setting<Self>> {
        Self::SETTINGS.iter().find(|setting| setting.name == name)
    }

    fn flags() -> Vec<Arg> {
        Self::SETTINGS.iter().map(Setting::flag).collect()
    }

    /// Takes this struct's settings from `layer`, and ignores the others.
    fn from_layer(layer: &Layer) -> Result<Self> {
        let mut options = Self::default();
        for setting in Self::SETTINGS {
            let Some(assignment) = layer.get(setting.name) else { continue };
            (setting.set)(&mut options, &assignment.text)
                .map_err(|problem| setting.invalid(assignment, &problem))?;
        }
        Ok(options)
    }
}

impl<T: Options> Setting<T> {
    fn flag(&'static self) -> Arg {
        let help = format!("{} [env: {}]", self.help, variable_name(self.name));
        let flag = Arg::new(self.name).long(self.name).help(help);
        let checked = |text: &str| (self.set)(&mut T::default(), text).map(|()| text.to_owned());
        match self.form {
            Form::Switch => flag.action(ArgAction::SetTrue),
            Form::Value(name) => {
                flag.value_name(name).value_parser(checked).allow_negative_numbers(true)
            }
            Form::List(name) => {
                flag.value_name(name).value_parser(checked).action(ArgAction::Append)
            }
            // An error from clap would show the value, so it is checked only when it is parsed.
            Form::Secret(name) => flag.value_name(name),
        }
    }

    fn invalid(&self, Assignment { text, origin }: &Assignment, problem: &str) -> anyhow::Error {
        let name = self.name;
        let invalid = match self.form {
            Form::Secret(_) => "invalid value".into(),
            _ => format!("invalid value '{text}'"),
        };
        match origin {
            Origin::Flag => anyhow!("{invalid} for '--{name}': {problem}"),
            Origin::Variable => anyhow!("{invalid} for {}: {problem}", variable_name(name)),
            Origin::File(place) => anyhow!("{place}: {invalid} for '{name}': {problem}"),
            Origin::Parameter => anyhow!("{invalid} for the parameter '{name}': {problem}"),
        }
    }
}

/// The values of those `flags` that are on the command line.
pub fn from_command_line(flags: &[Arg], matches: &ArgMatches) -> Layer {
    let given = |flag: &Arg| {
        let name = flag.get_id().as_str();
        let text = match flag.get_action() {
            ArgAction::SetTrue => matches.get_flag(name).then(|| "true".into())?,
            _ => Vec::from_iter(matches.get_many::<String>(name)?.map(String::as_str)).join(","),
        };
        Some((name.into(), Assignment { text, origin: Origin::Flag }))
    };
    flags.iter().filter_map(given).collect()
}

/// The values of those `flags` whose environment variables are set. Environment files often list a
/// variable with no value, so an empty one does not count.
pub fn from_variables(flags: &[Arg]) -> Layer {
    let given = |flag: &Arg| {
        let name = flag.get_id().as_str();
        let text = env::var_os(variable_name(name))?.to_string_lossy().into_owned();
        let is_ignored = text.is_empty() || (name == "port" && port_is_a_service_link());
        (!is_ignored).then(|| (name.into(), Assignment { text, origin: Origin::Variable }))
    };
    flags.iter().filter_map(given).collect()
}

pub fn variable_name(flag: &str) -> String {
    format!("WINGBEAT_{}", flag.to_ascii_uppercase().replace('-', "_"))
}

/// Kubernetes sets `WINGBEAT_PORT` to such an address beside a service that is named `wingbeat`.
pub fn port_is_a_service_link() -> bool {
    env::var(variable_name("port")).is_ok_and(|value| value.starts_with("tcp://"))
}

pub fn parse_number<N>(text: &str, range: RangeInclusive<N>) -> Result<N, String>
where
    N: FromStr + PartialOrd + Display,
{
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("use a whole number from {} to {}", range.start(), range.end()))
}

pub fn parse_seconds(text: &str, least: u32) -> Result<Duration, String> {
    parse_number(text, least..=u32::MAX).map(|seconds| Duration::from_secs(seconds.into()))
}

/// Parses a number of seconds, where 0 means no timeout.
pub fn parse_timeout(text: &str) -> Result<Option<Duration>, String> {
    parse_seconds(text, 0).map(|time| Some(time).filter(|time| !time.is_zero()))
}

pub fn parse_switch(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "off" | "0" => Ok(false),
        _ => Err("use true or false".into()),
    }
}

/// Parses each item of a comma-separated list.
pub fn parse_list(
    text: &str,
    parse_item: fn(&str) -> Result<String, &'static str>,
) -> Result<Vec<String>, String> {
    let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    Ok(items.map(parse_item).collect::<Result<_, _>>()?)
}
