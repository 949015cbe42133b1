//! Connections: accepting them, dropping those that stall, and draining them at the end.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use futures_util::future::{OptionFuture, join_all, select_all};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Sleep, sleep, timeout};

use super::routes;
use crate::completion::limits;
use crate::{Completer, Proxy};

/// After the drain timeout, streams get this long to send their final error.
const LAST_WORDS: Duration = Duration::from_secs(1);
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
                    connections.spawn(converse(proxy.clone(), accepted, router, draining));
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
        let _ = timeout(LAST_WORDS, draining.closed()).await;
    }
    // A response whose client has stopped reading is never polled, so its task must be aborted.
    connections.shutdown().await;
    join_all(proxy.models.0.iter().map(Completer::settle)).await;
}

/// Serves one connection. Errors here are caused by the client, and most only mean that it
/// disconnected.
async fn converse(
    proxy: Arc<Proxy>,
    (stream, peer): (TcpStream, SocketAddr),
    router: Router,
    mut draining: watch::Receiver<()>,
) {
    let (patience, routes) = (proxy.client_timeout, TowerToHyperService::new(router));
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer);
        routes.call(request)
    });
    let _ = stream.set_nodelay(true);
    let stream = TokioIo::new(Impatient { stream, patience, stalled: None });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .max_header_size(limits::HEAD_BYTES)
        .max_buf_size(limits::HEAD_BYTES)
        .serve_connection(stream, service);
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

/// A socket whose writes fail once its peer has taken nothing for too long.
struct Impatient {
    stream: TcpStream,
    patience: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Impatient {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Impatient {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if let Poll::Ready(written) = Pin::new(&mut self.stream).poll_write(cx, bytes) {
            self.stalled = None;
            return Poll::Ready(written);
        }
        let patience = self.patience;
        ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(patience))).as_mut().poll(cx));
        log::debug!("dropped a client that had stopped reading");
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
