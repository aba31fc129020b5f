//! Metrics for Prometheus. A label's value is a name or a fixed word, as nothing here escapes one.

use std::time::Duration;

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use tcx_pki::{Result, refusal};

pub type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub struct Counters(Family<Labels, Counter>);

impl Counters {
    pub fn count(&self, labels: Labels) {
        self.0.get_or_create(&labels).inc();
    }
}

/// From 5 ms to 82 s.
pub struct Timings(Family<Labels, Histogram>);

impl Default for Timings {
    fn default() -> Self {
        Self(Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.005, 2.0, 15))))
    }
}

impl Timings {
    pub fn observe(&self, labels: Labels, time: Duration) {
        self.0.get_or_create(&labels).observe(time.as_secs_f64());
    }
}

/// `ok`, or the refusal's code.
pub fn outcome<T>(result: &Result<T>) -> (&'static str, String) {
    ("outcome", result.as_ref().map_or_else(|refusal| refusal.code.to_string(), |_| "ok".into()))
}

/// The answer to one scrape.
pub struct Page(Registry);

impl Page {
    pub fn new(prefix: &str) -> Self {
        Self(Registry::with_prefix(prefix))
    }

    pub fn counters(&mut self, name: &str, help: &str, counters: &Counters) {
        self.0.register(name, help, counters.0.clone());
    }

    pub fn timings(&mut self, name: &str, help: &str, timings: &Timings) {
        self.0.register(name, help, timings.0.clone());
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, gauge(value));
    }

    pub fn gauges(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).set(gauge(value).get());
        }
        self.0.register(name, help, family);
    }

    pub fn text(&self) -> Result<String> {
        let mut text = String::new();
        encode(&mut text, &self.0).map_err(|e| refusal!(Internal, "cannot write the metrics: {e}"))?;
        Ok(text)
    }
}

fn gauge(value: u64) -> Gauge {
    let gauge = Gauge::default();
    gauge.set(value.try_into().unwrap_or(i64::MAX));
    gauge
}
