//! Copies an engine's metrics to Triton's metrics port. Triton does not say when it is scraped, so
//! a thread does this on a timer.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError};
use wingbeat_engine::metrics::{EDITOR_LABELS, ENGINE_METRICS, EngineMetric, Value};
use wingbeat_engine::{Engine, Finished, Histogram, Stats};
use wingbeat_model::identity::Fingerprint;

use super::api::{Family, Metric, MetricKind};
use super::owned_thread::OwnedThread;

const INTERVAL: Duration = Duration::from_millis(500);

/// The metrics that this Triton can show.
static FAMILIES: LazyLock<Vec<(Value, Family)>> = LazyLock::new(|| {
    let shown = |&EngineMetric { name, help, value }| {
        let (kind, suffix) = match value {
            Value::Gauge(_) => (MetricKind::Gauge, ""),
            Value::Counter(_) | Value::ByReason(_) => (MetricKind::Counter, "_total"),
            Value::Seconds(_) => (MetricKind::Histogram, ""),
        };
        Some((value, family(kind, &format!("{name}{suffix}"), help)?))
    };
    ENGINE_METRICS.iter().filter_map(shown).collect()
});

/// If this counter stops rising, the other metrics are stale.
static REFRESHES: LazyLock<Option<Family>> = LazyLock::new(|| {
    let help = "Times that the engine's metrics have been copied to this port";
    family(MetricKind::Counter, "wingbeat_metrics_refreshes_total", help)
});

static MODEL_INFO: LazyLock<Option<Family>> = LazyLock::new(|| {
    family(MetricKind::Gauge, "wingbeat_model_info", "The engines that hold these weights")
});

fn family(kind: MetricKind, name: &str, help: &str) -> Option<Family> {
    Family::new(kind, name, help).inspect_err(|error| log::warn!("no metric {name}: {error}")).ok()
}

/// Publishes under the label `model` until the result is dropped.
pub fn publish(
    engine: Arc<Engine>,
    model: String,
    fingerprint: Fingerprint,
) -> Result<OwnedThread<()>> {
    OwnedThread::start("wingbeat-metrics", move |stop| {
        if let Err(error) = keep_publishing(&engine, &model, fingerprint, &stop) {
            log::error!("cannot publish metrics: {error}");
        }
    })
}

fn keep_publishing(
    engine: &Engine,
    model: &str,
    fingerprint: Fingerprint,
    stop: &Receiver<()>,
) -> Result<()> {
    let series = FAMILIES.iter().map(|(value, family)| Series::new(*value, family, model));
    let series = series.collect::<Result<Vec<_>>>()?;
    let refreshes = REFRESHES.as_ref().map(|all| all.series(&[("model", model)])).transpose()?;
    let labels = [("model", model), ("fingerprint", &fingerprint.to_string())];
    let info = MODEL_INFO.as_ref().map(|all| all.series(&labels)).transpose()?;
    info.iter().try_for_each(|engines| engines.add(1.0))?;
    let mut published = Stats::default();
    loop {
        let stats = engine.stats();
        series.iter().try_for_each(|series| series.advance(&published, &stats))?;
        published = stats;
        refreshes.iter().try_for_each(|count| count.add(1.0))?;
        if stop.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout) {
            break;
        }
    }
    // Engines with the same label share one series. A reload starts the new engine before it stops
    // the old one, so the old engine must subtract its part of each gauge.
    let mut gauges = series.iter().filter(|series| matches!(series.value, Value::Gauge(_)));
    gauges.try_for_each(|series| series.advance(&published, &Stats::default()))?;
    info.iter().try_for_each(|engines| engines.add(-1.0))
}

/// The series that show one metric of one engine.
struct Series {
    value: Value,
    /// There is one series, unless the metric has one for each reason or each value of `editor`.
    metrics: Vec<Metric>,
}

impl Series {
    fn new(value: Value, family: &Family, model: &str) -> Result<Self> {
        let model = ("model", model);
        let metrics = match value {
            Value::Gauge(_) | Value::Counter(_) => vec![family.series(&[model])?],
            Value::ByReason(_) => (Finished::REASONS.into_iter())
                .map(|reason| family.series(&[model, ("reason", reason)]))
                .collect::<Result<_>>()?,
            Value::Seconds(_) => (EDITOR_LABELS.into_iter())
                .map(|editor| family.buckets(&[model, ("editor", editor)], &Histogram::BOUNDS))
                .collect::<Result<_>>()?,
        };
        Ok(Self { value, metrics })
    }

    fn advance(&self, from: &Stats, to: &Stats) -> Result<()> {
        let only = &self.metrics[0];
        match self.value {
            Value::Gauge(read) => only.add(read(to) as f64 - read(from) as f64),
            Value::Counter(read) => only.add((read(to) - read(from)) as f64),
            Value::ByReason(read) => (read(to).by_reason().zip(read(from).by_reason()))
                .zip(&self.metrics)
                .try_for_each(|(((_, to), (_, from)), metric)| metric.add((to - from) as f64)),
            Value::Seconds(read) => {
                for ((to, from), metric) in read(to).iter().zip(read(from)).zip(&self.metrics) {
                    for (seconds, times) in to.since(from) {
                        (0..times).try_for_each(|_| metric.observe(seconds))?;
                    }
                }
                Ok(())
            }
        }
    }
}
