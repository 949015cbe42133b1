//! Identifies models, so that a request is never answered by a different model than the one it
//! names.

use std::fmt;

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A hash of a model's config, the sizes of its weight files, and samples of its tensors. It
/// does not depend on where the files are. Proxies and backends of different releases compare it,
/// so the way it is computed must never change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Fingerprint(u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// The hub id, or the folder's name.
    pub checkpoint: String,
    /// The `NAME` of `--model NAME=SOURCE`.
    pub name: Option<String>,
    /// This is `None` where the weights are absent, as they may be beside a proxy.
    pub fingerprint: Option<Fingerprint>,
    /// The fingerprint of the config alone.
    pub config: Fingerprint,
    pub hub: Option<HubSource>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HubSource {
    /// The id and the revision, as in `owner/name@main`.
    pub name: String,
    pub commit: String,
}

impl Identity {
    /// Whether `other` is the same model, as far as the files available on both sides can tell.
    pub fn matches(&self, other: &Self) -> bool {
        let hubs = self.hub.as_ref().zip(other.hub.as_ref());
        // Two machines' caches may hold different commits of the revision that both were given.
        if hubs.is_some_and(|(own, others)| own.name.eq_ignore_ascii_case(&others.name)) {
            return true;
        }
        if let (Some(own), Some(others)) = (self.fingerprint, other.fingerprint) {
            return own == others;
        }
        let names = self.name.as_ref().zip(other.name.as_ref());
        match hubs {
            Some((own, others)) => own.commit == others.commit,
            None => {
                self.config == other.config
                    && names.is_none_or(|(own, others)| own.eq_ignore_ascii_case(others))
            }
        }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let name = self.name.as_deref().filter(|&name| name != self.checkpoint);
        out.write_str(&super::model_list::entry(name, &self.checkpoint))?;
        self.fingerprint.map_or(Ok(()), |fingerprint| write!(out, " ({fingerprint})"))
    }
}

impl Fingerprint {
    /// Key order and white space do not affect the result.
    pub fn of_config(mut config: Value) -> Self {
        config.sort_all_objects();
        Self::from_hash(digest(&SHA256, config.to_string().as_bytes()).as_ref())
    }

    pub fn to_bytes(self) -> [u8; 8] {
        self.0.to_le_bytes()
    }

    pub fn from_hash(hash: &[u8]) -> Self {
        Self(u64::from_be_bytes(*hash.first_chunk().expect("a hash has 32 bytes")))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "fp_{:016x}", self.0)
    }
}

impl From<Fingerprint> for String {
    fn from(fingerprint: Fingerprint) -> Self {
        fingerprint.to_string()
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(text.trim_start_matches("fp_"), 16).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_weights_the_hub_source_the_config_and_the_name_decide() {
        let served = Identity {
            checkpoint: "o/base".into(),
            name: Some("code".into()),
            fingerprint: Some(Fingerprint(1)),
            config: Fingerprint(2),
            hub: Some(HubSource { name: "o/base@main".into(), commit: "1".into() }),
        };
        let folder = Identity { name: None, fingerprint: None, hub: None, ..served.clone() };
        let on_hub = |name: &str, commit: &str| {
            let hub = Some(HubSource { name: name.into(), commit: commit.into() });
            Identity { hub, ..folder.clone() }
        };
        for (own, matches) in [
            (folder.clone(), true),
            (Identity { config: Fingerprint(3), ..folder.clone() }, false),
            (Identity { name: Some("chat".into()), ..folder.clone() }, false),
            (Identity { fingerprint: Some(Fingerprint(3)), ..folder.clone() }, false),
            (on_hub("O/Base@main", "2"), true),
            (on_hub("o/base@v1", "1"), true),
            (on_hub("o/base@v1", "2"), false),
            (on_hub("o/instruct@main", "2"), false),
        ] {
            assert_eq!(own.matches(&served), matches, "{own:?}");
        }
    }
}
