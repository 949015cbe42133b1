//! Every route, and the answers of those that do not generate.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::answer::answer;
use super::dialects::{Chat, Completions, Copilot, Fim, Generate, Infill};
use super::error::{ApiError, Result};
use super::run::unix_time;
use super::tokenize::tokenize;
use super::{Proxy, access, playground};

type Shared = State<Arc<Proxy>>;

pub fn router(proxy: Arc<Proxy>) -> Router {
    let routes = Router::new()
        .route("/v1/completions", post(answer::<Completions>))
        .route("/v1/engines/{*engine}", post(engine).get(engine_models))
        .route("/v1/chat/completions", post(answer::<Chat>))
        .route("/v1/fim/completions", post(answer::<Fim>))
        .route("/infill", post(answer::<Infill>))
        .route("/generate", post(answer::<Generate>))
        .route("/tokenize", post(tokenize))
        .route("/v1/models", get(models))
        .route("/v1/models/{*model}", get(model))
        .route("/get_model_info", get(model_info))
        .route("/model_info", get(model_info))
        .route("/copilot_internal/v2/token", get(copilot_token))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .merge(playground::routes())
        .method_not_allowed_fallback(wrong_method)
        .fallback(async || not_found())
        .layer(from_fn_with_state(proxy.clone(), count))
        .with_state(proxy.clone());
    // The guard runs before routing, since it takes the key out of the path.
    Router::new().fallback_service(routes).layer(from_fn_with_state(proxy, access::guard))
}

/// Counts a response under a known route, so that clients cannot add labels to the metrics.
async fn count(State(proxy): Shared, request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let response = next.run(request).await;
    let groups = ["/v1/engines", "/v1/models", playground::FOLDER];
    let named = groups.into_iter().find(|&group| uri.path().starts_with(group));
    let route = match response.status() {
        StatusCode::NOT_FOUND => "unknown",
        _ => named.unwrap_or(uri.path()),
    };
    proxy.metrics.answered(route, response.status());
    response
}

/// An engine may be named by a hub id, which has a slash in it. A client whose base address is an
/// engine's sends its chats there too.
async fn engine(proxy: Shared, request: Request) -> Result<Response> {
    let segments: Vec<&str> = request.uri().path().split('/').collect();
    match segments[..] {
        ["", "v1", "engines", _name, .., "chat", "completions"] => {
            answer::<Chat>(proxy, request.into_body()).await
        }
        [.., "completions"] => answer::<Copilot>(proxy, request.into_body()).await,
        _ => Err(not_found()),
    }
}

/// A client whose base address is an engine's asks for the models there.
async fn engine_models(proxy: Shared, uri: Uri) -> Result<Json<Value>> {
    match uri.path().ends_with("/models") {
        true => models(proxy).await,
        false => Err(wrong_method(Method::GET).await),
    }
}

async fn models(proxy: Shared) -> Result<Json<Value>> {
    Ok(Json(json!({"object": "list", "data": [model(proxy).await?.0]})))
}

/// Describes the one model, whatever name is asked for.
async fn model(State(proxy): Shared) -> Result<Json<Value>> {
    let planner = proxy.completer.planner().await?;
    Ok(Json(json!({
        "id": planner.text.card.name,
        "object": "model",
        "created": unix_time(),
        "owned_by": "wingbeat",
        "max_model_len": planner.bounds.context_length,
        "editor_context": planner.editor_context,
        "fill_in_the_middle": planner.text.fim_family(),
        "fill_in_the_middle_warning": planner.text.fim_warning(),
        "begun_lines": planner.defaults.begun_lines,
    })))
}

async fn model_info(State(proxy): Shared) -> Json<Value> {
    let name = &proxy.completer.text.card.name;
    Json(json!({
        "model_path": name,
        "tokenizer_path": name,
        "is_generation": true,
        "preferred_sampling_params": null,
    }))
}

/// Some set-ups redirect Copilot's sign-in here. The token grants no access.
async fn copilot_token() -> Json<Value> {
    const LIFETIME_SECONDS: u64 = 24 * 3600;
    Json(json!({"token": "1", "expires_at": unix_time() + LIFETIME_SECONDS, "refresh_in": 900}))
}

async fn health(State(proxy): Shared) -> Result<Json<Value>> {
    proxy.completer.health().await?;
    Ok(Json(json!({"status": "ok"})))
}

async fn metrics(State(proxy): Shared) -> impl IntoResponse {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, kind)], proxy.metrics.text())
}

async fn wrong_method(method: Method) -> ApiError {
    let right = if method == Method::POST { "GET" } else { "POST, with a JSON body" };
    let problem = format!("this route does not take {method}; use {right}");
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", problem)
}

fn not_found() -> ApiError {
    let problem = "there is no such route; completions are at /v1/completions, \
                   /v1/engines/NAME/completions, /v1/chat/completions, /infill and /generate";
    ApiError::new(StatusCode::NOT_FOUND, "not_found", problem)
}
