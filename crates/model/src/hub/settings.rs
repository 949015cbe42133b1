//! The variables that every hub client reads.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use super::proxies::Proxies;

const USUAL_TIMEOUT: Duration = Duration::from_secs(30);

pub struct HubSettings {
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    /// How long a download may wait for its next byte.
    pub timeout: Duration,
    pub proxies: Proxies,
}

impl HubSettings {
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variable = |name: &str| lookup(name).filter(|value| !value.trim().is_empty());
        let folder = |name: &str| variable(name).map(PathBuf::from);
        let home = folder("HF_HOME").or_else(|| {
            let cache = folder("XDG_CACHE_HOME").or(std::env::home_dir().map(|h| h.join(".cache")));
            cache.map(|cache| cache.join("huggingface"))
        });
        let cache = folder("HF_HUB_CACHE").or(home.as_ref().map(|home| home.join("hub")));
        let token_file = folder("HF_TOKEN_PATH").or(home.map(|home| home.join("token")));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file?).ok());
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let is_set = |name: &str| {
            let value = variable(name).unwrap_or_default().to_ascii_lowercase();
            ["1", "true", "yes", "on"].contains(&value.trim())
        };
        let token = token.filter(|_| !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Some(USUAL_TIMEOUT), |text| {
            let timeout = Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
            timeout.filter(|timeout| !timeout.is_zero())
        });
        Ok(Self {
            cache: std::path::absolute(cache.context("set HF_HOME to a folder for downloads")?)?,
            endpoint: endpoint.trim().trim_end_matches('/').into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: is_set("HF_HUB_OFFLINE"),
            proxies: Proxies::from_variables(variable),
            timeout: timeout
                .context("HF_HUB_DOWNLOAD_TIMEOUT must be a number of seconds above 0")?,
        })
    }
}
