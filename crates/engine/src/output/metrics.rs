//! The engine's metrics, under the same names on the proxy's `/metrics` and on Triton's port.

use crate::{Finished, Histogram, Stats};

pub struct EngineMetric {
    /// A counter's series has `_total` after this name.
    pub name: &'static str,
    pub help: &'static str,
    pub value: Value,
}

#[derive(Clone, Copy)]
pub enum Value {
    Gauge(fn(&Stats) -> usize),
    Counter(fn(&Stats) -> u64),
    /// A counter for each value of the label `reason`.
    ByReason(fn(&Stats) -> &Finished),
    /// A histogram for each value of the label `editor`.
    Seconds(fn(&Stats) -> &[Histogram; 2]),
}

pub const EDITOR_LABELS: [&str; 2] = ["false", "true"];

pub const ENGINE_METRICS: &[EngineMetric] = &[
    EngineMetric {
        name: "wingbeat_requests_running",
        help: "Requests that are being computed",
        value: Value::Gauge(|stats| stats.running),
    },
    EngineMetric {
        name: "wingbeat_requests_queued",
        help: "Requests that have not started, or were preempted",
        value: Value::Gauge(|stats| stats.queued),
    },
    EngineMetric {
        name: "wingbeat_requests_finished",
        help: "Requests that have ended, by reason",
        value: Value::ByReason(|stats| &stats.finished),
    },
    EngineMetric {
        name: "wingbeat_preemptions",
        help: "Times that a running request gave up its place in the KV cache",
        value: Value::Counter(|stats| stats.preemptions),
    },
    EngineMetric {
        name: "wingbeat_kv_cache_capacity_tokens",
        help: "The size of the KV cache",
        value: Value::Gauge(|stats| stats.pages * stats.page_tokens),
    },
    EngineMetric {
        name: "wingbeat_kv_cache_held_tokens",
        help: "The part of the KV cache that running requests hold",
        value: Value::Gauge(|stats| stats.pages_held * stats.page_tokens),
    },
    EngineMetric {
        name: "wingbeat_kv_cache_reusable_tokens",
        help: "The part of the KV cache that keeps prefixes for later requests",
        value: Value::Gauge(|stats| stats.pages_cached * stats.page_tokens),
    },
    EngineMetric {
        name: "wingbeat_prompt_tokens",
        help: "Prompt tokens, computed or cached",
        value: Value::Counter(|stats| stats.prompt_tokens),
    },
    EngineMetric {
        name: "wingbeat_cached_prompt_tokens",
        help: "Prompt tokens that came from the prefix cache",
        value: Value::Counter(|stats| stats.cached_tokens),
    },
    EngineMetric {
        name: "wingbeat_precomputed_tokens",
        help: "Prompt tokens that were computed ahead while the device was idle",
        value: Value::Counter(|stats| stats.precomputed_tokens),
    },
    EngineMetric {
        name: "wingbeat_generated_tokens",
        help: "New tokens",
        value: Value::Counter(|stats| stats.generated_tokens),
    },
    EngineMetric {
        name: "wingbeat_drafted_tokens",
        help: "Draft tokens proposed",
        value: Value::Counter(|stats| stats.drafted_tokens),
    },
    EngineMetric {
        name: "wingbeat_accepted_draft_tokens",
        help: "Draft tokens that were accepted",
        value: Value::Counter(|stats| stats.accepted_tokens),
    },
    EngineMetric {
        name: "wingbeat_steps",
        help: "Passes through the model",
        value: Value::Counter(|stats| stats.steps),
    },
    EngineMetric {
        name: "wingbeat_editor_steps",
        help: "Passes through the model while an editor was waiting",
        value: Value::Counter(|stats| stats.editor_steps),
    },
    EngineMetric {
        name: "wingbeat_queue_time_seconds",
        help: "From a request's arrival to its first step",
        value: Value::Seconds(|stats| &stats.queue_time),
    },
    EngineMetric {
        name: "wingbeat_time_to_first_token_seconds",
        help: "From a request's arrival to its first token",
        value: Value::Seconds(|stats| &stats.time_to_first_token),
    },
    EngineMetric {
        name: "wingbeat_inter_token_latency_seconds",
        help: "From one token of a request to the next",
        value: Value::Seconds(|stats| &stats.inter_token_latency),
    },
];
