//! Connections: accepting them, dropping those that stall, and draining them at the end.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use futures_util::future::{OptionFuture, join_all, select_all};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

use super::routes;
use crate::completion::limits;
use crate::{Completer, Proxy};

/// After the drain timeout, streams get this long to send their final error.
const FINAL_ERROR_TIMEOUT: Duration = Duration::from_secs(1);
/// A failed accept is followed by this pause, since it nearly always means that file descriptors
/// have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

/// Serves until `stop` is ready, or no client has been connected for `exit_when_idle`. It then
/// gives the requests in progress `drain_timeout` to finish.
pub async fn serve(
    proxy: Proxy,
    listeners: Vec<TcpListener>,
    for_metrics: Vec<TcpListener>,
    stop: impl Future<Output = ()>,
    exit_when_idle: Option<Duration>,
    drain_timeout: Duration,
) {
    let proxy = Arc::new(proxy);
    let mut routers = vec![routes::router(proxy.clone()); listeners.len()];
    routers.extend(vec![routes::metrics_router(proxy.clone()); for_metrics.len()]);
    let listeners = Vec::from_iter(listeners.into_iter().chain(for_metrics));
    let draining = watch::Sender::new(());
    let mut connections = JoinSet::new();
    let accept = async {
        loop {
            let accepting = listeners.iter().map(|listener| Box::pin(listener.accept()));
            let idle_limit = exit_when_idle.filter(|_| connections.is_empty());
            let (accepted, index, _) = tokio::select! {
                accepted = select_all(accepting) => accepted,
                Some(_) = connections.join_next() => continue,
                Some(()) = OptionFuture::from(idle_limit.map(sleep)) => {
                    break log::info!("no client has connected within --exit-when-idle");
                }
            };
            match accepted {
                Ok(accepted) => {
                    let (router, draining) = (routers[index].clone(), draining.subscribe());
                    connections.spawn(serve_connection(proxy.clone(), accepted, router, draining));
                }
                Err(error) => {
                    log::warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    };
    tokio::select! {
        () = stop => {}
        () = accept => {}
    }
    drop(listeners);
    log::info!("stopping once the requests in progress have finished");
    draining.send_replace(());
    if timeout(drain_timeout, draining.closed()).await.is_err() {
        log::warn!("ending the requests that outlasted --drain-timeout");
        proxy.models.0.iter().for_each(Completer::abandon);
        let _ = timeout(FINAL_ERROR_TIMEOUT, draining.closed()).await;
    }
    // A response whose client has stopped reading is never polled, so its task must be aborted.
    connections.shutdown().await;
    join_all(proxy.models.0.iter().map(Completer::settle)).await;
}

/// Serves one connection. Errors here are caused by the client, and most only mean that it
/// disconnected.
async fn serve_connection(
    proxy: Arc<Proxy>,
    (stream, peer): (TcpStream, SocketAddr),
    router: Router,
    mut draining: watch::Receiver<()>,
) {
    let routes = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer);
        routes.call(request)
    });
    let _ = stream.set_nodelay(true);
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(proxy.client_timeout));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(proxy.client_timeout)
        .max_header_size(limits::HEAD_BYTES)
        .max_buf_size(limits::HEAD_BYTES)
        .serve_connection(TokioIo::new(Box::pin(stream)), service);
    let mut connection = pin!(connection);
    tokio::select! {
        biased;
        ended = &mut connection => {
            let unreadable = ended.err().filter(hyper::Error::is_parse);
            return unreadable.iter().for_each(|error| proxy.refusals.unreadable(peer, error));
        }
        _ = draining.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
