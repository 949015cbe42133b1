//! `/metrics`: the proxy's own metrics, and the engine's when it runs in this process.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::choice::End;
use super::generator::Generator;
use crate::engine;
use crate::metrics::{ENGINE_METRICS, EngineMetric, Value};
use crate::text::Cut;

pub struct Metrics {
    registry: Registry,
    responses: Family<[(&'static str, String); 2], Counter>,
    choices: Family<[(&'static str, &'static str); 1], Counter>,
    first_token: Histogram,
}

impl Metrics {
    pub fn new(generator: Arc<dyn Generator>) -> Self {
        let (responses, choices) = (Family::default(), Family::default());
        let first_token = Histogram::new(engine::Histogram::BOUNDS);
        let mut registry = Registry::default();
        registry.register("wingbeat_proxy_responses", "HTTP responses", responses.clone());
        registry.register("wingbeat_proxy_choices", "Choices that have ended", choices.clone());
        registry.register(
            "wingbeat_proxy_time_to_first_token_seconds",
            "From a request's arrival to its first token, tokenising included",
            first_token.clone(),
        );
        registry.register_collector(Box::new(EngineCollector(generator)));
        Self { registry, responses, choices, first_token }
    }

    pub fn answered(&self, route: &str, status: StatusCode) {
        log::debug!("{route}: {status}");
        let labels = [("route", route.into()), ("status", status.as_str().into())];
        self.responses.get_or_create(&labels).inc();
    }

    pub fn first_token(&self, time: Duration) {
        self.first_token.observe(time.as_secs_f64());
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

    pub fn text(&self) -> String {
        let mut out = String::new();
        text::encode(&mut out, &self.registry).expect("a string can be written to");
        out
    }
}

struct EngineCollector(Arc<dyn Generator>);

impl fmt::Debug for EngineCollector {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("EngineCollector")
    }
}

impl Collector for EngineCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Some(stats) = self.0.stats() else { return Ok(()) };
        for EngineMetric { name, help, value } in ENGINE_METRICS {
            let kind = match value {
                Value::Gauge(_) => MetricType::Gauge,
                Value::Counter(_) | Value::ByReason(_) => MetricType::Counter,
                Value::Seconds(_) => MetricType::Histogram,
            };
            let mut metric = encoder.encode_descriptor(name, help, None, kind)?;
            match value {
                Value::Gauge(read) => metric.encode_gauge(&(read(&stats) as i64))?,
                Value::Counter(read) => {
                    metric.encode_counter::<NoLabelSet, _, u64>(&read(&stats), None)?;
                }
                Value::ByReason(read) => {
                    for (reason, count) in read(&stats).by_reason() {
                        let labels = [("reason", reason)];
                        let mut series = metric.encode_family(&labels)?;
                        series.encode_counter::<NoLabelSet, _, u64>(&count, None)?;
                    }
                }
                Value::Seconds(read) => {
                    let histogram = read(&stats);
                    // The library writes the largest number as `+Inf`.
                    let buckets: Vec<_> =
                        histogram.buckets().map(|(bound, n)| (bound.min(f64::MAX), n)).collect();
                    let (sum, count) = (histogram.sum(), histogram.count());
                    metric.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
                }
            }
        }
        Ok(())
    }
}
