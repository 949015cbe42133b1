//! `wingbeat launch`, which replaces itself with Triton or the proxy (`exec`), so that signals and
//! the exit status are those of the server itself.

mod health;
mod repository;

use std::env;
use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::Args;
use clap::error::ErrorKind;
use repository::Repository;
use wingbeat_device::Gpus;

use super::init;
use crate::config::CommandLine;
use crate::config::engine::EngineOptions;

const TRITON_OPTIONS: [&str; 3] = [
    // The engine makes its own copies to a GPU, so Triton's memory pools would go unused.
    "--pinned-memory-pool-byte-size=0",
    // Keep-alive pings detect a frozen or vanished client within two minutes; the default is two
    // hours.
    "--grpc-keepalive-time=100000",
    "--grpc-http2-max-pings-without-data=0",
];

#[derive(Args)]
#[command(arg_required_else_help = true)]
#[command(override_usage = "wingbeat launch triton [TRITONSERVER'S OPTIONS]
       wingbeat launch proxy [WINGBEAT SERVE'S OPTIONS]
       wingbeat launch health HOST:PORT
       wingbeat launch ready HOST:PORT")]
#[command(after_help = "\
The first two serve the model repository $WINGBEAT_REPOSITORY, from `wingbeat init` or FauxPilot,
or else the models of $WINGBEAT_CONFIG or $WINGBEAT_MODEL. `tritonserver` is found on the PATH, and the backend in the
release that holds this program. If $WINGBEAT_PUBLISHED_ON is a loopback address, the proxy gets --no-auth.

`health` fails unless the engine behind that HTTP port of Triton would serve a request.
`ready` also fails while Triton is draining, which is while its $WINGBEAT_DRAIN_FILE exists.")]
pub struct Arguments {
    /// triton, proxy, health or ready, and then its own arguments
    // As one list, all that follows the first word is passed on, `--help` included.
    #[arg(value_name = "WHAT", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

pub fn run(Arguments { words }: Arguments) -> Result<()> {
    let (what, rest) = words.split_first().expect("one word is required");
    let mut server = match (what.to_str(), rest) {
        (Some("triton"), _) => triton(rest)?,
        (Some("proxy"), _) => proxy()?,
        (Some("health"), [address]) => return health::check(&address.to_string_lossy(), "live"),
        (Some("ready"), [address]) => return health::check(&address.to_string_lossy(), "ready"),
        (Some("health" | "ready"), _) => misused("give the HOST:PORT of Triton's HTTP port"),
        _ => misused("launch takes triton, proxy, health or ready; see --help"),
    };
    let error = server.args(rest).exec();
    Err(error).with_context(|| format!("cannot run {}", server.get_program().display()))
}

fn misused(problem: &str) -> ! {
    clap::Error::raw(ErrorKind::InvalidValue, format!("{problem}\n")).exit()
}

fn triton(options: &[OsString]) -> Result<Command> {
    let (program, repository) = locate()?;
    let mut triton = command("tritonserver".as_ref(), &repository)?;
    let folders = match own_repository()? {
        Some(folder) => vec![folder],
        None => repository.for_triton(!controls_models(options))?,
    };
    for folder in folders {
        triton.arg("--model-repository").arg(folder);
    }
    triton.arg("--backend-directory").arg(release(&program).join("backends")).args(TRITON_OPTIONS);
    triton.args((0..visible_gpus()).map(|gpu| format!("--cuda-memory-pool-byte-size={gpu}:0")));
    Ok(triton)
}

/// Whether the operator reloads models or brings further ones. A text model that they do not know
/// of would then keep old weights in memory, or take the name of one of theirs.
fn controls_models(options: &[OsString]) -> bool {
    let names = ["--model-control-mode", "--model-repository", "--model-store"];
    options.iter().any(|option| names.iter().any(|name| option.to_string_lossy().starts_with(name)))
}

/// The shipped repository has one model, and takes only variables. For more, this writes another.
fn own_repository() -> Result<Option<PathBuf>> {
    if named_repository().is_some() {
        return Ok(None);
    }
    let command_line = CommandLine::<EngineOptions>::empty();
    let (has_file, config) = (command_line.has_config_file(), command_line.resolve()?);
    if !has_file && config.models.len() == 1 {
        return Ok(None);
    }
    let configs = init::configs(config)?;
    repository::write_private(&configs, &configs).map(Some)
}

fn named_repository() -> Option<OsString> {
    env::var_os("WINGBEAT_REPOSITORY").filter(|path| !path.is_empty())
}

/// At least as many as Triton will see. Triton creates a memory pool on each GPU unless told not
/// to, and ignores settings for GPUs that do not exist.
fn visible_gpus() -> usize {
    env::var("CUDA_VISIBLE_DEVICES").map_or(Gpus::MOST, |list| list.split(',').count())
}

fn proxy() -> Result<Command> {
    let (program, repository) = locate()?;
    let mut proxy = command(program.as_ref(), &repository)?;
    proxy.arg("serve");
    let is_decided = env::var_os("WINGBEAT_NO_AUTH").is_some_and(|value| !value.is_empty());
    if is_published_on_loopback() && !is_decided {
        proxy.env("WINGBEAT_NO_AUTH", "true");
    }
    Ok(proxy)
}

/// In a container the proxy listens on 0.0.0.0, wherever the host publishes its port. The compose
/// files pass that address on, since compose itself cannot test a variable's value.
fn is_published_on_loopback() -> bool {
    let address = env::var("WINGBEAT_PUBLISHED_ON").unwrap_or_default();
    address.trim().trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Finds this program's executable, and the repository to serve.
fn locate() -> Result<(PathBuf, Repository)> {
    let program = env::current_exe().context("cannot find this program's own file")?;
    let path =
        named_repository().map_or_else(|| release(&program).join("model_repository"), Into::into);
    Ok((program, Repository::read(&path)?))
}

/// The executable is in the release's `bin` folder.
fn release(program: &Path) -> &Path {
    program.ancestors().nth(2).unwrap_or(Path::new("/"))
}

fn command(program: &OsStr, repository: &Repository) -> Result<Command> {
    let mut command = Command::new(program);
    // Compose hands over a setting that the user left blank as an empty variable.
    for (name, value) in env::vars_os() {
        if value.is_empty() && name.as_encoded_bytes().starts_with(b"WINGBEAT_") {
            command.env_remove(name);
        }
    }
    command.envs(repository.models()?.map(|list| ("WINGBEAT_MODEL", list)));
    Ok(command)
}
