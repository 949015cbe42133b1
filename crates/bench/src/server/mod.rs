//! The server that a benchmark sends its requests to.

use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use serde_json::Value;

/// An overloaded server may keep a request queued for minutes.
const PATIENCE: Duration = Duration::from_secs(1800);

#[derive(Args)]
pub struct Address {
    /// The server's address, with or without /v1
    #[arg(long, default_value = "http://127.0.0.1:5000")]
    pub url: String,
    /// Sent as the bearer token
    #[arg(long, env = "WINGBEAT_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
}

pub struct Server {
    agent: ureq::Agent,
    base: String,
    api_key: Option<String>,
}

impl Server {
    pub fn at(Address { url, api_key }: &Address) -> Self {
        let base = url.trim_end_matches('/').trim_end_matches("/completions");
        let scheme = if base.contains("://") { "" } else { "http://" };
        Self {
            // Each request has its own connection: some servers close one after a stream, unannounced.
            agent: ureq::builder().timeout_read(PATIENCE).max_idle_connections(0).build(),
            base: format!("{scheme}{}", base.trim_end_matches("/v1")),
            api_key: api_key.clone(),
        }
    }

    /// The entry of the first model that it lists, or null.
    pub fn first_model(&self) -> Result<Value> {
        let list = self.request("GET", "v1/models").call().map_err(explain)?.into_string()?;
        Ok(serde_json::from_str::<Value>(&list).unwrap_or_default()["data"][0].clone())
    }

    pub fn post(&self, route: &str) -> ureq::Request {
        self.request("POST", route).set("Content-Type", "application/json")
    }

    fn request(&self, method: &str, route: &str) -> ureq::Request {
        let request = self.agent.request(method, &format!("{}/{route}", self.base));
        // Compression would hold pieces back.
        let request = request.set("Accept-Encoding", "identity");
        match &self.api_key {
            Some(key) => request.set("Authorization", &format!("Bearer {key}")),
            None => request,
        }
    }
}

pub fn explain(error: ureq::Error) -> anyhow::Error {
    match error {
        ureq::Error::Status(status, response) => {
            anyhow!("the server answered {status}: {}", response.into_string().unwrap_or_default())
        }
        ureq::Error::Transport(error) => anyhow!("cannot reach the server: {error}"),
    }
}
