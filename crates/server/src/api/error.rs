//! Error responses. They use OpenAI's format, except on Ollama's and Anthropic's routes.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use wingbeat_core::{CONTEXT_FULL, Error, QUOTING};

pub type Result<T> = std::result::Result<T, ApiError>;

const TOO_LONG: &str = "context_length_exceeded";

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    param: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), param: None }
    }

    pub fn invalid(param: &str, problem: &str) -> Self {
        let code = if problem.starts_with(CONTEXT_FULL) { TOO_LONG } else { "invalid_value" };
        let error = Self::new(StatusCode::BAD_REQUEST, code, format!("{param}: {problem}"));
        Self { param: Some(param.into()), ..error }
    }

    /// The message without any text that it quotes from the request, so that it can be logged.
    pub fn reason(&self) -> &str {
        self.message.split(QUOTING).next().unwrap_or_default()
    }

    /// Replaces this error's body in `response`, if the dialect of `path` has its own error format.
    pub fn use_dialect_format(&self, path: &str, response: &mut Response) {
        let body = match path {
            _ if path.starts_with("/api/") => self.ollama_body(),
            _ if path.starts_with("/v1/messages") => self.anthropic_body(),
            _ => return,
        };
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = body.to_string().into();
    }

    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "api_error",
        };
        // Claude Code compacts its conversation when it sees these words.
        let start = if self.code == TOO_LONG { "prompt is too long: " } else { "" };
        let message = format!("{start}{}", self.message);
        json!({"type": "error", "error": {"type": kind, "message": message, "code": self.code}})
    }

    pub fn ollama_body(&self) -> Value {
        json!({"error": self.message})
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        let Self { message, param, code, .. } = self;
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match &error {
            Error::Invalid { field, problem } => return Self::invalid(field, problem),
            // Never 429, after which Copilot asks for nothing for ten seconds.
            Error::QueueFull { .. } => (StatusCode::SERVICE_UNAVAILABLE, "queue_full"),
            Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Error::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
        };
        Self::new(status, code, error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let headers = response.headers_mut();
        // Without it, Copilot blames a firewall and hides the message.
        headers.insert("x-github-request-id", HeaderValue::from_static("wingbeat"));
        match self.status {
            StatusCode::SERVICE_UNAVAILABLE => headers.insert(header::RETRY_AFTER, 1.into()),
            StatusCode::UNAUTHORIZED => {
                headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
            }
            _ => None,
        };
        // The guard logs it.
        response.extensions_mut().insert(self);
        response
    }
}
