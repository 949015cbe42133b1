//! `/metrics`: the proxy's own metrics, and the engine's when it runs in this process.

use std::fmt;
use std::sync::Arc;

use axum::http::StatusCode;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use wingbeat_engine::Stats;
use wingbeat_engine::metrics::{EDITOR_LABELS, ENGINE_METRICS, EngineMetric, Value};
use wingbeat_text::Cut;

use crate::backend::Generator;
use crate::completion::choice::{End, Usage};
use crate::completion::completer::Completer;
use crate::completion::precompute::Precomputer;

/// A counter for each value of one label.
type Counters<T> = Family<[(&'static str, T); 1], Counter>;

pub struct Metrics {
    /// Everything but the users' counts.
    registry: Registry,
    responses: Family<[(&'static str, String); 2], Counter>,
    choices: Counters<&'static str>,
    suggestions: Counters<&'static str>,
    users: UserCounts,
    first_token: Histograms,
    whole: Histograms,
}

/// A histogram for each model, and for editors' and other requests.
type Histograms = Family<[(&'static str, String); 2], Histogram, fn() -> Histogram>;

/// The series that one request's times go into.
pub struct Latencies {
    pub first_token: Histogram,
    pub whole: Histogram,
}

impl Metrics {
    pub fn new(models: &[Completer]) -> Self {
        let (responses, choices) = (Family::default(), Family::default());
        let histograms = || {
            Histograms::new_with_constructor(|| Histogram::new(wingbeat_engine::Histogram::BOUNDS))
        };
        let (first_token, whole) = (histograms(), histograms());
        let mut registry = Registry::default();
        registry.register("wingbeat_proxy_responses", "HTTP responses", responses.clone());
        registry.register("wingbeat_proxy_choices", "Choices that have ended", choices.clone());
        registry.register(
            "wingbeat_proxy_time_to_first_token_seconds",
            "From a request's arrival to its first token, tokenising included",
            first_token.clone(),
        );
        registry.register(
            "wingbeat_proxy_request_duration_seconds",
            "From a request's arrival to its last token, if it got that far",
            whole.clone(),
        );
        let suggestions = Family::default();
        let help = "Suggestions that Tabby's plugins have shown, or seen accepted or dismissed";
        registry.register("wingbeat_proxy_suggestions", help, suggestions.clone());
        let users = UserCounts::default();
        let engines = models.iter().map(|model| (model.name.clone(), model.generator.clone()));
        registry.register_collector(Box::new(EngineCollector(engines.collect())));
        let precomputers = models.iter().map(|model| model.precomputer.clone());
        registry.register_collector(Box::new(PrecomputeCollector(precomputers.collect())));
        let metrics = Self { registry, responses, choices, suggestions, users, first_token, whole };
        // The series start at zero, or Prometheus would miss their first requests.
        for model in models {
            _ = [false, true].map(|is_editors| metrics.latencies(&model.name, is_editors));
        }
        metrics
    }

    pub fn count_suggestion_event(&self, event: &'static str) {
        self.suggestions.get_or_create(&[("event", event)]).inc();
    }

    pub fn count_usage(&self, name: &str, usage: Usage) {
        self.users.add(name, [1, usage.prompt as u64, usage.completion as u64]);
    }

    pub fn count_response(&self, route: &str, status: StatusCode) {
        log::debug!("{route}: {status}");
        let labels = [("route", route.into()), ("status", status.as_str().into())];
        self.responses.get_or_create(&labels).inc();
    }

    pub fn latencies(&self, model: &str, is_editors: bool) -> Latencies {
        let labels = [("model", escape(model)), ("editor", is_editors.to_string())];
        let [first_token, whole] =
            [&self.first_token, &self.whole].map(|all| all.get_or_create(&labels).clone());
        Latencies { first_token, whole }
    }

    pub fn choice_ended(&self, end: &End) {
        let reason = match end {
            End::Token(_) => "end_token",
            End::Cut(Cut::Stop(_)) => "stop_string",
            End::Cut(Cut::BlockEnd) => "block_end",
            End::Cut(Cut::Unfit) => "unfit",
            End::Length => "length",
        };
        self.choices.get_or_create(&[("reason", reason)]).inc();
    }

    pub fn all(&self) -> String {
        encode(&[&self.registry, &self.users.registry])
    }

    pub fn totals(&self) -> String {
        encode(&[&self.registry])
    }

    pub fn of_user(&self, name: &str) -> String {
        let own = UserCounts::default();
        own.add(name, self.users.of(name));
        encode(&[&own.registry])
    }
}

/// The library does not escape labels, and a model may be named after any folder.
fn escape(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

fn encode(registries: &[&Registry]) -> String {
    let mut out = String::new();
    let encoded = registries.iter().try_for_each(|each| text::encode_registry(&mut out, each));
    encoded.and_then(|()| text::encode_eof(&mut out)).expect("a string can be written to");
    out
}

/// The requests, prompt tokens and new tokens of each user.
struct UserCounts {
    registry: Registry,
    counters: [Counters<String>; 3],
}

impl Default for UserCounts {
    fn default() -> Self {
        let mut registry = Registry::default();
        let counters = [
            ("requests", "Each user's requests that have generated"),
            ("prompt_tokens", "Each user's prompt tokens, computed or cached"),
            ("generated_tokens", "Each user's new tokens"),
        ]
        .map(|(name, help)| {
            let counters = Family::default();
            registry.register(format!("wingbeat_proxy_user_{name}"), help, counters.clone());
            counters
        });
        Self { registry, counters }
    }
}

impl UserCounts {
    /// The library does not escape a label, but a name holds nothing that would need it.
    fn add(&self, name: &str, counts: [u64; 3]) {
        for (counters, count) in self.counters.iter().zip(counts) {
            counters.get_or_create(&[("user", name.into())]).inc_by(count);
        }
    }

    fn of(&self, name: &str) -> [u64; 3] {
        let labels = [("user", name.into())];
        self.counters.each_ref().map(|counters| counters.get(&labels).map_or(0, |it| it.get()))
    }
}

struct PrecomputeCollector(Vec<Arc<Precomputer>>);

impl fmt::Debug for PrecomputeCollector {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("PrecomputeCollector")
    }
}

impl Collector for PrecomputeCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let help = "Editors whose likely next prompt is yet to be computed ahead";
        let pending: usize = self.0.iter().map(|each| each.pending()).sum();
        encoder
            .encode_descriptor("wingbeat_proxy_precomputing", help, None, MetricType::Gauge)?
            .encode_gauge(&(pending as i64))
    }
}

/// Each model's name and generator.
struct EngineCollector(Vec<(Arc<str>, Arc<dyn Generator>)>);

impl fmt::Debug for EngineCollector {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("EngineCollector")
    }
}

impl Collector for EngineCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let engines =
            self.0.iter().filter_map(|(name, generator)| Some((name, generator.stats()?)));
        let engines = Vec::from_iter(engines);
        for EngineMetric { name, help, value } in
            ENGINE_METRICS.iter().filter(|_| !engines.is_empty())
        {
            let kind = match value {
                Value::Gauge(_) => MetricType::Gauge,
                Value::Counter(_) | Value::ByReason(_) => MetricType::Counter,
                Value::Seconds(_) => MetricType::Histogram,
            };
            let mut metric = encoder.encode_descriptor(name, help, None, kind)?;
            for (model, stats) in &engines {
                let model = ("model", &*escape(model));
                let labels = Vec::from_iter((self.0.len() > 1).then_some(model));
                match value {
                    Value::ByReason(read) => {
                        for (reason, count) in read(stats).by_reason() {
                            let labels = [&labels[..], &[("reason", reason)]].concat();
                            let mut series = metric.encode_family(&labels)?;
                            series.encode_counter::<NoLabelSet, _, u64>(&count, None)?;
                        }
                    }
                    Value::Seconds(read) => {
                        for (editor, histogram) in EDITOR_LABELS.into_iter().zip(read(stats)) {
                            let labels = [model, ("editor", editor)];
                            encode_histogram(histogram, &mut metric.encode_family(&labels)?)?;
                        }
                    }
                    _ if labels.is_empty() => encode_series(*value, stats, &mut metric)?,
                    _ => encode_series(*value, stats, &mut metric.encode_family(&labels)?)?,
                }
            }
        }
        Ok(())
    }
}

fn encode_series(value: Value, stats: &Stats, series: &mut MetricEncoder) -> fmt::Result {
    match value {
        Value::Gauge(read) => series.encode_gauge(&(read(stats) as i64)),
        Value::Counter(read) => series.encode_counter::<NoLabelSet, _, u64>(&read(stats), None),
        Value::ByReason(_) | Value::Seconds(_) => unreachable!("these have several series"),
    }
}

fn encode_histogram(
    histogram: &wingbeat_engine::Histogram,
    series: &mut MetricEncoder,
) -> fmt::Result {
    // The library writes the largest number as `+Inf`.
    let buckets: Vec<_> = histogram.buckets().map(|(bound, n)| (bound.min(f64::MAX), n)).collect();
    series.encode_histogram::<NoLabelSet>(histogram.sum(), histogram.count(), &buckets, None)
}
