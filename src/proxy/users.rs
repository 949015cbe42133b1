//! `--users FILE`: whose each key is, and what keeps one user's requests from another's.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::access::parse_key;
use super::limits::USER_SEQUENCES;
use crate::generation::Error;
use crate::model::read_text;
use crate::sync::lock;

const NAME_CHARACTERS: usize = 64;

pub struct Users {
    path: PathBuf,
    keys: Mutex<Vec<(String, Arc<User>)>>,
}

pub struct User {
    pub name: String,
    /// The places for the user's other sequences, and for those that an editor waits for.
    places: [Arc<Semaphore>; 2],
}

impl Users {
    pub fn read(path: &Path) -> Result<Self> {
        let users = Self { path: path.into(), keys: Mutex::default() };
        users.reread().map(|_| users)
    }

    /// Returns how many keys there are now. After an error the list is as it was.
    pub fn reread(&self) -> Result<usize> {
        let text = read_text(&self.path)?;
        let mut known: Vec<Arc<User>> =
            lock(&self.keys).iter().map(|(_, user)| user.clone()).collect();
        let mut keys = Vec::<(String, Arc<User>)>::new();
        for (line, number) in text.lines().zip(1..) {
            let place = || format!("{}, line {number}", self.path.display());
            let Some((name, key)) = entry(line).with_context(place)? else { continue };
            ensure!(
                keys.iter().all(|(other, _)| *other != key),
                "{}: an earlier line has this key",
                place()
            );
            let user = known.iter().find(|user| user.name == name).cloned().unwrap_or_else(|| {
                let places = [(); 2].map(|()| Arc::new(Semaphore::new(USER_SEQUENCES)));
                Arc::new(User { name: name.into(), places })
            });
            known.push(user.clone());
            keys.push((key, user));
        }
        let count = keys.len();
        *lock(&self.keys) = keys;
        Ok(count)
    }

    pub fn with_key(&self, offer: &[u8]) -> Option<Arc<User>> {
        let keys = lock(&self.keys);
        keys.iter()
            .find(|(key, _)| offer.ct_eq(key.as_bytes()).into())
            .map(|(_, user)| user.clone())
    }

    pub fn any_key(&self, test: impl Fn(&str) -> bool) -> bool {
        lock(&self.keys).iter().any(|(key, _)| test(key))
    }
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
    /// The cache salt of a request that asks for `own`. Its first byte is in no UTF-8 text, so no
    /// request can ask for a user's.
    pub fn salt(&self, own: &[u8]) -> Vec<u8> {
        let hash = digest(&SHA256, &[self.name.as_bytes(), b"\0", own].concat());
        [&[0xff], hash.as_ref()].concat()
    }

    /// The scheduler takes all of a user's requests for one client's, on every proxy.
    pub fn group(&self) -> u64 {
        bytemuck::pod_read_unaligned::<u64>(&self.salt(b"")[1..9]) | 1
    }

    /// Keeps one user from filling the queue.
    pub fn take_places(
        &self,
        sequences: usize,
        for_editor: bool,
    ) -> Result<OwnedSemaphorePermit, Error> {
        let places = self.places[usize::from(for_editor)].clone();
        places.try_acquire_many_owned(sequences as u32).map_err(|_| {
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
        let held = users.with_key(b"k2").unwrap().take_places(USER_SEQUENCES, false).unwrap();
        write("zoë k4");
        assert_eq!((users.reread().unwrap(), name("k2")), (1, None));
        let user = users.with_key(b"k4").unwrap();
        assert!(user.take_places(1, false).is_err() && user.take_places(1, true).is_ok());
        drop(held);
        assert!(user.take_places(1, false).is_ok());
    }
}
