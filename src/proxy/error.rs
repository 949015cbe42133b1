//! Every refusal is an OpenAI error object, but on Ollama's routes.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::generation::{Error, QUOTING};

pub type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    code: &'static str,
    message: String,
    param: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), param: None }
    }

    pub fn invalid(param: &str, problem: &str) -> Self {
        let error =
            Self::new(StatusCode::BAD_REQUEST, "invalid_value", format!("{param}: {problem}"));
        Self { param: Some(param.into()), ..error }
    }

    /// The message, less anything that it quotes of the request.
    pub fn reason(&self) -> &str {
        self.message.split(QUOTING).next().unwrap_or_default()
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
