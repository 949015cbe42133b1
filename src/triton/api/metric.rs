//! Series on Triton's metrics port.

use std::ptr::null_mut;

use anyhow::{Result, ensure};

use super::{c_string, check};
use crate::triton::sys;
use crate::triton::sys::TRITON;

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum MetricKind {
    Counter = sys::TRITONSERVER_METRIC_KIND_COUNTER,
    Gauge = sys::TRITONSERVER_METRIC_KIND_GAUGE,
    Histogram = sys::TRITONSERVER_METRIC_KIND_HISTOGRAM,
}

/// A family holds all the series of one name. Triton cannot withdraw one, so it is never deleted.
pub struct Family(*mut sys::TRITONSERVER_MetricFamily);

// SAFETY: Triton locks a family to add or remove a series.
unsafe impl Send for Family {}
// SAFETY: the same lock guards every call that takes a shared family.
unsafe impl Sync for Family {}

impl Family {
    pub fn new(kind: MetricKind, name: &str, help: &str) -> Result<Self> {
        let supported = match kind {
            MetricKind::Histogram => TRITON.TRITONSERVER_MetricObserve.is_ok(),
            _ => TRITON.TRITONSERVER_MetricFamilyNew.is_ok(),
        };
        ensure!(supported, "this release of Triton has no metrics of its kind");
        let (name, help, mut family) = (c_string(name), c_string(help), null_mut());
        let (kind, name, help) = (kind as u32, name.as_ptr(), help.as_ptr());
        // SAFETY: Triton copies both strings.
        unsafe { check(TRITON.TRITONSERVER_MetricFamilyNew(&mut family, kind, name, help))? };
        Ok(Self(family))
    }

    /// Adds a series to a counter or a gauge.
    pub fn series(&self, labels: &[(&str, &str)]) -> Result<Metric> {
        let (mut labels, mut raw) = (Labels::new(labels), null_mut());
        let (list, count) = labels.as_list();
        // SAFETY: the family is live, and Triton copies the labels.
        unsafe { check(TRITON.TRITONSERVER_MetricNew(&mut raw, self.0, list, count))? };
        Ok(Metric(raw))
    }

    /// Adds a series to a histogram.
    pub fn buckets(&self, labels: &[(&str, &str)], bounds: &[f64]) -> Result<Metric> {
        let (mut labels, mut raw, mut arguments) = (Labels::new(labels), null_mut(), null_mut());
        let (list, count) = labels.as_list();
        let (start, length) = (bounds.as_ptr(), bounds.len() as u64);
        // SAFETY: the family is live. Triton copies the bounds, the labels and the arguments, which
        // are deleted once.
        unsafe {
            check(TRITON.TRITONSERVER_MetricArgsNew(&mut arguments))?;
            let bounded = TRITON.TRITONSERVER_MetricArgsSetHistogram(arguments, start, length);
            let made = check(bounded).and_then(|()| {
                check(
                    TRITON.TRITONSERVER_MetricNewWithArgs(&mut raw, self.0, list, count, arguments),
                )
            });
            let _ = check(TRITON.TRITONSERVER_MetricArgsDelete(arguments));
            made.map(|()| Metric(raw))
        }
    }
}

struct Labels(Vec<*mut sys::TRITONSERVER_Parameter>);

impl Labels {
    fn new(labels: &[(&str, &str)]) -> Self {
        let parameter = |&(name, value): &(&str, &str)| {
            let (name, value) = (c_string(name), c_string(value));
            let kind = sys::TRITONSERVER_PARAMETER_STRING;
            // SAFETY: Triton copies both strings.
            unsafe { TRITON.TRITONSERVER_ParameterNew(name.as_ptr(), kind, value.as_ptr().cast()) }
        };
        Self(labels.iter().map(parameter).collect())
    }

    fn as_list(&mut self) -> (*mut *const sys::TRITONSERVER_Parameter, u64) {
        (self.0.as_mut_ptr().cast(), self.0.len() as u64)
    }
}

impl Drop for Labels {
    fn drop(&mut self) {
        for &label in &self.0 {
            // SAFETY: this is the only owner.
            unsafe { TRITON.TRITONSERVER_ParameterDelete(label) }
        }
    }
}

/// Dropping a series takes it off the metrics port.
pub struct Metric(*mut sys::TRITONSERVER_Metric);

impl Metric {
    /// Only a gauge may fall.
    pub fn add(&self, change: f64) -> Result<()> {
        // SAFETY: the metric is live.
        unsafe { check(TRITON.TRITONSERVER_MetricIncrement(self.0, change)) }
    }

    pub fn observe(&self, value: f64) -> Result<()> {
        // SAFETY: the metric is live.
        unsafe { check(TRITON.TRITONSERVER_MetricObserve(self.0, value)) }
    }
}

impl Drop for Metric {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and a family is never deleted.
        let _ = unsafe { check(TRITON.TRITONSERVER_MetricDelete(self.0)) };
    }
}
