//! The table of routes, and the handlers of those that only describe the server.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::access;
use super::answer::answer;
use super::caller::Caller;
use super::lookup::look_up;
use super::route_table::{Paths, RouteTable};
use super::status::status;
use crate::api::dialects::{
    Reader, anthropic, chat, completions, llama_cpp, ollama, responses, sglang, tabby,
};
use crate::api::error::{ApiError, Result};
use crate::api::lookups;
use crate::api::lookups::Lookup;
use crate::api::models::Need;
use crate::completion::completer::Completer;
use crate::completion::run::unix_time;
use crate::{Proxy, playground};

type Shared = State<Arc<Proxy>>;

const EMBEDDINGS: [&str; 5] =
    ["/v1/embeddings", "/embeddings", "/embedding", "/api/embed", "/api/embeddings"];

pub fn router(proxy: Arc<Proxy>) -> Router {
    let completions: Reader = |body| match tabby::is_tabby_request(&body) {
        true => tabby::read(body),
        false => completions::read(body),
    };
    let table = RouteTable::default()
        .route("/v1/completions", generating(completions))
        .route("/v1/engines/{*engine}", post(engine).get(engine_models))
        .route("/v1/chat/completions", generating(chat::read))
        .route("/v1/responses", generating(responses::read))
        .route("/v1/messages", generating(anthropic::read))
        .route("/v1/messages/count_tokens", looking_up(anthropic::count_tokens))
        .route("/v1/fim/completions", generating(chat::read_infill))
        .route("/v1/models", get(models))
        .route("/v1/models/{*model}", get(model))
        .route("/copilot_internal/v2/token", get(copilot_token))
        .route("/infill", generating(llama_cpp::infill))
        .route("/completion", generating(llama_cpp::completion))
        .route("/props", get(llama_cpp::props))
        .route("/tokenize", looking_up(lookups::tokenize))
        .route("/detokenize", looking_up(lookups::detokenize))
        .route("/apply-template", looking_up(lookups::apply_template))
        .route("/generate", generating(sglang::read))
        .route("/get_model_info", get(model_info))
        .route("/model_info", get(model_info))
        .route("/api/generate", generating(ollama::generate))
        .route("/api/chat", generating(ollama::chat))
        .route("/api/tags", get(ollama::tags))
        .route("/api/ps", get(ollama::tags))
        .route("/api/show", post(ollama_show))
        .route("/api/version", get(ollama::version))
        .route("/v1/health", get(tabby::health).post(tabby::health))
        .route("/v1/events", looking_up(tabby::event))
        .route("/health", get(health))
        .route("/health/ready", get(readiness))
        .route("/health/live", get(async || Json(json!({"status": "ok"}))))
        .route("/status", get(status))
        .route("/metrics", get(metrics));
    let table = EMBEDDINGS.iter().fold(table, |table, path| table.route(path, post(no_embeddings)));
    let RouteTable { router, paths } = playground::add_routes(table);
    let state = (proxy.clone(), Arc::new(paths));
    let routes = router
        .method_not_allowed_fallback(wrong_method)
        .fallback(async || not_found())
        .layer(from_fn_with_state(state.clone(), count))
        .with_state(proxy);
    // The guard runs before routing, since it takes the key out of the path.
    Router::new().fallback_service(routes).layer(from_fn_with_state(state, access::guard))
}

/// The one route of `--metrics-address`, which takes no key.
pub fn metrics_router(proxy: Arc<Proxy>) -> Router {
    let all = async |State(proxy): Shared, headers: HeaderMap| {
        proxy.access.check_host(&headers).map(|()| open_metrics(proxy.metrics.all()))
    };
    Router::new().route("/metrics", get(all)).with_state(proxy)
}

fn generating(read: Reader) -> MethodRouter<Arc<Proxy>> {
    post(move |State(proxy): Shared, request: Request| answer(proxy, request, read, None))
}

fn looking_up<T: IntoResponse + Send + 'static>(
    answer: fn(Lookup) -> Result<T>,
) -> MethodRouter<Arc<Proxy>> {
    post(move |State(proxy): Shared, request: Request| look_up(proxy, request, answer))
}

/// Counts a response under a known route, so that clients cannot add labels to the metrics.
async fn count(
    State((proxy, paths)): State<(Arc<Proxy>, Arc<Paths>)>,
    request: Request,
    next: Next,
) -> Response {
    let known = match playground::is_file(request.uri().path()) {
        true => Some(playground::FOLDER),
        false => paths.route_of(request.uri().path()),
    };
    let response = next.run(request).await;
    let route = known.filter(|_| response.status() != StatusCode::NOT_FOUND).unwrap_or("unknown");
    proxy.metrics.count_response(route, response.status());
    response
}

/// An engine may be named by a hub id, which has a slash in it. A client whose base URL is
/// `/v1/engines/NAME` sends its chats there too.
async fn engine(State(proxy): Shared, request: Request) -> Result<Response> {
    let segments: Vec<&str> = request.uri().path().split('/').skip(3).collect();
    let (name, read): (_, Reader) = match &segments[..] {
        [name @ .., "chat", "completions"] if !name.is_empty() => (name, chat::read),
        [name @ .., "completions"] => (name, completions::read_copilots),
        _ => return Err(not_found()),
    };
    let name = percent_decode_str(&name.join("/")).decode_utf8_lossy().into();
    answer(proxy, request, read, Some(name)).await
}

/// A client whose base URL is `/v1/engines/NAME` lists the models there.
async fn engine_models(proxy: Shared, uri: Uri) -> Result<Json<Value>> {
    match uri.path().ends_with("/models") {
        true => models(proxy).await,
        false => Err(wrong_method(Method::GET).await),
    }
}

async fn models(State(proxy): Shared) -> Result<Json<Value>> {
    let (mut entries, mut failure) = (Vec::new(), None);
    for model in &proxy.models.0 {
        entries.extend(entry(&proxy, model).await.map_err(|error| failure = Some(error)));
    }
    // If one model is down, the others are still listed.
    match failure {
        Some(error) if entries.is_empty() => Err(error),
        _ => Ok(Json(json!({"object": "list", "data": entries}))),
    }
}

async fn model(State(proxy): Shared, uri: Uri) -> Result<Json<Value>> {
    let name = percent_decode_str(uri.path().trim_start_matches("/v1/models/")).decode_utf8_lossy();
    entry(&proxy, proxy.models.choose([&*name], Need::Any)?).await.map(Json)
}

async fn entry(proxy: &Proxy, model: &Completer) -> Result<Value> {
    let planner = model.planner().await?;
    Ok(json!({
        "id": *model.name,
        "object": "model",
        "created": unix_time(),
        "owned_by": "wingbeat",
        "fingerprint": model.generator.describe().await?.fingerprint,
        "default_at_cursor": proxy.models.suiting(Need::Middle).name == model.name,
        "max_model_len": planner.bounds.context_length,
        "context_length": planner.bounds.context_length,
        "editor_context": planner.editor_context,
        "fill_in_the_middle": planner.text.fim_family(),
        "fill_in_the_middle_warning": planner.text.fim_warning(),
        "begun_lines": planner.defaults.begun_lines.unwrap_or(planner.text.begun_lines()),
    }))
}

async fn ollama_show(State(proxy): Shared, request: Request) -> Result<Json<Value>> {
    let name = look_up(proxy.clone(), request, ollama::model_to_show).await?;
    ollama::show(&proxy, name.as_deref()).await
}

async fn model_info(State(proxy): Shared) -> Json<Value> {
    let name = &proxy.models.suiting(Need::Any).text.card.name;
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
    proxy.models.health().await?;
    Ok(Json(json!({"status": "ok"})))
}

async fn readiness(State(proxy): Shared) -> Result<Json<Value>> {
    proxy.models.readiness().await?;
    Ok(Json(json!({"status": "ok"})))
}

/// With `--users`, the totals would tell a user what the others do, so each sees only their own.
async fn metrics(State(proxy): Shared, request: Request) -> Response {
    open_metrics(match Caller::of(&request).user {
        Some(user) => proxy.metrics.of_user(&user.name),
        None => proxy.metrics.totals(),
    })
}

fn open_metrics(text: String) -> Response {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, kind)], text).into_response()
}

async fn no_embeddings(request: Request) -> ApiError {
    super::body::discard(request.into_body().into_data_stream()).await;
    let problem = "Wingbeat does not compute embeddings; give the plugin another server for them";
    ApiError::new(StatusCode::NOT_IMPLEMENTED, "not_supported", problem)
}

async fn wrong_method(method: Method) -> ApiError {
    let right = if method == Method::POST { "GET" } else { "POST, with a JSON body" };
    let problem = format!("this route does not take {:.10}; use {right}", method.as_str());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", problem)
}

fn not_found() -> ApiError {
    let problem = "there is no such route; completions are at /v1/completions, \
                   /v1/engines/NAME/completions, /v1/chat/completions, /v1/responses, /v1/messages, \
                   /infill, /api/generate and /generate";
    ApiError::new(StatusCode::NOT_FOUND, "not_found", problem)
}
