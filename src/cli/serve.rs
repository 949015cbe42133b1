//! `wingbeat serve`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::available_parallelism;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Arg, Args};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use wingbeat_server::{Access, Completer, Proxy, Users};
use wingbeat_system::os;

use super::addresses::BoundAddress;
use super::{source, stored_key};
use crate::config::setting::port_is_a_service_link;
use crate::config::{CommandLine, Config, Flags, Options, ServerOptions};

/// Sending tokens to clients is light work, and on a small machine the model needs every core.
const CORES_PER_HTTP_THREAD: usize = 8;
const USERS_POLL: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(after_help = "Examples:
  wingbeat serve --model HuggingFaceTB/SmolLM2-135M-Instruct
  wingbeat serve --host 0.0.0.0 --api-key KEY --quantize int8
  wingbeat serve --model code=Qwen/Qwen2.5-Coder-0.5B --model chat=Qwen/Qwen3-4B --users users.txt
  wingbeat serve --triton localhost:8001 --model Qwen/Qwen2.5-Coder-1.5B")]
pub struct Arguments {
    #[command(flatten)]
    command_line: CommandLine<ServeFlags>,
}

struct ServeFlags;

impl Flags for ServeFlags {
    fn all() -> Vec<Arg> {
        ServerOptions::flags().into_iter().chain(source::model_flags()).collect()
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    if port_is_a_service_link() {
        log::warn!(
            "ignoring WINGBEAT_PORT, which holds the address of a Kubernetes service and not a port"
        );
    }
    let config = arguments.command_line.resolve()?;
    let cores = available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.div_ceil(CORES_PER_HTTP_THREAD))
        .thread_name("wingbeat-proxy")
        .enable_all()
        .build()?;
    // Running on a worker thread lets a new connection be accepted and served without a thread
    // switch.
    let outcome = runtime.block_on(runtime.spawn(serve(config.clone())));
    // A model that is still loading is not waited for.
    runtime.shutdown_background();
    outcome?.map_err(|error| config.explain(error))
}

async fn serve(config: Config) -> Result<()> {
    let options = config.server.clone();
    let hangup = signal(SignalKind::hangup())?;
    let bound = BoundAddress::new(&options.host, options.port)?;
    let address = bound.address;
    let for_metrics =
        options.metrics_address.as_ref().map(|(host, port)| BoundAddress::new(host, *port));
    let for_metrics = for_metrics.transpose().context("cannot use --metrics-address")?;
    let access = access(&options, address)?;
    tokio::spawn(reread_on(hangup, access.users.clone()));
    if let Err(error) = os::raise_open_file_limit() {
        log::warn!("cannot raise the limit on open files: {error}");
    }
    std::thread::spawn(return_free_memory);

    let mut stop = Box::pin(stop_signal()?);
    let models = tokio::select! {
        opened = spawn_blocking(move || open_models(&config)) => opened??,
        () = &mut stop => return Ok(()),
    };
    let listeners = bound.listen()?;
    if let Some(BoundAddress { address, .. }) = &for_metrics {
        log::info!("serving all metrics at http://{address}/metrics");
    }
    let for_metrics = for_metrics.map(BoundAddress::listen).transpose()?.unwrap_or_default();
    for model in &models {
        model.log_defaults();
        log::info!("serving {} at http://{address}", model.name);
    }
    let mut proxy = Proxy::new(models, access, options.client_timeout);
    proxy.logs_requests = options.log_requests;
    let ServerOptions { exit_when_idle, drain_timeout, .. } = options;
    wingbeat_server::serve(proxy, listeners, for_metrics, stop, exit_when_idle, drain_timeout)
        .await;
    Ok(())
}

fn access(options: &ServerOptions, address: SocketAddr) -> Result<Access> {
    let mut access = Access {
        key: options.api_key.clone(),
        users: options.users.as_deref().map(Users::read).transpose()?.map(Arc::new),
        hosts: options.allow_host.clone(),
        origins: options.allow_origin.clone(),
    };
    if access.needs_key() || address.ip().to_canonical().is_loopback() {
        return Ok(access);
    }
    if options.no_auth {
        log::warn!("anyone who can reach {address} can use the model, as --no-auth asks");
        return Ok(access);
    }
    let (key, path) = stored_key::read_or_create()?;
    log::warn!(
        "other machines can reach {address}, so requests need an API key; read it with `cat {}`. \
         --api-key or --users replaces it, and --no-auth turns it off",
        path.display()
    );
    access.key = Some(key);
    Ok(access)
}

fn open_models(config: &Config) -> Result<Vec<Completer>> {
    config.final_models()?.iter().map(source::open).collect()
}

/// Rereads the users file on SIGHUP, and whenever it has changed.
async fn reread_on(mut hangup: Signal, users: Option<Arc<Users>>) {
    let Some(users) = users else {
        while hangup.recv().await.is_some() {
            log::info!("ignoring SIGHUP, since there is no --users file to reread");
        }
        return;
    };
    loop {
        let is_signalled = timeout(USERS_POLL, hangup.recv()).await.is_ok_and(|it| it.is_some());
        let users = users.clone();
        let reread = spawn_blocking(move || {
            if is_signalled || users.has_changed() {
                match users.reread() {
                    Ok(count) => log::info!("reread the users, who have {count} keys"),
                    Err(error) => log::error!("keeping the users as they were: {error:#}"),
                }
            }
        });
        reread.await.ok();
    }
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

/// Finished requests leave free pages all over the heap.
fn return_free_memory() {
    loop {
        std::thread::sleep(std::time::Duration::from_secs(5));
        os::release_free_heap();
    }
}
