//! The variables that clap reads itself, for the flags that are not settings of the server.

use std::env;

use clap::error::{ContextKind, ContextValue};
use clap::{Command, Error};

use crate::config::setting::variable_name;

/// Makes an error name the variable instead of its flag, if the bad value came from the variable.
pub fn blame_variable(mut error: Error, is_given: impl Fn(&str) -> bool) -> Error {
    let Some(ContextValue::String(usage)) = error.get(ContextKind::InvalidArg) else {
        return error;
    };
    let flag = usage.split([' ', '=']).next().unwrap_or_default().trim_start_matches("--");
    let name = variable_name(flag);
    if error.get(ContextKind::InvalidValue).is_some()
        && !is_given(flag)
        && env::var_os(&name).is_some()
    {
        error.insert(ContextKind::InvalidArg, ContextValue::String(name));
    }
    error
}

/// Environment files often list a variable with no value.
pub fn without_idle_variables(command: Command) -> Command {
    let command = command.mut_args(|flag| {
        let is_empty = flag.get_env().and_then(env::var_os).is_some_and(|value| value.is_empty());
        if is_empty { flag.env(None) } else { flag }
    });
    command.mut_subcommands(without_idle_variables)
}
