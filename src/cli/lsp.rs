//! `wingbeat lsp`.

use std::env;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use wingbeat_lsp::{LocalServer, Options, Server};

use super::stored_key::state_folder;
use crate::config::setting::variable_name;

/// A server that was started for an editor exits this long after the last editor has closed.
const EXIT_WHEN_IDLE_SECONDS: u64 = 15 * 60;
/// While an editor is open but unused, the server gives its cache's memory back after this long.
const IDLE_TIMEOUT_SECONDS: u64 = 30 * 60;

#[derive(Args)]
#[command(
    after_help = "An editor runs this command, and speaks LSP on its standard input and output.
The server that it starts also reads the WINGBEAT_* variables of `wingbeat serve`."
)]
pub struct Arguments {
    /// The address of a Wingbeat server [default: this machine's, which is started if needed]
    #[arg(long, env = "WINGBEAT_URL", hide_env_values = true)]
    url: Option<String>,
    /// The key that the server needs, if any
    #[arg(long, env = "WINGBEAT_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// The model to start this machine's server with, or to ask for on a server that has several
    #[arg(long)]
    model: Option<String>,
    /// The port of this machine's server
    #[arg(long, env = "WINGBEAT_PORT", default_value_t = 5000)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Send only the file that is being edited, and read no others
    #[arg(long, env = "WINGBEAT_NO_OTHER_FILES")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    no_other_files: bool,
    /// Has no effect; Copilot's plugins and some other clients always pass it
    #[arg(long)]
    stdio: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let server = match &arguments.url {
        Some(url) => Server::Remote(url.clone()),
        None => Server::Local(Box::new(local_server(&arguments)?)),
    };
    let Arguments { api_key, model, no_other_files, .. } = arguments;
    wingbeat_lsp::run(Options { server, api_key, model, quotes_other_files: !no_other_files })
}

fn local_server(Arguments { port, model, .. }: &Arguments) -> Result<LocalServer> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["serve", "--host=localhost", &format!("--port={port}")]);
    command.args(model.iter().map(|model| format!("--model={model}")));
    let mut seconds_for = |flag: &str, default: u64| {
        let variable = env::var(variable_name(flag)).ok().filter(|text| !text.is_empty());
        if variable.is_none() {
            command.arg(format!("--{flag}={default}"));
        }
        let seconds = variable.and_then(|text| text.trim().parse().ok());
        Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(default))
    };
    let idle_exit = seconds_for("exit-when-idle", EXIT_WHEN_IDLE_SECONDS);
    seconds_for("idle-timeout", IDLE_TIMEOUT_SECONDS);
    let folder = state_folder().context(
        "there is no home folder for the server's log; set XDG_STATE_HOME, or pass --url",
    )?;
    Ok(LocalServer {
        port: *port,
        command,
        log: folder.join(format!("server-{port}.log")),
        idle_exit,
    })
}
