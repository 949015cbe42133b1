//! HTTP requests to the server. Dropping a request's future closes its connection.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, USER_AGENT};
use hyper::{Method, Request, StatusCode, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self};
use hyper_util::rt::TokioExecutor;
use rustls::crypto::ring;
use rustls::{ClientConfig, RootCertStore};
use rustls_native_certs::load_native_certs;
use serde_json::Value;
use url::Url;

use super::Server;
use crate::Options;
use crate::protocol::Editor;

const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
/// Far more than any reply of a Wingbeat server to these requests.
const REPLY_BYTES: usize = 4 << 20;
const INVALID_URL: &str = "--url must be an address such as http://HOST:5000";

#[derive(Clone)]
pub struct Client {
    http: legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    infill: Uri,
    models: Uri,
    /// The address as messages give it. It has no path, since that may hold a key.
    origin: String,
    headers: HeaderMap,
    model: Option<String>,
    /// Whether this is the local server, whose port any other program may have taken.
    is_local: bool,
    /// Whether the server has said that it is Wingbeat, and no request has failed since.
    is_identified: Arc<AtomicBool>,
    /// What to do if the key is refused.
    key_advice: &'static str,
}

/// Each holds a message for the user.
pub enum Failure {
    Unreachable(String),
    Refused(String),
}

/// Splits the value of `--url` into its origin, and the path that goes before each route.
pub fn split_url(address: &str) -> Result<(String, String)> {
    let scheme = if address.contains("://") { "" } else { "http://" };
    let url = Url::parse(&format!("{scheme}{}", address.trim())).ok();
    let url = url.filter(|url| matches!(url.scheme(), "http" | "https")).context(INVALID_URL)?;
    let path = url.path().trim_end_matches('/').trim_end_matches("/v1");
    Ok((url.origin().ascii_serialization(), path.into()))
}

impl Client {
    pub fn new(options: &Options, editor: &Editor) -> Result<Self> {
        let address = match &options.server {
            Server::Remote(address) => address.clone(),
            Server::Local(local) => format!("127.0.0.1:{}", local.port),
        };
        let (origin, path) = split_url(&address)?;
        let route = |route| format!("{origin}{path}{route}").parse::<Uri>().context(INVALID_URL);

        let key_advice = match editor.plugin.as_deref() {
            Some("wingbeat-vscode") => "run the command \"Wingbeat: Set API Key\"",
            _ => "set WINGBEAT_API_KEY for the editor",
        };
        let editor = editor.name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(USER_AGENT, format!("wingbeat-lsp/{editor}").try_into()?);
        if let Some(key) = &options.api_key {
            let value = format!("Bearer {}", key.trim()).try_into();
            headers.insert(AUTHORIZATION, value.context("the API key has a stray character")?);
        }
        Ok(Self {
            http: legacy::Client::builder(TokioExecutor::new()).build(connector(&origin)?),
            infill: route("/infill")?,
            models: route("/v1/models")?,
            origin,
            headers,
            model: options.model.clone(),
            is_local: matches!(options.server, Server::Local(_)),
            is_identified: Arc::default(),
            key_advice,
        })
    }

    pub async fn infill(&self, mut body: Value) -> Result<Value, Failure> {
        // The user has not chosen what listens on the local port, so it gets no code unchecked.
        if self.is_local && !self.is_identified.load(Ordering::Relaxed) {
            self.check().await?;
        }
        body["model"] = self.model.clone().into();
        let is_expected = |reply: &Value| reply["content"].is_string();
        let reply = self.send(Method::POST, &self.infill, body.to_string(), is_expected).await;
        reply.inspect_err(|_| self.is_identified.store(false, Ordering::Relaxed))
    }

    /// Succeeds if the server is Wingbeat, has a model, and accepts our key.
    pub async fn check(&self) -> Result<(), Failure> {
        let is_expected = |reply: &Value| reply["data"][0]["owned_by"] == "wingbeat";
        let reply = self.send(Method::GET, &self.models, String::new(), is_expected);
        let reply = tokio::time::timeout(CHECK_TIMEOUT, reply).await;
        let reply = reply.unwrap_or_else(|_| Err(self.unreachable("it does not answer")));
        self.is_identified.store(reply.is_ok(), Ordering::Relaxed);
        reply.map(drop)
    }

    /// `is_expected` tells a Wingbeat server's reply from another program's.
    async fn send(
        &self,
        method: Method,
        uri: &Uri,
        body: String,
        is_expected: fn(&Value) -> bool,
    ) -> Result<Value, Failure> {
        let mut request = Request::new(Full::from(body));
        *request.method_mut() = method;
        *request.uri_mut() = uri.clone();
        *request.headers_mut() = self.headers.clone();
        let response = self.http.request(request).await;
        let response = response.map_err(|error| self.unreachable(&root_cause(&error)))?;
        let status = response.status();
        let body = Limited::new(response.into_body(), REPLY_BYTES).collect().await;
        let body = body.map_err(|error| self.unreachable(&root_cause(&*error)))?.to_bytes();
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        if status.is_success() && is_expected(&reply) {
            return Ok(reply);
        }
        let Self { origin, key_advice, .. } = self;
        let advice = if self.is_local { "set WINGBEAT_PORT to a free port" } else { "check --url" };
        Err(Failure::Refused(match (status, reply["error"]["message"].as_str()) {
            (StatusCode::UNAUTHORIZED, _) => {
                format!("{origin} needs a valid API key; {key_advice}")
            }
            (_, Some(message)) => format!("{origin} answered {status}: {message}"),
            _ if status.is_server_error() => format!("{origin} answered {status}"),
            _ => format!("{origin} answered {status}, and is not a Wingbeat server; {advice}"),
        }))
    }

    fn unreachable(&self, cause: &str) -> Failure {
        Failure::Unreachable(format!("cannot reach the server at {}: {cause}", self.origin))
    }
}

fn connector(origin: &str) -> Result<HttpsConnector<HttpConnector>> {
    let mut roots = RootCertStore::empty();
    // Plain HTTP needs no certificates, and a machine may have none.
    if origin.starts_with("https:") {
        let certificates = load_native_certs().context("cannot read the system's certificates")?;
        roots.add_parsable_certificates(certificates);
    }
    #[allow(
        deprecated,
        reason = "the model downloader uses ring too, and one TLS library is enough"
    )]
    let tls = ClientConfig::builder_with_provider(ring::default_provider().into());
    let tls = tls.with_safe_default_protocol_versions()?.with_root_certificates(roots);
    let builder = HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth());
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CHECK_TIMEOUT));
    Ok(builder.https_or_http().enable_http1().wrap_connector(tcp))
}

fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
