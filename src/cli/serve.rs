//! `wingbeat serve`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::thread::available_parallelism;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_blocking;

use super::source::Source;
use crate::proxy::{self, Access, Proxy};

/// Relaying tokens is light work, and on a small machine the model needs every core.
const CORES_PER_HTTP_THREAD: usize = 8;
const BACKLOG: u32 = 4096;

#[derive(Args)]
#[command(after_help = "Examples:
  wingbeat serve --model HuggingFaceTB/SmolLM2-135M-Instruct
  wingbeat serve --host 0.0.0.0 --api-key KEY --quantize int8
  wingbeat serve --triton localhost:8001 --model Qwen/Qwen2.5-Coder-1.5B")]
pub struct Arguments {
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, env = "WINGBEAT_HOST", value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes any free one
    #[arg(long, env = "WINGBEAT_PORT", value_name = "PORT", default_value = "5000")]
    port: u16,
    /// Require this key, as a bearer token or as /key/KEY before the route
    #[arg(long, env = "WINGBEAT_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Let web pages from these origins call the server; * allows all
    #[arg(long, env = "WINGBEAT_ALLOW_ORIGIN", value_name = "ORIGIN,...", value_delimiter = ',', value_parser = proxy::parse_origin)]
    allow_origin: Vec<String>,
    /// Drop a client that takes this long to send a request, or reads nothing for this long
    #[arg(long, env = "WINGBEAT_CLIENT_TIMEOUT", value_name = "SECONDS", default_value = "120", value_parser = value_parser!(u32).range(1..))]
    client_timeout: u32,
    /// How long requests in progress may go on after SIGTERM or Ctrl-C
    #[arg(long, env = "WINGBEAT_DRAIN_TIMEOUT", value_name = "SECONDS", default_value = "25")]
    drain_timeout: u32,
    /// The temperature of requests that name none, next edits aside [default: 0.2 at a cursor; otherwise the model's, or 1]
    #[arg(long, env = "WINGBEAT_TEMPERATURE", value_name = "T", value_parser = parse_temperature, allow_negative_numbers = true)]
    temperature: Option<f32>,
    #[command(flatten)]
    source: Source,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let cores = available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.div_ceil(CORES_PER_HTTP_THREAD))
        .thread_name("wingbeat-proxy")
        .enable_all()
        .build()?;
    // On a worker, a new connection is accepted and served with no hand-over between threads.
    let outcome = runtime.block_on(runtime.spawn(serve(arguments)));
    // A model that is still loading is not waited for.
    runtime.shutdown_background();
    outcome?
}

async fn serve(arguments: Arguments) -> Result<()> {
    let Arguments {
        host,
        port,
        api_key,
        allow_origin,
        client_timeout,
        drain_timeout,
        temperature,
        source,
    } = arguments;
    // The key is checked here, because an error from clap would show it.
    let key = api_key.as_deref().map(proxy::parse_key).transpose().map_err(anyhow::Error::msg)?;
    let address = resolve(&host, port)?;
    let refused = || format!("cannot listen on {address}; choose another --port or --host");
    let socket = proxy::bind(address).with_context(refused)?;
    raise_open_file_limit();
    #[cfg(target_env = "gnu")]
    std::thread::spawn(return_free_memory);

    let mut stop = Box::pin(stop_signal()?);
    let completer = tokio::select! {
        opened = spawn_blocking(move || source.open(temperature)) => opened??,
        () = &mut stop => return Ok(()),
    };
    let access = Access {
        key: key.filter(|key| !key.is_empty()),
        origins: allow_origin,
        loopback_only: address.ip().is_loopback(),
    };
    if !access.loopback_only && access.key.is_none() {
        log::warn!("anyone who can reach {address} can use the model; set --api-key");
    }
    let listener = socket.listen(BACKLOG).with_context(refused)?;
    completer.log_defaults();
    log::info!("serving {} at http://{}", completer.text.card.name, listener.local_addr()?);
    let seconds = |count: u32| Duration::from_secs(count.into());
    let proxy = Proxy::new(completer, access, seconds(client_timeout));
    proxy::serve(proxy, listener, stop, seconds(drain_timeout)).await;
    Ok(())
}

fn parse_temperature(text: &str) -> Result<f32, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (0.0..=f32::MAX).contains(number));
    number.ok_or("use a number of 0 or more")
}

/// Prefers IPv4, which is what editors try for `localhost`.
fn resolve(host: &str, port: u16) -> Result<SocketAddr> {
    let addresses = (host.trim().trim_matches(['[', ']']), port).to_socket_addrs();
    let address = addresses.ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    address.with_context(|| {
        format!("--host takes an address such as 127.0.0.1 or 0.0.0.0, with no port, not {host:?}")
    })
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
