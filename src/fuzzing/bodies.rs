//! The input is a route and a body, which go through the whole proxy to a tiny model.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode};
use tokio::runtime::{Builder, Runtime};
use tonic::codegen::Service;
use wingbeat_model::Checkpoint;
use wingbeat_server::{Access, Completer, LocalEngine, Proxy, router};
use wingbeat_text::TextFiles;

use super::{CONTEXT, data, named, start};

static SERVER: LazyLock<(Runtime, Router)> = LazyLock::new(|| {
    let checkpoint = Checkpoint::locate(data("tiny-llama").to_str().unwrap()).unwrap();
    let engine = start(&checkpoint.model().unwrap()).unwrap();
    let text = TextFiles::find(&checkpoint, None).unwrap().read().unwrap();
    let completer = Completer::new(
        None,
        text,
        Arc::new(LocalEngine {
            engine: engine.into(),
            editor_context: CONTEXT,
            fingerprint: Default::default(),
            device: String::new(),
        }),
        Default::default(),
    );
    let proxy = Proxy::new(vec![completer], Access::default(), Duration::from_secs(60));
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_time().build().unwrap();
    (runtime, router(Arc::new(proxy)))
});

pub fn run(input: &[u8]) {
    let Some((route, body)) = named(input) else { return };
    let Ok(request) = Request::post(route).body(Body::from(body.to_vec())) else { return };
    let (runtime, router) = &*SERVER;
    runtime.block_on(async {
        let response = router.clone().call(request).await.unwrap();
        let status = response.status();
        let answer = to_bytes(response.into_body(), usize::MAX).await.unwrap();
        let answer = str::from_utf8(&answer).unwrap();
        assert_ne!(status, StatusCode::INTERNAL_SERVER_ERROR, "{answer}");
    });
}
