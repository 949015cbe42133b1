//! The hub's two routes that are used here. Neither waits for ever, and a download is tried again.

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
/// A download is given up after this many tries in a row that bring nothing new.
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

/// One file of a commit, on its way into the cache.
#[derive(Clone, Copy)]
pub struct Download<'a> {
    pub id: &'a str,
    pub commit: &'a str,
    pub name: &'a str,
    /// This is filled, going on from whatever it holds: a commit's files never change.
    pub draft: &'a Path,
    /// Nothing is fetched if this folder has a file that is named by the same SHA-256.
    pub blobs: &'a Path,
    /// The download pauses, with no SHA-256, once the draft holds this many bytes.
    pub enough: u64,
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
        Http::new(settings).map(Self)
    }

    pub fn describe(&self, id: &str, revision: &str) -> Result<Description> {
        let route =
            ["api", "models"].into_iter().chain(id.split('/')).chain(["revision", revision]);
        let reply = self.0.get(&route.collect::<Vec<_>>(), Part::Within(DESCRIBE_TIMEOUT));
        Ok(reply.map_err(Failure::explain)?.response.into_json()?)
    }

    /// Gives the file's SHA-256 if the hub names one, which the file then has.
    pub fn download(&self, download: &Download) -> Result<Option<String>> {
        let mut file = File::options().create(true).read(true).append(true).open(download.draft)?;
        let (mut furthest, mut tries) = (0, 0);
        loop {
            let why = match self.append_rest(download, &mut file) {
                Ok(sha256) => return Ok(file.sync_all().map(|()| sha256)?),
                Err(Setback::Lasting(why)) => return Err(why),
                Err(Setback::Passing(why)) => why,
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

    fn append_rest(&self, download: &Download, file: &mut File) -> Result<Option<String>, Setback> {
        let &Download { id, commit, name, blobs, enough, .. } = download;
        let route: Vec<_> =
            id.split('/').chain(["resolve", commit]).chain(name.split('/')).collect();
        let held = file.metadata()?.len();
        if held >= enough {
            return Ok(None);
        }
        // From the last byte held, since a range that starts at a whole file's end is refused.
        let Reply { response, sha256 } =
            match self.0.get(&route, Part::From(held.saturating_sub(1))) {
                Ok(reply) => reply,
                Err(Failure::Status(416)) => return Err(start_over(file)?),
                Err(failure @ (Failure::Status(408 | 429 | 500..) | Failure::Unreachable(_))) => {
                    return Err(Setback::Passing(failure.explain()));
                }
                Err(failure) => return Err(Setback::Lasting(failure.explain())),
            };
        if sha256.as_ref().is_some_and(|sha256| blobs.join(sha256).is_file()) {
            return Ok(sha256);
        }
        let span = span(&response).context("the hub did not give the file's size");
        let (start, size) = span.map_err(Setback::Lasting)?;
        if start > held {
            return Err(start_over(file)?);
        }
        // A mirror may send a file from its start, whatever was asked.
        file.set_len(start)?;
        receive(response, file, start, size, download)?;
        match sha256 {
            _ if file.metadata()?.len() >= enough => Ok(None),
            Some(stated) if stated != hash(file)? => {
                file.set_len(0)?;
                let problem = anyhow!("the file does not have the SHA-256 that the hub names");
                // What an earlier try left may be the damaged part, or this one was cut short.
                Err(if start > 0 || size.is_none() {
                    Setback::Passing(problem)
                } else {
                    Setback::Lasting(problem)
                })
            }
            None if size.is_none() && file.metadata()?.len() != held => {
                Err(Setback::Passing(anyhow!("the hub gave no size, so the file may be cut short")))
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
) -> Result<(), Setback> {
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
        return Err(Setback::Passing(anyhow!("the download {cause} at {held} of {size} bytes")));
    }
    Ok(())
}

fn start_over(file: &File) -> std::io::Result<Setback> {
    file.set_len(0).map(|()| Setback::Passing(anyhow!("the hub cannot resume the file")))
}

/// The first byte that a response holds, and the size of the whole file. A body in chunks has no size.
/// It counts as whole if it has its SHA-256, or comes twice with one length.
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
