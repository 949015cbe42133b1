//! Downloads, from a stand-in for the hub that can fail on demand.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use serde_json::json;
use tempfile::TempDir;

use super::{assert_fails, oracle};
use crate::model::Checkpoint;
use crate::model::files::Files;
use crate::model::hub::{Repository, Settings};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";

#[derive(Default)]
struct State {
    files: HashMap<String, Vec<u8>>,
    /// Each request's path, and the byte from which it asked.
    requests: Vec<(String, usize)>,
    /// Hangs up at once.
    down: bool,
    /// Hangs up halfway through the weights.
    cuts: bool,
    /// Sends a file from its start, whatever was asked.
    ignores_ranges: bool,
}

struct Hub {
    state: Arc<Mutex<State>>,
    endpoint: String,
    cache: TempDir,
}

impl Hub {
    fn start() -> Self {
        let files = fs::read_dir(oracle("tiny-llama")).unwrap().map(|entry| {
            let entry = entry.unwrap();
            (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
        });
        let state = Arc::new(Mutex::new(State { files: files.collect(), ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let served = state.clone();
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| served.lock().unwrap().answer(stream.unwrap()));
        });
        Self { state, endpoint, cache: TempDir::new().unwrap() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn open(&self, id: &str, offline: bool) -> Result<Checkpoint> {
        let (cache, endpoint) = (self.cache.path().into(), self.endpoint.clone());
        let repository = Repository::new(id, Settings { cache, endpoint, token: None, offline })?;
        Checkpoint::of(Files::Hub(Box::new(repository)))
    }

    /// As a server does when it starts. Also checks that the weights are the hub's.
    fn load(&self, offline: bool) -> Result<()> {
        let checkpoint = self.open("owner/tiny", offline)?;
        checkpoint.model()?;
        checkpoint.card()?;
        let weights = fs::read(checkpoint.file(WEIGHTS)?.unwrap())?;
        assert!(weights == self.state().files[WEIGHTS]);
        Ok(())
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.cache.path().join("models--owner--tiny").join(path)
    }

    fn interrupt(&self) {
        self.state().cuts = true;
        assert_fails(self.load(false), &[WEIGHTS, "start again"]);
        self.state().cuts = false;
    }
}

impl State {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map(|line| line.unwrap().to_lowercase());
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let path = head[0].split(' ').nth(1).unwrap();
        let range =
            head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
        let (start, is_probe) = range.map_or((0, false), |r| (r.0.parse().unwrap(), r.1 == "0"));
        self.requests.push((path.into(), start));
        if self.down {
            return;
        }
        let names: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
        let listing = json!({"sha": COMMIT, "siblings": names}).to_string();
        let name = path.strip_prefix(&format!("/owner/tiny/resolve/{COMMIT}/")).unwrap_or_default();
        let file = self.files.get(name).map_or(&[][..], Vec::as_slice);
        let (status, body) = match file.len() {
            _ if path.starts_with("/api/models/owner/tiny/") => (200, listing.as_bytes()),
            0 => (404, file),
            _ if is_probe => (206, &file[..1]),
            _ if self.ignores_ranges => (200, file),
            size if start >= size => (416, &file[..0]),
            _ => (206, &file[start..]),
        };
        let head = format!(
            "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n\
             Content-Range: bytes {start}-/{}\r\nETag: \"{}\"\r\nX-Repo-Commit: {COMMIT}\r\n\r\n",
            body.len(),
            file.len(),
            name.replace('.', "-"),
        );
        let sent = if self.cuts && name == WEIGHTS { body.len().div_ceil(2) } else { body.len() };
        // The client hangs up on a probe as soon as it has the head.
        stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).ok();
    }
}

#[test]
fn a_second_start_asks_nothing_of_the_network() {
    let hub = Hub::start();
    hub.load(false).unwrap();
    hub.state().requests.clear();
    hub.load(false).unwrap();
    hub.load(true).unwrap();
    assert_eq!(hub.state().requests, []);
}

#[test]
fn another_clients_cache_serves_with_no_network() {
    let hub = Hub::start();
    hub.load(false).unwrap();
    fs::remove_dir_all(hub.cached(".wingbeat")).unwrap();
    hub.state().down = true;
    for offline in [false, true] {
        hub.load(offline).unwrap();
        assert_eq!(hub.open("owner/tiny", offline).unwrap().file("absent.json").unwrap(), None);
    }
}

#[test]
fn an_interrupted_download_does_not_load_and_then_resumes() {
    let hub = Hub::start();
    hub.interrupt();
    assert_fails(hub.load(true), &[WEIGHTS, "HF_HUB_OFFLINE"]);
    hub.load(false).unwrap();
    let state = hub.state();
    let half = state.files[WEIGHTS].len().div_ceil(2);
    assert!(state.requests.iter().any(|(path, start)| path.ends_with(WEIGHTS) && *start == half));
}

#[test]
fn a_download_stopped_after_its_last_byte_is_finished() {
    let hub = Hub::start();
    hub.interrupt();
    fs::write(hub.cached("blobs/model-safetensors.part"), &hub.state().files[WEIGHTS]).unwrap();
    hub.load(false).unwrap();
}

#[test]
fn a_mirror_that_cannot_resume_leaves_no_wrong_file() {
    let hub = Hub::start();
    hub.interrupt();
    hub.state().ignores_ranges = true;
    assert_fails(hub.load(false), &["received", "start again"]);
    hub.load(false).unwrap();
}

#[test]
fn an_optional_file_that_was_never_fetched_is_not_taken_for_absent() {
    let hub = Hub::start();
    hub.open("owner/tiny", false).unwrap().model().unwrap();
    hub.state().down = true;
    assert_fails(hub.load(false), &["generation_config.json", "cannot be reached"]);
}

#[test]
fn an_unknown_model_is_explained() {
    let hub = Hub::start();
    assert_fails(hub.open("owner/typo", false), &["owner/typo", "404", "HF_TOKEN"]);
    assert_fails(hub.open("owner/tiny", true), &["owner/tiny", "HF_HUB_OFFLINE"]);
}

#[test]
fn the_usual_variables_place_the_cache() {
    let cache = |variables: &[(&str, &str)]| {
        let lookup = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned());
        Settings::from_variables(lookup).unwrap().cache
    };
    let all = [("HF_HUB_CACHE", "/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c")];
    let due = ["/a", "/b/hub", "/c/huggingface/hub"].map(PathBuf::from);
    assert_eq!([0, 1, 2].map(|first| cache(&all[first..])), due);
}
