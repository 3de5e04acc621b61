//! Tests the gateway over loopback sockets.

#[path = "../src/demo.rs"]
mod demo;
#[path = "../../../tests/support/http.rs"]
mod http;
#[path = "../src/load_generator.rs"]
mod load_generator;
#[path = "../src/metrics.rs"]
mod metrics;
#[path = "../src/server.rs"]
mod server;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use prometheus_parse::{Scrape, Value};

use crate::demo::{Gateway, run_clients};
use crate::http::{READ_TIMEOUT, http_get};
use crate::server::WELCOME;

fn scrape_metrics(gateway: &Gateway) -> Scrape {
    let response = http_get(gateway.metrics_address, "/metrics");
    let (_, body) = response.split_once("\r\n\r\n").unwrap();
    assert!(body.ends_with("# EOF\n"), "{response}");
    Scrape::parse(body.lines().map(|line| Ok(line.to_owned()))).unwrap()
}

/// Returns the sum of `metric` over all shards.
fn sum_metric(scrape: &Scrape, metric: &str) -> f64 {
    let samples: Vec<_> = scrape.samples.iter().filter(|sample| sample.metric == metric).collect();
    assert!(!samples.is_empty(), "{metric} is missing from {scrape:?}");
    assert!(samples.iter().all(|sample| sample.labels.get("shard").is_some()));
    let values = samples.iter().map(|sample| match &sample.value {
        Value::Counter(value) | Value::Gauge(value) | Value::Untyped(value) => *value,
        Value::Histogram(buckets) => {
            assert!(buckets.is_sorted_by_key(|bucket| bucket.count));
            buckets.iter().find(|bucket| bucket.less_than.is_infinite()).unwrap().count
        }
        Value::Summary(_) => panic!("{metric} is a summary"),
    });
    values.sum()
}

fn perform_handshake(gateway: &Gateway, id: u64, keep_alive_ms: u32) -> (TcpStream, Option<u8>) {
    let mut socket = TcpStream::connect(gateway.address).unwrap();
    socket.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
    socket.write_all(&[&id.to_be_bytes()[..], &keep_alive_ms.to_be_bytes()].concat()).unwrap();
    let mut reply = [0];
    let replied = socket.read(&mut reply).unwrap() > 0;
    (socket, replied.then_some(reply[0]))
}

#[test]
fn serve_closes_only_silent_and_replaced_connections_during_stalls() {
    let gateway = Gateway::start().unwrap();
    let mut report = run_clients(&gateway, 60, Duration::from_millis(400)).unwrap();
    assert_eq!((report.silent, report.reconnecting), (15, 15));
    report.check_counts(&gateway.stop().unwrap());
    assert_eq!(report.failures, [""; 0]);
}

#[test]
fn handshake_rejects_zero_keep_alive() {
    let gateway = Gateway::start().unwrap();
    assert_eq!(perform_handshake(&gateway, 1, 0).1, None);
    assert_eq!(perform_handshake(&gateway, 1, u32::MAX).1, Some(WELCOME));
}

#[test]
fn scrape_reports_timer_metrics() {
    let gateway = Gateway::start().unwrap();
    let _open_clients: Vec<_> =
        (0..20).map(|id| perform_handshake(&gateway, id, 3_600_000)).collect();
    let (mut silent, _) = perform_handshake(&gateway, 20, 10);
    silent.read_to_end(&mut Vec::new()).unwrap();

    let scrape = scrape_metrics(&gateway);
    assert!(sum_metric(&scrape, "shardwheel_pending") >= 20.0);
    assert!(sum_metric(&scrape, "shardwheel_fired_total") >= 1.0);
    assert!(sum_metric(&scrape, "shardwheel_memory_bytes") > 0.0);
    for metric in ["shardwheel_panics_total", "shardwheel_refusals_total"] {
        assert_eq!(sum_metric(&scrape, metric), 0.0);
    }
    for metric in ["shardwheel_overdue_seconds", "shardwheel_held_seconds_total"] {
        assert!(sum_metric(&scrape, metric) >= 0.0);
    }
    let deliveries = sum_metric(&scrape, "shardwheel_lateness_seconds_count");
    assert!(deliveries >= 1.0 && sum_metric(&scrape, "shardwheel_lateness_seconds_sum") > 0.0);
    assert_eq!(sum_metric(&scrape, "shardwheel_lateness_seconds"), deliveries, "the last bucket");
}
