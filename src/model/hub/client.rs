//! The hub's two routes that are used here. Neither waits for ever, and a download is tried again.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::HumanBytes;
use serde::Deserialize;
use ureq::{Agent, RedirectAuthHeaders, Request, Response};

use super::HubSettings;
use crate::model::progress::Progress;

const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(15);
/// A download is given up after this many tries in a row that bring nothing new.
const TRIES: u32 = 4;

pub struct Client {
    agent: Agent,
    settings: HubSettings,
}

/// One commit of a model.
#[derive(Deserialize)]
pub struct Description {
    pub sha: String,
    pub siblings: Vec<Sibling>,
    pub safetensors: Option<Weights>,
}

#[derive(Deserialize)]
pub struct Sibling {
    pub rfilename: String,
}

#[derive(Deserialize)]
pub struct Weights {
    /// The number of parameters.
    pub total: Option<usize>,
}

/// Why one try at a download ended early.
enum Setback {
    Passing(anyhow::Error),
    Lasting(anyhow::Error),
}

impl From<std::io::Error> for Setback {
    fn from(error: std::io::Error) -> Self {
        Self::Lasting(anyhow!(error).context("cannot write to the hub cache"))
    }
}

impl Client {
    pub fn new(settings: HubSettings) -> Result<Self> {
        // The HTTP client would quote a malformed header, token and all, in its error.
        let printable = |token: &String| token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(settings.token.iter().all(printable), "the hub token holds a stray character");
        let agent = ureq::builder()
            .user_agent(concat!("wingbeat/", env!("CARGO_PKG_VERSION")))
            .try_proxy_from_env(true)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(settings.timeout)
            .timeout_read(settings.timeout)
            // A connection that is used again would wait for its headers with no timeout.
            .max_idle_connections(0);
        Ok(Self { agent: agent.build(), settings })
    }

    pub fn describe(&self, id: &str, revision: &str) -> Result<Description> {
        let request = self.request(&format!("api/models/{id}/revision/{revision}"))?;
        Ok(request.timeout(DESCRIBE_TIMEOUT).call().map_err(explain)?.into_json()?)
    }

    /// Fills `draft`, going on from whatever it holds: a commit's files never change.
    pub fn download(&self, id: &str, commit: &str, name: &str, draft: &Path) -> Result<()> {
        let request = self.request(&format!("{id}/resolve/{commit}/{name}"))?;
        let label = format!("downloading {name} of {id}");
        let mut file = File::options().create(true).append(true).open(draft)?;
        let (mut furthest, mut tries) = (0, 0);
        loop {
            let why = match append_rest(request.clone(), &mut file, &label) {
                Ok(()) => return Ok(file.sync_all()?),
                Err(Setback::Lasting(why)) => return Err(why),
                Err(Setback::Passing(why)) => why,
            };
            let held = file.metadata()?.len();
            (furthest, tries) = if held > furthest { (held, 0) } else { (furthest, tries + 1) };
            if tries == TRIES {
                bail!("{why:#}; start again to resume");
            }
            log::warn!("{label}: {why:#}; trying again");
            std::thread::sleep(self.settings.timeout.min(Duration::from_secs(30)) / 10 * tries);
        }
    }

    fn request(&self, route: &str) -> Result<Request> {
        let HubSettings { endpoint, token, offline, .. } = &self.settings;
        ensure!(!offline, "HF_HUB_OFFLINE is set");
        let request = self.agent.get(&format!("{endpoint}/{route}"));
        Ok(match token {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        })
    }
}

fn append_rest(request: Request, file: &mut File, label: &str) -> Result<(), Setback> {
    let held = file.metadata()?.len();
    // From the last byte held, since a range that starts at a whole file's end is refused.
    let response = match request.set("Range", &format!("bytes={}-", held.saturating_sub(1))).call()
    {
        Ok(response) => response,
        Err(error) => {
            return Err(match error {
                ureq::Error::Status(416, _) => start_over(file)?,
                ureq::Error::Status(408 | 429 | 500.., _) | ureq::Error::Transport(_) => {
                    Setback::Passing(explain(error))
                }
                ureq::Error::Status(..) => Setback::Lasting(explain(error)),
            });
        }
    };
    let span = span(&response).context("the hub did not give the file's size");
    let (start, size) = span.map_err(Setback::Lasting)?;
    if start > held {
        return Err(start_over(file)?);
    }
    // A mirror may send a file from its start, whatever was asked.
    file.set_len(start)?;
    if size > 10 << 20 {
        log::info!("{label} ({})", HumanBytes(size));
    }
    let progress = Progress::new(label.into(), size);
    progress.advance(start);
    let mut body = response.into_reader().take(size - start);
    let mut buffer = vec![0; 1 << 18];
    while body.limit() > 0 {
        let cause = match body.read(&mut buffer) {
            Ok(count @ 1..) => {
                file.write_all(&buffer[..count])?;
                progress.advance(count as u64);
                continue;
            }
            Err(error) if error.kind() == ErrorKind::TimedOut => "stalled",
            _ => "broke off",
        };
        let held = size - body.limit();
        return Err(Setback::Passing(anyhow!("the download {cause} at {held} of {size} bytes")));
    }
    Ok(())
}

fn start_over(file: &File) -> std::io::Result<Setback> {
    file.set_len(0).map(|()| Setback::Passing(anyhow!("the hub cannot resume the file")))
}

/// The first byte that a response holds, and the size of the whole file.
fn span(response: &Response) -> Option<(u64, u64)> {
    if response.status() != 206 {
        return Some((0, response.header("Content-Length")?.parse().ok()?));
    }
    let (start, rest) =
        response.header("Content-Range")?.strip_prefix("bytes ")?.split_once('-')?;
    let (start, size) = (start.parse().ok()?, rest.split_once('/')?.1.parse().ok()?);
    (start <= size).then_some((start, size))
}

fn explain(error: ureq::Error) -> anyhow::Error {
    match error {
        ureq::Error::Status(status @ (401 | 403 | 404), _) => anyhow!(
            "the hub answered {status}; check the name, and for a gated or private model accept \
             its terms and set HF_TOKEN"
        ),
        ureq::Error::Status(status, _) => anyhow!("the hub answered {status}"),
        // Not its URL, which after a redirect holds a signature.
        ureq::Error::Transport(why) => match std::error::Error::source(&why) {
            Some(cause) => anyhow!("the hub cannot be reached ({}: {cause})", why.kind()),
            None => anyhow!("the hub cannot be reached ({})", why.kind()),
        },
    }
}
