//! Makes one GET request to the hub, handling redirects, rate limits and proxies.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use ureq::Response;
use url::Url;

use super::HubSettings;

const MOST_REDIRECTS: usize = 10;
/// The longest wait for a rate limit. The hub's limits use a five-minute window.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const MOST_WAITS: usize = 5;

pub struct Http {
    pub settings: HubSettings,
    is_token_refused: AtomicBool,
}

pub struct Reply {
    pub response: Response,
    /// The hub gives this for its large files.
    pub sha256: Option<String>,
}

pub enum Failure {
    Status(u16),
    Unreachable(anyhow::Error),
    /// Trying again would not help.
    Permanent(anyhow::Error),
}

/// The hub does not have a model, or does not let this client see it.
#[derive(Debug)]
pub struct HubRefusal {
    pub status: u16,
}

impl fmt::Display for HubRefusal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "the hub answered {}; check the name, and for a gated or private model accept its \
             terms and set HF_TOKEN",
            self.status
        )
    }
}

impl std::error::Error for HubRefusal {}

/// Which part of the resource to request.
#[derive(Clone, Copy)]
pub enum Part {
    /// A whole short response, which must arrive within this time.
    Within(Duration),
    From(u64),
}

impl Http {
    pub fn new(settings: HubSettings) -> Result<Self> {
        // The HTTP client would quote a malformed header in its error, which would reveal the
        // token.
        let printable = |token: &String| token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(settings.token.iter().all(printable), "the hub token holds a stray character");
        Ok(Self { settings, is_token_refused: AtomicBool::new(false) })
    }

    pub fn get(&self, route: &[&str], part: Part) -> Result<Reply, Failure> {
        let permanent = |problem: &str| Failure::Permanent(anyhow!("{problem}"));
        if self.settings.offline {
            return Err(permanent("HF_HUB_OFFLINE is set"));
        }
        let hub = Url::parse(&self.settings.endpoint).ok().filter(Url::has_host);
        let hub =
            hub.ok_or_else(|| permanent("HF_ENDPOINT must be an address such as https://HOST"))?;
        let mut address = hub.clone();
        address.path_segments_mut().expect("it has a host").pop_if_empty().extend(route);

        let (mut sha256, mut redirects, mut waits) = (None, 0, 0);
        loop {
            let is_hub = address.origin() == hub.origin();
            // The hub redirects downloads to a storage service, which must not receive the token.
            let has_token = address.host() == hub.host()
                && (is_hub || address.scheme() == "https")
                && !self.is_token_refused.load(Ordering::Relaxed);
            let token = self.settings.token.as_deref().filter(|_| has_token);
            let response = self.send(&address, token, part)?;
            sha256 = sha256.or(stated_sha256(&response).filter(|_| is_hub));
            match (response.status(), response.header("Location"), named_wait(&response)) {
                (200..=299, ..) => return Ok(Reply { response, sha256 }),
                (300..=399, Some(next), _) if redirects < MOST_REDIRECTS => {
                    address = address
                        .join(next)
                        .map_err(|_| permanent("the hub's redirect is malformed"))?;
                    redirects += 1;
                }
                (401, ..) if token.is_some() => {
                    log::warn!("the hub refused the token; going on without it");
                    self.is_token_refused.store(true, Ordering::Relaxed);
                }
                (429, _, Some(wait)) if wait <= LONGEST_WAIT && waits < MOST_WAITS => {
                    log::warn!("the hub limits the rate of requests; waiting {} s", wait.as_secs());
                    std::thread::sleep(wait);
                    waits += 1;
                }
                (status, ..) => return Err(Failure::Status(status)),
            }
        }
    }

    fn send(&self, address: &Url, token: Option<&str>, part: Part) -> Result<Response, Failure> {
        // Each request gets a new connection, because a reused one would wait for its headers with
        // no timeout.
        let mut agent = ureq::builder()
            .user_agent(concat!("wingbeat/", env!("CARGO_PKG_VERSION")))
            .redirects(0)
            .timeout_connect(self.settings.timeout)
            .timeout_read(self.settings.timeout);
        if let Some(proxy) =
            self.settings.proxies.for_address(address).map_err(Failure::Permanent)?
        {
            agent = agent.proxy(proxy);
        }
        let mut request = agent.build().request_url("GET", address);
        if let Some(token) = token {
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        request = match part {
            Part::Within(time) => request.timeout(time),
            Part::From(start) => {
                request.set("Range", &format!("bytes={start}-")).set("Accept-Encoding", "identity")
            }
        };
        match request.call() {
            Ok(response) | Err(ureq::Error::Status(_, response)) => Ok(response),
            // Leave the URL out of the error, since after a redirect it contains a signature.
            Err(ureq::Error::Transport(why)) => {
                let cause = std::error::Error::source(&why).map(|cause| format!(": {cause}"));
                let (kind, cause) = (why.kind(), cause.unwrap_or_default());
                Err(Failure::Unreachable(anyhow!("the hub cannot be reached ({kind}{cause})")))
            }
        }
    }
}

impl Failure {
    pub fn explain(self) -> anyhow::Error {
        match self {
            Self::Status(status @ (401 | 403 | 404)) => HubRefusal { status }.into(),
            Self::Status(status) => anyhow!("the hub answered {status}"),
            Self::Unreachable(error) | Self::Permanent(error) => error,
        }
    }
}

/// The SHA-256 from `X-Linked-Etag`. A plain `ETag` can look the same, but the hub's storage puts a
/// different hash there.
fn stated_sha256(response: &Response) -> Option<String> {
    let tag = response.header("X-Linked-Etag")?;
    let tag = tag.trim_start_matches("W/").trim_matches('"');
    (tag.len() == 64 && tag.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then(|| tag.to_lowercase())
}

/// The hub writes `RateLimit: "api";r=0;t=55`, and its mirrors `Retry-After: 55`.
fn named_wait(response: &Response) -> Option<Duration> {
    let mut parameters = response.header("RateLimit").into_iter().flat_map(|it| it.split(';'));
    let seconds = parameters.find_map(|parameter| parameter.trim().strip_prefix("t="));
    Some(Duration::from_secs(seconds.or(response.header("Retry-After"))?.trim().parse().ok()?))
}
