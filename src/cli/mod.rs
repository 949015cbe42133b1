//! The `wingbeat` program: one file per subcommand.

mod addresses;
mod advice;
mod bench;
mod check;
mod complete;
mod init;
mod launch;
mod logging;
mod lsp;
mod models;
mod pull;
mod remote;
mod serve;
mod source;
mod status;
mod stored_key;
mod table;
mod variables;

use std::io::Write;
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use log::LevelFilter;
use logging::Log;
use variables::{blame_variable, without_unusable_variables};

/// A code-completion server whose answer never changes with load
#[derive(Parser)]
#[command(name = "wingbeat", version, propagate_version = true)]
#[command(after_help = "WINGBEAT_LOG sets how much is logged: error, warn, info or debug.")]
struct Program {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve completions to editors over HTTP
    Serve(serve::Arguments),
    /// Run the language server, which an editor starts to get suggestions
    Lsp(lsp::Arguments),
    /// Print one suggestion for a place in a file
    Complete(complete::Arguments),
    /// Show a running server's models, its memory and your recent requests
    Status(status::Arguments),
    /// Download a model, or update it to its latest commit
    Pull(pull::Arguments),
    /// List the models on disk, with their sizes
    Models,
    /// Measure speed and accuracy
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Write a Triton model repository
    Init(init::Arguments),
    /// Start Triton or the proxy on a model repository, or check on Triton
    Launch(launch::Arguments),
    /// Test every operation of a device against the plain reference
    Check(check::Arguments),
    /// Print the script that lets a shell complete this program's commands and flags
    Completions {
        /// The shell that is to read it
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

/// Runs the `wingbeat` program with the process's arguments.
pub fn run() -> ExitCode {
    let program = parse().unwrap_or_else(|error| with_tip(error).exit());
    let log = match program.command {
        Command::Serve(_) => Log::queued(LevelFilter::Info),
        Command::Complete(_) => Log::direct(LevelFilter::Warn),
        _ => Log::direct(LevelFilter::Info),
    };
    let outcome = match program.command {
        Command::Serve(arguments) => serve::run(arguments),
        Command::Lsp(arguments) => lsp::run(arguments),
        Command::Complete(arguments) => complete::run(arguments),
        Command::Status(arguments) => status::run(arguments),
        Command::Pull(arguments) => pull::run(&arguments),
        Command::Models => models::run(),
        Command::Bench(benchmark) => bench::run(benchmark),
        Command::Init(arguments) => init::run(arguments),
        Command::Launch(arguments) => launch::run(arguments),
        Command::Check(arguments) => check::run(arguments),
        Command::Completions { shell } => print_completions(shell),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log.fatal(&error);
            ExitCode::FAILURE
        }
    }
}

fn parse() -> Result<Program, clap::Error> {
    let is_typed = |flag: &str| {
        let mut words = std::env::args_os();
        words.any(|word| word.to_string_lossy().split('=').next() == Some(&format!("--{flag}")))
    };
    let matches = without_unusable_variables(Program::command()).try_get_matches();
    Program::from_arg_matches(&matches.map_err(|error| blame_variable(error, is_typed))?)
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // The library panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Program::command(), "wingbeat", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

/// Adds a tip if the model was given in another server's syntax, such as `-m MODEL`.
fn with_tip(mut error: clap::Error) -> clap::Error {
    let serving = std::env::args_os().nth(1).is_some_and(|first| first == "serve");
    let names_model = match error.get(ContextKind::InvalidArg) {
        Some(ContextValue::String(word)) if error.kind() == ErrorKind::UnknownArgument => {
            matches!(&**word, "-m" | "--model") || (serving && !word.starts_with('-'))
        }
        _ => false,
    };
    if names_model {
        let tip = "name a model as in 'wingbeat serve --model HUB_ID|DIR'";
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}
