//! `wingbeat status`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use indicatif::{HumanBytes, HumanCount, HumanDuration};
use serde_json::Value;

use super::remote::{Remote, printable};
use super::table::table;

#[derive(Args)]
pub struct Arguments {
    /// The address of a Wingbeat server [default: this machine's]
    #[arg(long, env = "WINGBEAT_URL", hide_env_values = true)]
    url: Option<String>,
    /// The key that the server needs, if any
    #[arg(long, env = "WINGBEAT_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// The port of this machine's server
    #[arg(long, env = "WINGBEAT_PORT", default_value_t = 5000)]
    port: u16,
    /// Print the server's reply as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { url, api_key, port, json }: Arguments) -> Result<()> {
    let server = Remote::new(&url.unwrap_or(format!("localhost:{port}")), api_key.as_deref())?;
    let status = server.get("/status")?;
    let report = report(&server.origin, &status).with_context(|| server.not_wingbeat())?;
    let text = if json { format!("{status:#}\n") } else { report };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// Returns `None` if `status` is not the reply of a Wingbeat server.
fn report(origin: &str, status: &Value) -> Option<String> {
    let (models, requests) = (status["models"].as_array()?, status["requests"].as_array()?);
    let mut text = format!("Wingbeat {} at {origin}", printable(status["version"].as_str()?));
    if let Some(bytes) = status["memory_bytes"].as_u64() {
        text += &format!(", using {} of memory", HumanBytes(bytes));
    }
    text += "\n";
    text.extend(models.iter().map(describe_model));
    text += "\n";
    if requests.is_empty() {
        return Some(text + "You have sent it no requests yet.\n");
    }
    let header =
        ["AGO", "CLIENT", "ROUTE", "MODEL", "WAIT", "TOTAL", "PROMPT", "COMPUTED", "NEW", "RESULT"];
    let mut rows = vec![header.map(String::from)];
    rows.extend(requests.iter().map(request_row));
    if models.len() == 1 {
        rows.iter_mut().for_each(|row| row[3].clear());
    }
    Some(text + &table(&rows, &[0, 4, 5, 6, 7, 8]))
}

fn describe_model(model: &Value) -> String {
    let state = match model["problem"].as_str() {
        Some(problem) => format!("not ready: {}", printable(problem)),
        None => format!("ready on {}", word(&model["device"])),
    };
    let cache = match (&model["cache_used_tokens"], &model["cache_capacity_tokens"]) {
        (_, Value::Null) => String::new(),
        (Value::Null, all) => format!("  KV cache: {} tokens\n", count(all)),
        (used, all) => format!("  KV cache: {} of {} tokens in use\n", count(used), count(all)),
    };
    format!("\n{}\n  {state}\n{cache}", word(&model["name"]))
}

fn request_row(request: &Value) -> [String; 10] {
    let age = Duration::from_secs(request["age_seconds"].as_u64().unwrap_or_default());
    let time = |field| request[field].as_f64().map_or("-".into(), |time| format!("{time:.0} ms"));
    [
        format!("{:#}", HumanDuration(age)),
        word(&request["client"]),
        word(&request["route"]),
        word(&request["model"]),
        time("wait_ms"),
        time("total_ms"),
        count(&request["prompt_tokens"]),
        count(&request["computed_tokens"]),
        count(&request["generated_tokens"]),
        word(&request["result"]),
    ]
}

fn word(value: &Value) -> String {
    printable(value.as_str().filter(|text| !text.is_empty()).unwrap_or("-"))
}

fn count(value: &Value) -> String {
    value.as_u64().map_or("-".into(), |count| HumanCount(count).to_string())
}
