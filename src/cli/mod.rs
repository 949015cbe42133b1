//! The `wingbeat` program: one file per subcommand.

use std::process::ExitCode;

/// Runs the `wingbeat` program with the process's arguments.
pub fn run() -> ExitCode {
    todo!()
}
