//! Serves the timer engine's statistics at `/metrics`, for Prometheus.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet, text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use shardwheel::time::Handle;
use shardwheel::{Lateness, ShardStats};
use tokio::net::TcpListener;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves the statistics of the runtime on which it runs.
pub async fn serve(listener: TcpListener) -> io::Result<()> {
    let mut registry = Registry::with_prefix("shardwheel");
    registry.register_collector(Box::new(EngineCollector(Handle::default())));
    let registry = Arc::new(registry);
    let scrape = async move || {
        let mut body = String::new();
        match text::encode(&mut body, &registry) {
            Ok(()) => Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], body)),
            Err(fmt::Error) => Err(StatusCode::INTERNAL_SERVER_ERROR),
        }
    };
    axum::serve(listener, Router::new().route("/metrics", get(scrape))).await
}

/// Reads `Stats` on each scrape, so there is no cost between scrapes. It works for any engine's
/// `Stats`: only `Heartbeats` counts pings and deaths, and only `Scheduler` counts jobs.
#[derive(Debug)]
struct EngineCollector(Handle);

impl Collector for EngineCollector {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut out = FamilyEncoder { encoder, shards: self.0.stats().shards };
        out.encode_gauge("pending", "Pending timers", |s| s.pending as f64)?;
        out.encode_gauge("memory_bytes", "Memory held for timers", |s| s.bytes as f64)?;
        out.encode_gauge("overdue_seconds", "Age of the oldest due timer", |s| {
            s.overdue.as_secs_f64()
        })?;
        out.encode_counter("fired", "Timers delivered", |s| s.fired)?;
        out.encode_counter("pings", "Heartbeat pings delivered", |s| s.pings)?;
        out.encode_counter("deaths", "Heartbeat deaths delivered", |s| s.deaths)?;
        out.encode_counter("dropped_jobs", "Jobs that an executor dropped", |s| s.dropped_jobs)?;
        out.encode_counter("refusals", "Timers refused", |s| s.refusals)?;
        out.encode_counter("panics", "Panics caught", |s| s.panics)?;
        out.encode_counter("wakeups", "Times that the shard was woken", |s| s.wakeups)?;
        out.encode_counter("stalls", "Times that timeouts were deferred", |s| s.stalls)?;
        out.encode_family("held_seconds", "Time for which timeouts were deferred", |s| {
            ConstCounter::new(s.held.as_secs_f64())
        })?;
        out.encode_family("lateness_seconds", "Lateness of deliveries", |s| {
            Histogram(s.lateness.clone())
        })
    }
}

/// Encodes the buckets of a `Lateness` as a Prometheus histogram.
struct Histogram(Lateness);

impl EncodeMetric for Histogram {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let in_seconds = |(bound, count): (Duration, u64)| {
            (if bound == Duration::MAX { f64::INFINITY } else { bound.as_secs_f64() }, count)
        };
        let buckets: Vec<_> = self.0.buckets().map(in_seconds).collect();
        let (sum, count) = (self.0.sum().as_secs_f64(), self.0.count());
        encoder.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

/// Encodes metric families that have one sample per shard.
struct FamilyEncoder<'a> {
    encoder: DescriptorEncoder<'a>,
    shards: Vec<ShardStats>,
}

impl FamilyEncoder<'_> {
    fn encode_gauge(
        &mut self,
        name: &str,
        help: &str,
        read: fn(&ShardStats) -> f64,
    ) -> fmt::Result {
        self.encode_family(name, help, |shard| ConstGauge::new(read(shard)))
    }

    fn encode_counter(
        &mut self,
        name: &str,
        help: &str,
        read: fn(&ShardStats) -> u64,
    ) -> fmt::Result {
        self.encode_family(name, help, |shard| ConstCounter::new(read(shard)))
    }

    fn encode_family<M: EncodeMetric>(
        &mut self,
        name: &str,
        help: &str,
        read: impl Fn(&ShardStats) -> M,
    ) -> fmt::Result {
        let Some(first) = self.shards.first() else { return Ok(()) };
        let mut family =
            self.encoder.encode_descriptor(name, help, None, read(first).metric_type())?;
        self.shards.iter().try_for_each(|shard| {
            read(shard).encode(family.encode_family(&[("shard", shard.shard.index())])?)
        })
    }
}
