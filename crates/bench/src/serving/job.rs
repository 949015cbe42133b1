//! One request of a workload.

use serde_json::{Value, json};

use crate::replay::Action;

#[derive(Clone)]
pub struct Job {
    pub prompt: String,
    /// The text after the cursor. With one, the request goes to llama.cpp's `/infill`.
    pub suffix: Option<String>,
    pub new_tokens: usize,
    /// An object with the rest of the request's body.
    pub settings: Value,
    /// False for the request that opens a file, which only fills the server's cache.
    pub timed: bool,
    /// In a commit replay, what the user did just before.
    pub action: Option<Action>,
}

impl Job {
    pub fn greedy(prompt: &str, new_tokens: usize) -> Self {
        let settings = json!({"temperature": 0});
        Self {
            prompt: prompt.into(),
            suffix: None,
            new_tokens,
            settings,
            timed: true,
            action: None,
        }
    }

    pub fn opening(prompt: &str) -> Self {
        Self { timed: false, ..Self::greedy(prompt, 1) }
    }
}
