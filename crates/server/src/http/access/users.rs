//! `--users FILE`: maps API keys to users, and limits each user's requests in progress.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use ring::digest::{SHA256, digest};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use wingbeat_core::Error;
use wingbeat_model::read_text;
use wingbeat_system::sync::lock;

use crate::completion::limits::USER_SEQUENCES;

const NAME_CHARACTERS: usize = 64;

pub struct Users {
    path: PathBuf,
    keys: Mutex<Keys>,
    versions: Mutex<Versions>,
}

/// A regular file's time of modification and length. A pipe has none, as it cannot be read twice.
type Version = Option<(SystemTime, u64)>;

struct Versions {
    last_read: Version,
    last_seen: Version,
}

fn version(path: &Path) -> Version {
    let file = path.metadata().ok().filter(|file| file.is_file())?;
    Some((file.modified().ok()?, file.len()))
}

/// Users are looked up by the hash of their key, so that a lookup's timing reveals nothing about
/// any key.
type Keys = HashMap<[u8; 32], Arc<User>>;

pub struct User {
    pub name: String,
    /// The user's quotas of sequences in progress: one for ordinary requests, and one for editor
    /// requests.
    quota: [Arc<Semaphore>; 2],
}

/// Checks an API key. It is trimmed first, since a key from a file often ends in a newline.
pub fn parse_key(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        key if key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(key.into()),
        _ => Err("the API key must be printable ASCII with no spaces, to fit in a header"),
    }
}

impl Users {
    pub fn read(path: &Path) -> Result<Self> {
        let versions = Versions { last_read: version(path), last_seen: None };
        let keys = read_keys(path, HashMap::new())?;
        if keys.is_empty() {
            log::warn!(
                "{} has no keys yet, so nobody can use it until some are added",
                path.display()
            );
        }
        Ok(Self { path: path.into(), keys: keys.into(), versions: versions.into() })
    }

    /// Whether the file has changed since it was read, but not since the previous call. So a caller
    /// that polls does not read a file that is still being written.
    pub fn has_changed(&self) -> bool {
        let (now, mut versions) = (version(&self.path), lock(&self.versions));
        std::mem::replace(&mut versions.last_seen, now) == now && now != versions.last_read
    }

    /// Returns how many keys there are now. After an error the list is as it was.
    pub fn reread(&self) -> Result<usize> {
        lock(&self.versions).last_read = version(&self.path);
        let users = Vec::from_iter(lock(&self.keys).values().cloned());
        let by_name = users.into_iter().map(|user| (user.name.clone(), user));
        let keys = read_keys(&self.path, by_name.collect())?;
        // An empty file is more likely a failed or unfinished export than a wish to lock everyone
        // out.
        ensure!(!keys.is_empty(), "{} has no keys", self.path.display());
        let count = keys.len();
        *lock(&self.keys) = keys;
        Ok(count)
    }

    pub fn with_key(&self, offer: &[u8]) -> Option<Arc<User>> {
        lock(&self.keys).get(&hash(offer)).cloned()
    }
}

/// A user who is already in `known` keeps their count of sequences in progress.
fn read_keys(path: &Path, mut known: HashMap<String, Arc<User>>) -> Result<Keys> {
    let text = read_text(path)?.replace("\r\n", "\n");
    let mut keys = Keys::new();
    for (line, number) in text.split(['\n', '\r']).zip(1..) {
        let place = || format!("{}, line {number}", path.display());
        let Some((name, key)) = entry(line).with_context(place)? else { continue };
        let user = known.entry(name.into()).or_insert_with(|| {
            let quota = [(); 2].map(|()| Arc::new(Semaphore::new(USER_SEQUENCES)));
            Arc::new(User { name: name.into(), quota })
        });
        let earlier = keys.insert(hash(key.as_bytes()), user.clone());
        ensure!(earlier.is_none(), "{}: an earlier line has this key", place());
    }
    Ok(keys)
}

fn hash(key: &[u8]) -> [u8; 32] {
    digest(&SHA256, key).as_ref().try_into().expect("the hash has 32 bytes")
}

/// No error shows the line, since any word of it may be a key.
fn entry(line: &str) -> Result<Option<(&str, String)>> {
    let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
    let (name, key) = match Vec::from_iter(words)[..] {
        [] => return Ok(None),
        [name, key] => (name, key),
        _ => bail!("expected a name and a key, with a space between them and none inside them"),
    };
    let is_plain = |letter: char| letter.is_alphanumeric() || "._-@+'".contains(letter);
    ensure!(
        name.chars().all(is_plain) && name.chars().count() <= NAME_CHARACTERS,
        "a name is at most {NAME_CHARACTERS} letters, digits and . _ - @ + '"
    );
    Ok(Some((name, parse_key(key).map_err(anyhow::Error::msg)?)))
}

impl User {
    /// Takes `sequences` from the user's quota, which keeps one user from filling the queue.
    pub fn reserve_sequences(
        &self,
        sequences: usize,
        for_editor: bool,
    ) -> Result<OwnedSemaphorePermit, Error> {
        let quota = self.quota[usize::from(for_editor)].clone();
        quota.try_acquire_many_owned(sequences as u32).map_err(|_| {
            Error::Unavailable(format!(
                "a user may have {USER_SEQUENCES} sequences in progress; try again shortly"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_save_it_and_a_bad_one_changes_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let write = |text: &str| std::fs::write(&file, text).unwrap();
        write("\u{feff}# The team\r\n\r\nzoë\tk#1  # laptop\r\n  zoë k2\r\nb@c.d k3");
        let users = Users::read(file.path()).unwrap();
        let name = |key: &str| users.with_key(key.as_bytes()).map(|user| user.name.clone());
        assert_eq!(
            [name("k#1"), name("k2"), name("k")],
            [Some("zoë".into()), Some("zoë".into()), None]
        );
        for (text, cause) in [
            ("a k\nsecret", "line 2: expected a name and a key"),
            ("", "has no keys"),
            ("# a secret\r\n", "has no keys"),
            ("a b secret", "line 1: expected"),
            ("a secret\nb secret", "line 2: an earlier line has this key"),
            ("a\" secret", "line 1: a name is"),
            ("a secreté", "line 1: the API key must be"),
        ] {
            write(text);
            let error = format!("{:#}", users.reread().unwrap_err());
            assert!(error.contains(cause) && !error.contains("secret"), "{error}");
            assert_eq!(name("k3").as_deref(), Some("b@c.d"));
        }
        let held = users.with_key(b"k2").unwrap().reserve_sequences(USER_SEQUENCES, false).unwrap();
        write("# Saved on an old Mac\rzoë k4\r");
        assert_eq!((users.reread().unwrap(), name("k2")), (1, None));
        let user = users.with_key(b"k4").unwrap();
        assert!(
            user.reserve_sequences(1, false).is_err() && user.reserve_sequences(1, true).is_ok()
        );
        drop(held);
        assert!(user.reserve_sequences(1, false).is_ok());
    }
}
