//! The `wingbeat` program: one file per subcommand.

mod bench;
mod check;
mod complete;
mod init;
mod serve;
mod source;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use log::LevelFilter;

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
    /// Print one suggestion for a place in a file
    Complete(complete::Arguments),
    /// Measure speed and accuracy
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Write a Triton model repository
    Init(init::Arguments),
    /// Test every operation of a device against the plain reference
    Check(check::Arguments),
}

/// Runs the `wingbeat` program with the process's arguments.
pub fn run() -> ExitCode {
    let program = Program::parse();
    start_logging(match program.command {
        Command::Complete(_) => LevelFilter::Warn,
        _ => LevelFilter::Info,
    });
    let outcome = match program.command {
        Command::Serve(arguments) => serve::run(arguments),
        Command::Complete(arguments) => complete::run(arguments),
        Command::Bench(benchmark) => bench::run(benchmark),
        Command::Init(arguments) => init::run(arguments),
        Command::Check(arguments) => check::run(arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Only this crate logs: at their finer levels, libraries write out prompts and headers.
fn start_logging(usual: LevelFilter) {
    let level = std::env::var("WINGBEAT_LOG").ok().and_then(|level| level.parse().ok());
    env_logger::Builder::new()
        .filter_module("wingbeat", level.unwrap_or(usual))
        .format_target(false)
        .init();
}
