//! Calls a server that is already running, for `wingbeat status` and `wingbeat complete --url`.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use serde_json::Value;
use ureq::{Request, Response};
use wingbeat_server::parse_key;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// This is longer than the server waits for a Triton that hangs.
const GET_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Remote {
    /// The scheme, host and port. Only these are ever printed, since the path may hold a key.
    pub origin: String,
    /// What comes before a route, such as `/key/KEY`.
    prefix: String,
    key: Option<String>,
}

/// Replaces the control characters in a server's text, which a terminal would take as commands.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

impl Remote {
    pub fn new(url: &str, key: Option<&str>) -> Result<Self> {
        let (origin, prefix) = wingbeat_lsp::split_url(url)?;
        let key = key.map(parse_key).transpose().map_err(Error::msg)?;
        Ok(Self { origin, prefix, key })
    }

    pub fn get(&self, route: &str) -> Result<Value> {
        let response = self.check(self.request("GET", route).timeout(GET_TIMEOUT).call())?;
        response.into_json().with_context(|| self.not_wingbeat())
    }

    /// The answer has no time limit, since a long prompt on a busy server may take minutes.
    pub fn post(&self, route: &str, body: &Value) -> Result<Response> {
        self.check(self.request("POST", route).send_json(body))
    }

    pub fn not_wingbeat(&self) -> String {
        format!("{} does not answer as Wingbeat 0.3 or later does; check --url", self.origin)
    }

    fn request(&self, method: &str, route: &str) -> Request {
        let agent = ureq::builder()
            .user_agent(concat!("wingbeat/", env!("CARGO_PKG_VERSION")))
            .redirects(0)
            .timeout_connect(CONNECT_TIMEOUT);
        let request =
            agent.build().request(method, &format!("{}{}{route}", self.origin, self.prefix));
        match &self.key {
            Some(key) => request.set("Authorization", &format!("Bearer {key}")),
            None => request,
        }
    }

    fn check(&self, outcome: Result<Response, ureq::Error>) -> Result<Response> {
        let origin = &self.origin;
        let response = match outcome {
            Ok(response) | Err(ureq::Error::Status(_, response)) => response,
            // The library's own message would show the whole URL.
            Err(ureq::Error::Transport(why)) => {
                let cause = std::error::Error::source(&why);
                let cause = cause.map_or(why.kind().to_string(), ToString::to_string);
                bail!(
                    "no server answers at {origin} ({cause}); start one with `wingbeat serve`, \
                     wait until it has loaded its model, or name another with --url"
                )
            }
        };
        match response.status() {
            200 => Ok(response),
            401 => bail!("the API key for {origin} is missing or wrong; set WINGBEAT_API_KEY"),
            404 => Err(anyhow!(self.not_wingbeat())),
            status => {
                let body: Value = response.into_json().unwrap_or_default();
                let message = body["error"]["message"].as_str().unwrap_or("no reason given");
                bail!("{origin} answered {status}: {}", printable(message))
            }
        }
    }
}
