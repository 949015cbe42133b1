//! `GET /status`, which `wingbeat status` prints: the models, the memory and recent requests.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use futures_util::future::join_all;
use serde_json::{Value, json};
use wingbeat_system::os;

use super::caller::Caller;
use crate::Proxy;
use crate::completion::completer::Completer;

pub async fn status(State(proxy): State<Arc<Proxy>>, request: Request) -> Json<Value> {
    let caller = Caller::of(&request);
    // As in `/metrics`, totals would tell a user what the other users are doing.
    let shows_totals = caller.user.is_none();
    let models = join_all(proxy.models.0.iter().map(|model| describe(model, shows_totals))).await;
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "memory_bytes": os::resident_memory().filter(|_| shows_totals),
        "models": models,
        "requests": proxy.recent.of(&caller),
    }))
}

async fn describe(model: &Completer, shows_totals: bool) -> Value {
    let stats = model.generator.stats();
    let used = stats.as_ref().map(|it| (it.pages_held + it.pages_cached) * it.page_tokens);
    json!({
        "name": *model.name,
        "device": model.generator.device(),
        "problem": model.health().await.err().map(|error| error.to_string()),
        "cache_capacity_tokens": stats.map(|it| it.pages * it.page_tokens),
        "cache_used_tokens": used.filter(|_| shows_totals),
    })
}
