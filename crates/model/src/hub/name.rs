//! A model's name on the hub: `owner/name`, maybe with `@revision` and `:quantization`.

use std::fmt;

const MAIN: &str = "main";
const FOLDER_PREFIX: &str = "models--";

#[derive(Clone, Debug, PartialEq)]
pub struct HubName {
    pub id: String,
    /// A branch, a tag, a reference such as `refs/pr/1`, or a commit.
    pub revision: String,
    /// This picks one of a repository's GGUFs.
    pub quantization: Option<String>,
}

impl HubName {
    pub fn parse(text: &str) -> Option<Self> {
        let after =
            |sign| text.split_once(sign).and_then(|(_, rest)| rest.split(['@', ':']).next());
        let (id, revision, quantization) =
            (text.split(['@', ':']).next()?, after('@').unwrap_or(MAIN), after(':'));
        // Each part becomes a path in the cache, so it must not be able to escape from there.
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_name = id.split('/').count() <= 2
            && id.split('/').chain(revision.split('/')).chain(quantization).all(is_part);
        is_name.then(|| Self {
            id: id.into(),
            revision: revision.into(),
            quantization: quantization.map(Into::into),
        })
    }

    /// The name of its folder in the cache.
    pub fn folder(&self) -> String {
        format!("{FOLDER_PREFIX}{}", self.id.replace('/', "--"))
    }

    pub fn of_folder(folder: &str) -> Option<Self> {
        Self::parse(&folder.strip_prefix(FOLDER_PREFIX)?.replacen("--", "/", 1))
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &*self.revision {
            MAIN => write!(out, "{}", self.id),
            revision => write!(out, "{}@{revision}", self.id),
        }
    }
}
