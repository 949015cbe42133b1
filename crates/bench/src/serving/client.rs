//! Makes one streamed completion and notes when each part of it came.

use std::io::{BufRead, BufReader};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::crowding::Load;
use super::job::Job;
use crate::replay::Action;
use crate::server::{Server, explain};

pub struct Client {
    server: Server,
    model: String,
}

/// Times are in seconds since the request was sent.
#[derive(Debug, Default, PartialEq)]
pub struct Timing {
    /// When each piece of text came. Never empty.
    pub pieces: Vec<f64>,
    pub done: f64,
    pub text: String,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub action: Option<Action>,
}

impl Timing {
    pub fn computed_tokens(&self) -> u64 {
        self.prompt_tokens.saturating_sub(self.cached_tokens)
    }
}

impl Client {
    pub fn new(server: Server, model: Option<String>) -> Result<Self> {
        let model = match model {
            Some(name) => name,
            None => (server.first_model()?["id"].as_str())
                .context("the server lists no model; name one with --model")?
                .into(),
        };
        Ok(Self { server, model })
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    pub fn complete(&self, job: &Job) -> Result<Timing> {
        let mut body = job.settings.clone();
        body["model"] = json!(self.model);
        // So that every server does the same work.
        body["ignore_eos"] = json!(true);
        body["stream"] = json!(true);
        let route = match &job.suffix {
            None => {
                body["prompt"] = json!(job.prompt);
                body["max_tokens"] = json!(job.new_tokens);
                body["stream_options"] = json!({"include_usage": true});
                "v1/completions"
            }
            Some(suffix) => {
                let line_start = job.prompt.rfind('\n').map_or(0, |at| at + 1);
                body["input_prefix"] = json!(job.prompt[..line_start]);
                body["prompt"] = json!(job.prompt[line_start..]);
                body["input_suffix"] = json!(suffix);
                body["n_predict"] = json!(job.new_tokens);
                "infill"
            }
        };
        let request = self.server.post(route);
        let body = body.to_string();

        let sent = Instant::now();
        let response = request.send_string(&body).map_err(explain)?;
        let timing = read(BufReader::new(response.into_reader()), || sent.elapsed().as_secs_f64())?;
        ensure!(
            timing.output_tokens == job.new_tokens as u64,
            "the server made {} tokens of {}; it must honour ignore_eos and include_usage",
            timing.output_tokens,
            job.new_tokens
        );
        Ok(Timing { action: job.action, ..timing })
    }

    /// Sends a load's request once, under a salt that no cache has seen.
    pub fn send(&self, load: &Load) -> Result<()> {
        let mut body = load.body.clone();
        if body["model"].is_null() {
            body["model"] = json!(self.model);
        }
        body["cache_salt"] = json!(fastrand::u64(..).to_string());
        match self.server.post(load.route).send_string(&body.to_string()) {
            Ok(_) => ensure!(load.status == 200, "the server took a request that it should refuse"),
            Err(ureq::Error::Status(status, _)) if status == load.status => {}
            Err(error) => return Err(explain(error)),
        }
        Ok(())
    }
}

/// Reads server-sent events to their end, in OpenAI's form or in that of `/infill`.
fn read(stream: impl BufRead, mut clock: impl FnMut() -> f64) -> Result<Timing> {
    let mut timing = Timing::default();
    let mut finished = false;
    for line in stream.lines() {
        let line = line.context("the stream broke off")?;
        let data = line.strip_prefix("data:").map(str::trim);
        let Some(data) = data.filter(|&data| data != "[DONE]") else { continue };
        timing.done = clock();
        let event: Value = serde_json::from_str(data).context("an event is not JSON")?;
        if !event["error"].is_null() {
            bail!("the server failed the request: {}", event["error"]);
        }
        let (choice, usage) = (&event["choices"][0], &event["usage"]);
        let text = choice["text"].as_str().or(event["content"].as_str()).unwrap_or_default();
        finished |= choice["finish_reason"].is_string() || event["stop"] == true;
        if !text.is_empty() || (finished && timing.pieces.is_empty()) {
            timing.pieces.push(timing.done);
            timing.text.push_str(text);
        }
        let count = |value: &Value| value.as_u64().unwrap_or(0);
        if event["stop"] == true {
            let computed = count(&event["timings"]["prompt_n"]);
            timing.prompt_tokens = count(&event["tokens_evaluated"]);
            timing.cached_tokens = timing.prompt_tokens.saturating_sub(computed);
            timing.output_tokens = count(&event["tokens_predicted"]);
        } else if usage.is_object() {
            timing.prompt_tokens = count(&usage["prompt_tokens"]);
            timing.cached_tokens = count(&usage["prompt_tokens_details"]["cached_tokens"]);
            timing.output_tokens = count(&usage["completion_tokens"]);
        }
    }
    ensure!(finished, "the stream ended without a finish_reason");
    Ok(timing)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The clock advances by a second for each event.
    fn read_events(events: &[Value]) -> Result<Timing> {
        let lines: Vec<_> = events.iter().map(|event| format!("data: {event}\r\n\r\n")).collect();
        let mut seconds = (1..).map(f64::from);
        let stream = format!(": ping\n\n{}data: [DONE]\n\n", lines.concat());
        read(stream.as_bytes(), || seconds.next().unwrap())
    }

    fn piece(text: &str, finish_reason: Option<&str>) -> Value {
        json!({"choices": [{"text": text, "finish_reason": finish_reason}], "usage": null})
    }

    #[test]
    fn only_events_with_text_count_as_pieces() {
        let usage = json!({"choices": [], "usage": {
            "prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4},
        }});
        let events = [
            piece("", None),
            piece("a", None),
            piece("bc", None),
            piece("", Some("length")),
            usage,
        ];
        let expected = Timing {
            pieces: vec![2.0, 3.0],
            done: 5.0,
            text: "abc".into(),
            prompt_tokens: 9,
            cached_tokens: 4,
            output_tokens: 3,
            action: None,
        };
        assert_eq!(read_events(&events).unwrap(), expected);
        assert_eq!(read_events(&[piece("", Some("length"))]).unwrap().pieces, [1.0]);
    }

    #[test]
    fn a_failed_or_cut_stream_is_not_a_result() {
        let failed = [piece("a", None), json!({"error": {"message": "out of luck"}})];
        assert!(read_events(&failed).unwrap_err().to_string().contains("out of luck"));
        assert!(read_events(&failed[..1]).unwrap_err().to_string().contains("finish_reason"));
    }
}
