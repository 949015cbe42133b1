//! The variables that clap reads itself, for the flags that are not settings of the server.

use std::env;

use clap::error::{ContextKind, ContextValue};
use clap::{Command, Error};

use crate::config::setting::{port_is_a_service_link, variable_name};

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

/// Ignores the variables that are empty, as they often are in environment files, and a
/// `WINGBEAT_PORT` that Kubernetes has set.
pub fn without_unusable_variables(command: Command) -> Command {
    let command = command.mut_args(|flag| {
        let is_empty = flag.get_env().and_then(env::var_os).is_some_and(|value| value.is_empty());
        let is_service_link = flag.get_id() == "port" && port_is_a_service_link();
        if is_empty || is_service_link { flag.env(None) } else { flag }
    });
    command.mut_subcommands(without_unusable_variables)
}
