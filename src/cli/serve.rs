//! `wingbeat serve`.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::available_parallelism;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, value_parser};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;

use super::addresses::Claimed;
use super::lineup::{self, Given, Lineup, triton_name};
use super::source::Source;
use crate::flags;
use crate::proxy::{self, Access, Completer, Proxy, Users};

/// Relaying tokens is light work, and on a small machine the model needs every core.
const CORES_PER_HTTP_THREAD: usize = 8;

pub type Arguments = Given<ServeFlags>;

#[derive(Args)]
#[command(after_help = "Examples:
  wingbeat serve --model HuggingFaceTB/SmolLM2-135M-Instruct
  wingbeat serve --host 0.0.0.0 --api-key KEY --quantize int8
  wingbeat serve --model code=Qwen/Qwen2.5-Coder-0.5B --model chat=Qwen/Qwen3-4B --users users.txt
  wingbeat serve --triton localhost:8001 --model Qwen/Qwen2.5-Coder-1.5B")]
pub struct ServeFlags {
    #[command(flatten)]
    _server: ServerFlags,
    #[command(flatten)]
    _model: ModelFlags,
}

#[derive(Args)]
struct ServerFlags {
    /// The address to listen on; localhost is both loopbacks, and 0.0.0.0 lets other machines in
    #[arg(long, env = "WINGBEAT_HOST", value_name = "ADDRESS", default_value = "localhost")]
    host: String,
    /// The port to listen on; 0 takes any free one
    #[arg(long, env = "WINGBEAT_PORT", value_name = "PORT", default_value = "5000")]
    port: u16,
    /// Require this key, as a bearer token or as /key/KEY before the route
    #[arg(long, env = "WINGBEAT_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Require one of the keys in this file, which has a name and a key on each line; SIGHUP rereads it
    #[arg(long, env = "WINGBEAT_USERS", value_name = "FILE")]
    users: Option<PathBuf>,
    /// Let web pages from these origins call the server; * allows all
    #[arg(long, env = "WINGBEAT_ALLOW_ORIGIN", value_name = "ORIGIN,...", value_delimiter = ',', value_parser = proxy::parse_origin)]
    allow_origin: Vec<String>,
    /// Drop a client that takes this long to send a request, or reads nothing for this long
    #[arg(long, env = "WINGBEAT_CLIENT_TIMEOUT", value_name = "SECONDS", default_value = "120", value_parser = value_parser!(u32).range(1..))]
    client_timeout: u32,
    /// How long requests in progress may go on after SIGTERM or Ctrl-C
    #[arg(long, env = "WINGBEAT_DRAIN_TIMEOUT", value_name = "SECONDS", default_value = "25")]
    drain_timeout: u32,
}

#[derive(Args)]
pub struct ModelFlags {
    /// The temperature of requests that name none, next edits aside [default: 0.2 at a cursor; otherwise the model's, or 1]
    #[arg(long, env = "WINGBEAT_TEMPERATURE", value_name = "T", value_parser = parse_temperature, allow_negative_numbers = true)]
    temperature: Option<f32>,
    #[command(flatten)]
    source: Source,
}

pub fn run(arguments: Arguments) -> Result<()> {
    if flags::port_is_a_service_link() {
        log::warn!(
            "ignoring WINGBEAT_PORT, which holds the address of a Kubernetes service and not a port"
        );
    }
    let lineup = Arc::new(arguments.lineup()?);
    let cores = available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.div_ceil(CORES_PER_HTTP_THREAD))
        .thread_name("wingbeat-proxy")
        .enable_all()
        .build()?;
    // On a worker, a new connection is accepted and served with no hand-over between threads.
    let outcome = runtime.block_on(runtime.spawn(serve(lineup.clone())));
    // A model that is still loading is not waited for.
    runtime.shutdown_background();
    outcome?.map_err(|error| lineup.explain(error))
}

async fn serve(lineup: Arc<Lineup>) -> Result<()> {
    let ServerFlags { host, port, api_key, users, allow_origin, client_timeout, drain_timeout } =
        lineup::parse(&lineup.shared)?;
    // The key is checked here, because an error from clap would show it.
    let key = api_key.as_deref().map(proxy::parse_key).transpose();
    let key = key.map_err(|problem| anyhow::anyhow!("--api-key: {problem}"))?;
    let users = users.map(|path| Users::read(&path).map(Arc::new)).transpose()?;
    if let Some(users) = &users {
        tokio::spawn(reread_on(signal(SignalKind::hangup())?, users.clone()));
    }
    let claimed = Claimed::new(&host, port)?;
    let address = claimed.address;
    raise_open_file_limit();
    #[cfg(target_env = "gnu")]
    std::thread::spawn(return_free_memory);

    let mut stop = Box::pin(stop_signal()?);
    let models = tokio::select! {
        opened = spawn_blocking(move || open_models(&lineup)) => opened??,
        () = &mut stop => return Ok(()),
    };
    let access = Access {
        key: key.filter(|key| !key.is_empty()),
        users,
        origins: allow_origin,
        loopback_only: address.ip().is_loopback(),
    };
    if !access.loopback_only && !access.needs_key() {
        log::warn!("anyone who can reach {address} can use the model; set --api-key or --users");
    }
    let listeners = claimed.listen()?;
    for model in &models {
        model.log_defaults();
        log::info!("serving {} at http://{address}", model.name);
    }
    let seconds = |count: u32| Duration::from_secs(count.into());
    let proxy = Proxy::new(models, access, seconds(client_timeout));
    proxy::serve(proxy, listeners, stop, seconds(drain_timeout)).await;
    Ok(())
}

fn open_models(lineup: &Lineup) -> Result<Vec<Completer>> {
    let (mut models, mut servers) = (Vec::new(), Vec::new());
    for flags in lineup.models()? {
        let ModelFlags { temperature, source } = lineup::parse(&flags)?;
        let is_first = !servers.contains(&source.triton);
        models.push(source.open(temperature, &triton_name(&flags, is_first))?);
        servers.push(source.triton);
    }
    Ok(models)
}

async fn reread_on(mut hangup: Signal, users: Arc<Users>) {
    while hangup.recv().await.is_some() {
        let users = users.clone();
        let reread = spawn_blocking(move || match users.reread() {
            Ok(count) => log::info!("reread the users, who have {count} keys"),
            Err(error) => log::error!("keeping the users as they were: {error:#}"),
        });
        reread.await.ok();
    }
}

fn parse_temperature(text: &str) -> Result<f32, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (0.0..=f32::MAX).contains(number));
    number.ok_or("use a number of 0 or more")
}

fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Requests leave glibc's heap full of holes, which it keeps unless it is asked to give them back.
#[cfg(target_env = "gnu")]
fn return_free_memory() {
    loop {
        std::thread::sleep(Duration::from_secs(5));
        // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
        unsafe { libc::malloc_trim(0) };
    }
}

/// The usual soft limit of 1,024 is fewer connections than the queue has places.
fn raise_open_file_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls are given a valid `rlimit`, and a refusal leaves the limit as it was.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}
