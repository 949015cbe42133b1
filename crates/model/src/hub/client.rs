//! A client for the two hub routes that are needed. Both have timeouts, and downloads are retried.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use indicatif::HumanBytes;
use ring::digest::{Context as Digest, SHA256};
use serde::Deserialize;
use ureq::Response;

use super::HubSettings;
use super::http::{Failure, Http, Part, Reply};
use crate::checkpoint::progress::Progress;

const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(15);
/// A download is abandoned after this many consecutive tries that make no progress.
const TRIES: u32 = 4;
const BUFFER_BYTES: usize = 1 << 18;

pub struct Client(Http);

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

/// A request to download one file of a commit into the cache.
#[derive(Clone, Copy)]
pub struct Download<'a> {
    pub id: &'a str,
    pub commit: &'a str,
    pub name: &'a str,
    /// The partial file. A download resumes from its end, which is safe because a commit's files
    /// never change.
    pub partial: &'a Path,
    /// Nothing is fetched if this folder already has a file named after the same SHA-256.
    pub blobs: &'a Path,
    /// The download stops early, returning no SHA-256, once the partial file has this many bytes.
    pub enough: u64,
}

/// Why one download attempt ended early.
enum AttemptError {
    Transient(anyhow::Error),
    Permanent(anyhow::Error),
}

impl From<std::io::Error> for AttemptError {
    fn from(error: std::io::Error) -> Self {
        Self::Permanent(anyhow!(error).context("cannot write to the hub cache"))
    }
}

impl Client {
    pub fn new(settings: HubSettings) -> Result<Self> {
        Http::new(settings).map(Self)
    }

    pub fn describe(&self, id: &str, revision: &str) -> Result<Description> {
        let route =
            ["api", "models"].into_iter().chain(id.split('/')).chain(["revision", revision]);
        let reply = self.0.get(&route.collect::<Vec<_>>(), Part::Within(DESCRIBE_TIMEOUT));
        Ok(reply.map_err(Failure::explain)?.response.into_json()?)
    }

    /// Returns the file's SHA-256 if the hub provides one. The file has then been verified against
    /// it.
    pub fn download(&self, download: &Download) -> Result<Option<String>> {
        let mut file =
            File::options().create(true).read(true).append(true).open(download.partial)?;
        let (mut furthest, mut tries) = (0, 0);
        loop {
            let why = match self.append_rest(download, &mut file) {
                Ok(sha256) => return Ok(file.sync_all().map(|()| sha256)?),
                Err(AttemptError::Permanent(why)) => return Err(why),
                Err(AttemptError::Transient(why)) => why,
            };
            let held = file.metadata()?.len();
            (furthest, tries) = if held > furthest { (held, 0) } else { (furthest, tries + 1) };
            if tries == TRIES {
                bail!("{why:#}; start again to resume");
            }
            log::warn!("{}: {why:#}; trying again", download.label());
            std::thread::sleep(self.0.settings.timeout.min(Duration::from_secs(30)) / 10 * tries);
        }
    }

    fn append_rest(
        &self,
        download: &Download,
        file: &mut File,
    ) -> Result<Option<String>, AttemptError> {
        let &Download { id, commit, name, blobs, enough, .. } = download;
        let route: Vec<_> =
            id.split('/').chain(["resolve", commit]).chain(name.split('/')).collect();
        let held = file.metadata()?.len();
        if held >= enough {
            return Ok(None);
        }
        // Request the last byte again, since a range that starts at a complete file's end is
        // rejected.
        let Reply { response, sha256 } =
            match self.0.get(&route, Part::From(held.saturating_sub(1))) {
                Ok(reply) => reply,
                Err(Failure::Status(416)) => return Err(start_over(file)?),
                Err(failure @ (Failure::Status(408 | 429 | 500..) | Failure::Unreachable(_))) => {
                    return Err(AttemptError::Transient(failure.explain()));
                }
                Err(failure) => return Err(AttemptError::Permanent(failure.explain())),
            };
        if sha256.as_ref().is_some_and(|sha256| blobs.join(sha256).is_file()) {
            return Ok(sha256);
        }
        let span = span(&response).context("the hub did not give the file's size");
        let (start, size) = span.map_err(AttemptError::Permanent)?;
        if start > held {
            return Err(start_over(file)?);
        }
        // A mirror may ignore the range and send the whole file.
        file.set_len(start)?;
        receive(response, file, start, size, download)?;
        match sha256 {
            _ if file.metadata()?.len() >= enough => Ok(None),
            Some(stated) if stated != hash(file)? => {
                file.set_len(0)?;
                let problem = anyhow!("the file does not have the SHA-256 that the hub names");
                // Retry if the damage may be in an earlier try's bytes, or if this response may
                // have been cut short.
                Err(if start > 0 || size.is_none() {
                    AttemptError::Transient(problem)
                } else {
                    AttemptError::Permanent(problem)
                })
            }
            None if size.is_none() && file.metadata()?.len() != held => {
                Err(AttemptError::Transient(anyhow!(
                    "the hub gave no size, so the file may be cut short"
                )))
            }
            sha256 => Ok(sha256),
        }
    }
}

impl Download<'_> {
    fn label(&self) -> String {
        let part = if self.enough == u64::MAX { "" } else { "the header of " };
        format!("downloading {part}{} of {}", self.name, self.id)
    }
}

/// Appends a body that begins at byte `start` of a file of `size` bytes.
fn receive(
    response: Response,
    file: &mut File,
    start: u64,
    size: Option<u64>,
    download: &Download,
) -> Result<(), AttemptError> {
    let label = download.label();
    if let Some(size) = size.filter(|&size| size > 10 << 20) {
        log::info!("{label} ({})", HumanBytes(size));
    }
    let progress = Progress::new(label, size.unwrap_or(0));
    progress.advance(start);
    let (mut body, mut held) = (response.into_reader(), start);
    let mut buffer = vec![0; BUFFER_BYTES];
    while Some(held) != size && held < download.enough {
        let wanted =
            size.map_or(BUFFER_BYTES, |size| (size - held).min(BUFFER_BYTES as u64) as usize);
        let cause = match body.read(&mut buffer[..wanted]) {
            Ok(0) if size.is_none() => break,
            Ok(count @ 1..) => {
                file.write_all(&buffer[..count])?;
                progress.advance(count as u64);
                held += count as u64;
                continue;
            }
            Err(error) if error.kind() == ErrorKind::TimedOut => "stalled",
            _ => "broke off",
        };
        let size = size.map_or("its".into(), |size| size.to_string());
        return Err(AttemptError::Transient(anyhow!(
            "the download {cause} at {held} of {size} bytes"
        )));
    }
    Ok(())
}

fn start_over(file: &File) -> std::io::Result<AttemptError> {
    file.set_len(0).map(|()| AttemptError::Transient(anyhow!("the hub cannot resume the file")))
}

/// The offset of a response's first byte, and the size of the whole file. A chunked body has no
/// size, so it counts as complete if its SHA-256 matches or two tries give the same length.
fn span(response: &Response) -> Option<(u64, Option<u64>)> {
    if response.status() != 206 {
        let size = response.header("Content-Length").and_then(|size| size.parse().ok());
        return (size.is_some() || response.has("Transfer-Encoding")).then_some((0, size));
    }
    let (start, rest) =
        response.header("Content-Range")?.strip_prefix("bytes ")?.split_once('-')?;
    let (start, size) = (start.parse().ok()?, rest.split_once('/')?.1.parse().ok()?);
    (start <= size).then_some((start, Some(size)))
}

fn hash(file: &mut File) -> std::io::Result<String> {
    file.rewind()?;
    let (mut digest, mut buffer) = (Digest::new(&SHA256), vec![0; BUFFER_BYTES]);
    while let count @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..count]);
    }
    Ok(digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
