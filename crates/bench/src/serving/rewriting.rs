//! A model copies a window of code, and its client predicts all of the copy but one line.

use anyhow::Result;
use serde_json::json;
use wingbeat_text::boundary;

use super::client::{Client, Timing};
use super::job::Job;

/// Times `job` with its prompt cached, and with a prediction that is made from the server's answer.
pub fn time(client: &Client, job: &Job) -> Result<Timing> {
    let answer = client.complete(job)?.text;
    // Under another salt, the cache no longer knows the answer.
    let mut job = job.clone();
    job.settings["cache_salt"] = json!(fastrand::u64(..).to_string());
    client.complete(&Job { new_tokens: 1, ..job.clone() })?;
    job.settings["prediction"] = json!({"type": "content", "content": before_an_edit(&answer)});
    client.complete(&job)
}

/// `text`, with another name in place of the first one after its middle.
fn before_an_edit(text: &str) -> String {
    let in_name = |c: char| c.is_alphanumeric() || c == '_';
    let middle = boundary(text, text.len() / 2);
    let (head, rest) = text.split_at(text[middle..].find('\n').map_or(middle, |at| middle + at));
    let (gap, rest) = rest.split_at(rest.find(in_name).unwrap_or(rest.len()));
    format!("{head}{gap}earlier_name{}", rest.trim_start_matches(in_name))
}
