//! The counts that Prometheus reads. No label holds a client's words.

use std::time::Duration;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Labels = Vec<(&'static str, String)>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

pub struct Metrics {
    registry: Registry,
    requests: Family<Labels, Counter>,
    request_seconds: Histograms,
    pub in_flight: Gauge,
    pub held_bytes: Gauge,
    pub dropped_connections: Counter,
    pub pages: Counter,
    loads: Family<Labels, Counter>,
    queued: Family<Labels, Gauge>,
    abandoned: Family<Labels, Counter>,
    queue_seconds: Histograms,
    run_seconds: Histograms,
    run_requests: Histograms,
}

/// One model's, which its versions share.
pub struct ModelMetrics {
    pub queued: Gauge,
    pub abandoned: Counter,
    pub queue_seconds: Histogram,
    pub run_seconds: Histogram,
    pub run_requests: Histogram,
}

fn seconds() -> Histograms {
    Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.00025, 2.0, 17)))
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("scull");
        macro_rules! registered {
            ($($name:ident = $metric:expr, $help:literal;)*) => {{
                $(let $name = $metric;
                registry.register(stringify!($name), $help, Clone::clone(&$name));)*
                Self { registry, $($name),* }
            }};
        }
        let counts = Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(1.0, 2.0, 9)));
        registered! {
            requests = Family::<Labels, Counter>::default(), "Requests answered, by route and status";
            request_seconds = seconds(), "From a request's headers to its answer";
            in_flight = <Gauge>::default(), "Requests that are not yet answered";
            held_bytes = <Gauge>::default(), "Bytes of the requests and answers that are held";
            dropped_connections = <Counter>::default(), "Connections closed for being over the limit";
            pages = <Counter>::default(), "Pages that OCR has read";
            loads = Family::<Labels, Counter>::default(), "Loads of a model, by outcome";
            queued = Family::<Labels, Gauge>::default(), "Requests that wait for a model";
            abandoned = Family::<Labels, Counter>::default(), "Requests dropped because their client had gone";
            queue_seconds = seconds(), "A request's wait for its model";
            run_seconds = seconds(), "One run of a model";
            run_requests = counts, "Requests joined in one run";
        }
    }

    pub fn answered(&self, route: &str, status: String, time: Duration) {
        let mut labels = vec![("route", route.to_owned())];
        self.request_seconds.get_or_create(&labels).observe(time.as_secs_f64());
        labels.push(("status", status));
        self.requests.get_or_create(&labels).inc();
    }

    pub fn loaded(&self, model: &str, is_loaded: bool) {
        let outcome = if is_loaded { "loaded" } else { "failed" };
        self.loads.get_or_create(&vec![("model", model.into()), ("outcome", outcome.into())]).inc();
    }

    pub fn of_model(&self, model: &str) -> ModelMetrics {
        let labels = &vec![("model", model.to_owned())];
        ModelMetrics {
            queued: self.queued.get_or_create_owned(labels),
            abandoned: self.abandoned.get_or_create_owned(labels),
            queue_seconds: self.queue_seconds.get_or_create_owned(labels),
            run_seconds: self.run_seconds.get_or_create_owned(labels),
            run_requests: self.run_requests.get_or_create_owned(labels),
        }
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}
