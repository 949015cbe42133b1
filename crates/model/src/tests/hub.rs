//! Tests downloads against a mock hub that can fail on demand.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tempfile::TempDir;
use wingbeat_testing::{assert_fails, oracle};

use crate::Checkpoint;
use crate::checkpoint::Wanted;
use crate::checkpoint::files::{Files, Location};
use crate::hub::{Commit, HubName, HubSettings, Repository};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";

#[derive(Default)]
struct State {
    files: HashMap<String, Vec<u8>>,
    /// Each request's path and starting byte.
    requests: Vec<(String, usize)>,
    /// If this is set, the mock closes every connection at once.
    down: bool,
    /// The faults to inject into the next requests for the weights.
    faults: VecDeque<Fault>,
    /// The connections that have stalled.
    held: Vec<TcpStream>,
    parameters: u64,
    /// If this is set, the mock ignores `Range` headers.
    ignores_ranges: bool,
}

#[derive(Clone, Copy)]
enum Fault {
    /// Closes the connection after this many bytes of the body.
    Cut(usize),
    /// Stops sending after this many bytes of the body, or with `None` before the headers.
    Stall(Option<usize>),
    Status(u16),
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
        let timeout = Duration::from_secs(1);
        let settings = HubSettings {
            cache,
            endpoint,
            token: None,
            offline,
            timeout,
            proxies: Default::default(),
        };
        let repository = Repository::new(&HubName::parse(id).unwrap(), settings, Commit::Cached)?;
        Checkpoint::of(Files::new(Location::Hub(Box::new(repository))), None, Wanted::Model)
    }

    /// Loads the model as a starting server does, and checks that the weights match the hub's.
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
        self.state().faults = [1000, 1, 1, 1, 1].map(Fault::Cut).into();
        assert_fails(self.load(false), &[WEIGHTS, "broke off at 1000 of", "start again"]);
    }

    /// The starting byte of each request for the weights.
    fn starts(&self) -> Vec<usize> {
        let state = self.state();
        state.requests.iter().filter(|(path, _)| path.ends_with(WEIGHTS)).map(|r| r.1).collect()
    }
}

impl State {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map(|line| line.unwrap().to_lowercase());
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let path = head[0].split(' ').nth(1).unwrap();
        let range =
            head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
        let start = range.map_or(0, |(start, _)| start.parse().unwrap());
        self.requests.push((path.into(), start));
        if self.down {
            return;
        }
        let names: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
        let listing =
            json!({"sha": COMMIT, "siblings": names, "safetensors": {"total": self.parameters}})
                .to_string();
        let name = path.strip_prefix(&format!("/owner/tiny/resolve/{COMMIT}/")).unwrap_or_default();
        let file = self.files.get(name).map_or(&[][..], Vec::as_slice);
        let fault = if name == WEIGHTS { self.faults.pop_front() } else { None };
        let (status, body) = match file.len() {
            _ if path.starts_with("/api/models/owner/tiny/") => (200, listing.as_bytes()),
            0 => (404, file),
            _ if self.ignores_ranges => (200, file),
            size if start >= size => (416, &file[..0]),
            _ => (206, &file[start..]),
        };
        let status = if let Some(Fault::Status(status)) = fault { status } else { status };
        let (length, size) = (body.len(), file.len());
        let head = format!(
            "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n\
             Content-Range: bytes {start}-{}/{size}\r\n\r\n",
            size.saturating_sub(1),
        );
        let sent = match fault {
            Some(Fault::Stall(None)) => 0,
            Some(Fault::Cut(bytes) | Fault::Stall(Some(bytes))) => head.len() + bytes,
            _ => head.len() + length,
        };
        stream.write_all(&[head.as_bytes(), body].concat()[..sent]).ok();
        if let Some(Fault::Stall(_)) = fault {
            self.held.push(stream);
        }
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_second_start_asks_nothing_of_the_network() {
    let hub = Hub::start();
    hub.load(false).unwrap();
    hub.state().requests.clear();
    hub.load(false).unwrap();
    hub.load(true).unwrap();
    assert_eq!(hub.state().requests, []);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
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
#[ignore = "needs Python: run scripts/test unit"]
fn an_interrupted_download_does_not_load_and_then_resumes() {
    let hub = Hub::start();
    hub.interrupt();
    assert_fails(hub.load(true), &[WEIGHTS, "HF_HUB_OFFLINE"]);
    hub.load(false).unwrap();
    assert_eq!(hub.starts().last(), Some(&999));
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_download_retries_stalls_and_errors_while_it_makes_progress() {
    use Fault::{Cut, Stall, Status};
    let hub = Hub::start();
    let faults = [Stall(None), Status(503), Stall(Some(10)), Status(429), Cut(1), Cut(11), Cut(11)];
    hub.state().faults = faults.into();
    hub.load(false).unwrap();
    assert!(hub.state().faults.is_empty());
    assert_eq!(hub.starts().last(), Some(&29));
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_download_that_stays_stalled_is_given_up() {
    let hub = Hub::start();
    hub.state().faults = [Fault::Stall(Some(0)); 100].into();
    assert_fails(hub.load(false), &[WEIGHTS, "stalled at 0 of", "start again"]);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_refusal_is_not_tried_again() {
    let hub = Hub::start();
    hub.state().faults = [Fault::Status(403)].into();
    assert_fails(hub.load(false), &[WEIGHTS, "403", "HF_TOKEN"]);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_download_stopped_after_its_last_byte_is_finished() {
    let hub = Hub::start();
    hub.interrupt();
    let partial = hub.cached(&format!(".wingbeat/{COMMIT}/{WEIGHTS}"));
    fs::write(partial, &hub.state().files[WEIGHTS]).unwrap();
    hub.state().requests.clear();
    hub.load(false).unwrap();
    let last_byte = hub.state().files[WEIGHTS].len() - 1;
    assert_eq!(hub.starts(), [last_byte]);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_mirror_that_cannot_resume_gives_the_right_file_or_none() {
    let hub = Hub::start();
    hub.state().ignores_ranges = true;
    hub.state().faults = [Fault::Cut(1000); 5].into();
    assert_fails(hub.load(false), &["broke off at 1000 of"]);
    hub.load(false).unwrap();
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_models_size_is_known_before_its_download() {
    let hub = Hub::start();
    let to_download = || hub.open("owner/tiny", false).unwrap().parameters_to_download();
    hub.state().parameters = 1 << 50;
    for _ in 0..2 {
        assert_eq!(to_download(), Some(1 << 50));
    }
    assert_eq!(hub.starts(), [0; 0]);
    hub.load(false).unwrap();
    hub.state().requests.clear();
    assert_eq!(to_download(), None);
    assert_eq!(hub.state().requests, []);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn an_optional_file_that_was_never_fetched_is_not_taken_for_absent() {
    let hub = Hub::start();
    hub.open("owner/tiny", false).unwrap().model().unwrap();
    hub.state().down = true;
    assert_fails(hub.load(false), &["generation_config.json", "cannot be reached"]);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn an_unknown_model_is_explained() {
    let hub = Hub::start();
    assert_fails(hub.open("owner/typo", false), &["owner/typo", "404", "HF_TOKEN"]);
    assert_fails(hub.open("owner/tiny", true), &["owner/tiny", "HF_HUB_OFFLINE"]);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn the_usual_variables_place_the_cache() {
    let cache = |variables: &[(&str, &str)]| {
        let lookup = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned());
        HubSettings::from_variables(lookup).unwrap().cache
    };
    let all = [("HF_HUB_CACHE", "/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c")];
    let due = ["/a", "/b/hub", "/c/huggingface/hub"].map(PathBuf::from);
    assert_eq!([0, 1, 2].map(|first| cache(&all[first..])), due);
}
