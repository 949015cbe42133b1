//! Flags that are kept as text, since they also come from variables, files and Triton's parameters.

use std::collections::BTreeMap;
use std::env;

use clap::error::{ContextKind, ContextValue};
use clap::{Arg, ArgAction, Args, Command, Error};

/// Each flag's name, without the leading dashes, and its value. A switch is `true` or `false`.
pub type Flags = BTreeMap<String, String>;

pub fn command_of<T: Args>() -> Command {
    T::augment_args(Command::new("flags"))
}

pub fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| flag.get_long() == Some(name))
}

/// Those of `flags` that `T` has.
pub fn of<T: Args>(flags: &Flags) -> Flags {
    let command = command_of::<T>();
    flags.clone().into_iter().filter(|(name, _)| find(&command, name).is_some()).collect()
}

/// A flag that is left out is taken from its variable. An error is one line.
pub fn parse<T: Args>(flags: &Flags) -> Result<T, String> {
    let matches = matches(without_idle_variables(command_of::<T>()), flags)?;
    T::from_arg_matches(&matches).map_err(|error| one_line(&error))
}

pub fn check(flag: &Arg, value: &str) -> Result<(), String> {
    let name = flag.get_long().unwrap_or_default();
    let alone = Command::new("flags").arg(flag.clone().env(None));
    matches(alone, &Flags::from([(name.into(), value.into())])).map(drop)
}

fn matches(command: Command, flags: &Flags) -> Result<clap::ArgMatches, String> {
    let command = command.mut_args(|flag| match flag.get_action() {
        ArgAction::SetTrue => flag.action(ArgAction::Set).default_value("false"),
        _ => flag,
    });
    let words = flags.iter().map(|(name, value)| format!("--{name}={value}"));
    let matches = command.no_binary_name(true).disable_help_flag(true).try_get_matches_from(words);
    matches.map_err(|error| one_line(&blame_variable(error, |name| flags.contains_key(name))))
}

fn one_line(error: &Error) -> String {
    let text = error.to_string();
    let lines = text.lines().take_while(|line| !line.starts_with("Usage"));
    let lines: Vec<_> = lines.map(str::trim).filter(|line| !line.is_empty()).collect();
    lines.join("; ").replace("'--", "'").trim_start_matches("error: ").into()
}

pub fn variable(flag: &str) -> String {
    format!("WINGBEAT_{}", flag.to_ascii_uppercase().replace('-', "_"))
}

/// Puts the variable in its flag's place in an error, if that is where the bad value came from.
pub fn blame_variable(mut error: Error, is_given: impl Fn(&str) -> bool) -> Error {
    let Some(ContextValue::String(usage)) = error.get(ContextKind::InvalidArg) else {
        return error;
    };
    let flag = usage.split([' ', '=']).next().unwrap_or_default().trim_start_matches("--");
    let name = variable(flag);
    if error.get(ContextKind::InvalidValue).is_some()
        && !is_given(flag)
        && env::var_os(&name).is_some()
    {
        error.insert(ContextKind::InvalidArg, ContextValue::String(name));
    }
    error
}

/// Kubernetes sets `WINGBEAT_PORT` to such an address beside a service that is named `wingbeat`.
pub fn port_is_a_service_link() -> bool {
    env::var(variable("port")).is_ok_and(|value| value.starts_with("tcp://"))
}

/// Environment files often list a variable with no value.
pub fn without_idle_variables(command: Command) -> Command {
    let command = command.mut_args(|flag| {
        let is_empty = flag.get_env().and_then(env::var_os).is_some_and(|value| value.is_empty());
        let is_link = flag.get_long() == Some("port") && port_is_a_service_link();
        if is_empty || is_link { flag.env(None) } else { flag }
    });
    command.mut_subcommands(without_idle_variables)
}
