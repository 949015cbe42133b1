//! Timings become a table, a row as each is measured, and JSON.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use super::client::Timing;
use crate::replay::Action;

/// Output counts as repeated where this many bytes of it have come before.
const REPEAT_BYTES: usize = 32;

#[derive(Serialize)]
pub struct Report {
    url: String,
    model: String,
    seed: u32,
    results: Vec<Summary>,
}

#[derive(Serialize)]
pub struct Summary {
    workload: String,
    requests: usize,
    seconds: f64,
    prompt_tokens: u64,
    cached_tokens: u64,
    median_prompt_tokens: u64,
    /// Four requests in five computed at most this many prompt tokens.
    p80_computed_tokens: u64,
    output_tokens: u64,
    output_tokens_per_second: f64,
    /// Time to first token.
    ttft_ms: Option<Spread>,
    /// For each request, the time per output token after the first.
    tpot_ms: Option<Spread>,
    /// Inter-token latency: the pauses between pieces of text.
    itl_ms: Option<Spread>,
    latency_ms: Option<Spread>,
    /// Output that loops flatters speculation.
    repeated_share: f64,
    /// Equal when the answers were.
    output_hash: String,
    /// In a commit replay, the prompt tokens that were computed after each kind of action.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    computed_by_action: BTreeMap<Action, Computed>,
}

#[derive(Serialize)]
struct Computed {
    requests: usize,
    tokens: u64,
    median: u64,
    p95: u64,
}

#[derive(Debug, PartialEq, Serialize)]
struct Spread {
    mean: f64,
    median: f64,
    p90: f64,
    /// By nearest rank, so the highest of fewer than 100 values.
    p99: f64,
}

impl Report {
    pub fn start(url: &str, model: &str, seed: u32) -> Self {
        println!("{model} at {url}, seed {seed}. Latencies are mean, median and P99 in ms.\n");
        println!(
            "{:<16} {:>8} {:>8} {:>6} {:>7}{:>27}{:>27}{:>27}{:>27}",
            "workload",
            "seconds",
            "tokens/s",
            "cached",
            "repeats",
            "first token",
            "per output token",
            "between tokens",
            "whole request"
        );
        Self { url: url.into(), model: model.into(), seed, results: Vec::new() }
    }

    pub fn add(&mut self, row: Summary) {
        let cells = [&row.ttft_ms, &row.tpot_ms, &row.itl_ms, &row.latency_ms].map(|spread| {
            let Some(Spread { mean, median, p99, .. }) = spread else {
                return format!("{:>27}", "-");
            };
            format!(" {mean:8.1} {median:8.1} {p99:8.1}")
        });
        println!(
            "{:<16} {:8.3} {:8.1} {:5.0}% {:6.0}%{}",
            row.workload,
            row.seconds,
            row.output_tokens_per_second,
            100.0 * row.cached_tokens as f64 / row.prompt_tokens.max(1) as f64,
            100.0 * row.repeated_share,
            cells.concat()
        );
        for (action, Computed { requests, tokens, median, p95 }) in &row.computed_by_action {
            let action = serde_json::json!(action);
            println!(
                "  {:<14} {requests:5} requests computed {tokens:7} prompt tokens: median {median}, P95 {p95}",
                action.as_str().unwrap_or_default()
            );
        }
        self.results.push(row);
    }

    pub fn save(&self, json: Option<&Path>) -> Result<()> {
        let Some(path) = json else { return Ok(()) };
        std::fs::write(path, serde_json::to_string_pretty(self)? + "\n")
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

impl Summary {
    pub fn new(workload: String, timings: &[Timing], seconds: f64) -> Self {
        let total = |count: fn(&Timing) -> u64| timings.iter().map(count).sum();
        let output_tokens = total(|timing| timing.output_tokens);
        let per_token = timings.iter().filter(|timing| timing.output_tokens > 1);
        let pauses = timings.iter().flat_map(|timing| timing.pieces.windows(2));
        let mut hasher = DefaultHasher::new();
        timings.iter().for_each(|timing| timing.text.hash(&mut hasher));
        Self {
            workload,
            requests: timings.len(),
            seconds,
            prompt_tokens: total(|timing| timing.prompt_tokens),
            cached_tokens: total(|timing| timing.cached_tokens),
            median_prompt_tokens: quantile(50, timings.iter().map(|it| it.prompt_tokens)),
            p80_computed_tokens: quantile(80, timings.iter().map(Timing::computed_tokens)),
            output_tokens,
            output_tokens_per_second: output_tokens as f64 / seconds,
            ttft_ms: spread(timings.iter().map(|timing| timing.pieces[0])),
            tpot_ms: spread(
                per_token.map(|t| (t.done - t.pieces[0]) / (t.output_tokens - 1) as f64),
            ),
            itl_ms: spread(pauses.map(|pair| pair[1] - pair[0])),
            latency_ms: spread(timings.iter().map(|timing| timing.done)),
            repeated_share: repeated_share(timings),
            output_hash: format!("{:016x}", hasher.finish()),
            computed_by_action: computed_by_action(timings),
        }
    }
}

fn quantile(percent: usize, counts: impl Iterator<Item = u64>) -> u64 {
    let mut counts: Vec<u64> = counts.collect();
    counts.sort_unstable();
    counts.get(counts.len() * percent / 100).copied().unwrap_or(0)
}

fn computed_by_action(timings: &[Timing]) -> BTreeMap<Action, Computed> {
    let computed = |action| {
        let after_it = timings.iter().filter(|timing| timing.action == Some(action));
        let counts = after_it.map(Timing::computed_tokens);
        let [median, p95] = [50, 95].map(|percent| quantile(percent, counts.clone()));
        (action, Computed { requests: counts.clone().count(), tokens: counts.sum(), median, p95 })
    };
    let actions: HashSet<_> = timings.iter().filter_map(|timing| timing.action).collect();
    actions.into_iter().map(computed).collect()
}

fn spread(seconds: impl Iterator<Item = f64>) -> Option<Spread> {
    let mut values: Vec<f64> = seconds.map(|seconds| seconds * 1e3).collect();
    values.sort_by(f64::total_cmp);
    let count = values.len();
    (count > 0).then(|| Spread {
        mean: values.iter().sum::<f64>() / count as f64,
        median: (values[(count - 1) / 2] + values[count / 2]) / 2.0,
        p90: values[(90 * count).div_ceil(100) - 1],
        p99: values[(99 * count).div_ceil(100) - 1],
    })
}

fn repeated_share(timings: &[Timing]) -> f64 {
    let (mut all, mut distinct) = (0, 0);
    for timing in timings {
        let windows = timing.text.as_bytes().windows(REPEAT_BYTES);
        all += windows.len();
        distinct += windows.collect::<HashSet<_>>().len();
    }
    (all - distinct) as f64 / all.max(1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_tells_the_latencies_apart() {
        // The second request's five tokens came in three pieces.
        let timing = |pieces: &[f64], done, output_tokens, text: String| Timing {
            pieces: pieces.to_vec(),
            done,
            output_tokens,
            text,
            ..Timing::default()
        };
        let timings = [
            timing(&[1.0], 1.0, 1, "a".into()),
            timing(&[2.0, 3.0, 6.0], 6.0, 5, "b".repeat(REPEAT_BYTES + 3)),
        ];
        let summary = Summary::new("test".into(), &timings, 6.0);
        let ms = |mean, median, p99| Some(Spread { mean, median, p90: p99, p99 });
        assert_eq!(summary.ttft_ms, ms(1500.0, 1500.0, 2000.0));
        assert_eq!(summary.tpot_ms, ms(1000.0, 1000.0, 1000.0));
        assert_eq!(summary.itl_ms, ms(2000.0, 2000.0, 3000.0));
        assert_eq!(summary.latency_ms, ms(3500.0, 3500.0, 6000.0));
        assert_eq!((summary.output_tokens_per_second, summary.repeated_share), (1.0, 0.75));
        let many = Spread { mean: 100_500.0, median: 100_500.0, p90: 180_000.0, p99: 198_000.0 };
        assert_eq!(spread((1..=200).map(f64::from)), Some(many));
    }
}
