//! Tests `OrderService` on real SQLite files.

#[path = "../src/commands.rs"]
mod commands;
mod crashes;
#[path = "../src/service.rs"]
mod service;
#[path = "../src/store.rs"]
mod store;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rusqlite::Connection;
use service::OrderService;
use shardwheel::{Builder, ManualClock, Scheduler, SchedulerEngine};
use store::Store;
use tempfile::TempDir;

const WINDOW: Duration = secs(60);
const HOUR: Duration = secs(3600);
const YEAR: Duration = secs(31_557_600);

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn create_database_path() -> (TempDir, PathBuf) {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("orders.db");
    (directory, path)
}

/// Opens a service whose `ManualClock` has the system time `UNIX_EPOCH + time`.
fn open_service_at(path: &Path, time: Duration) -> (ManualClock, SchedulerEngine, OrderService) {
    let clock = ManualClock::new();
    clock.set_system_time(UNIX_EPOCH + time);
    let engine = Scheduler::spawn(Builder::new().shards(1).clock(clock.clone())).unwrap();
    let service =
        OrderService::open(Store::open(path).unwrap(), engine.scheduler(), WINDOW).unwrap();
    (clock, engine, service)
}

fn query_pairs(path: &Path, sql: &str) -> Vec<(i64, i64)> {
    let db = Connection::open(path).unwrap();
    let mut query = db.prepare(sql).unwrap();
    query.query_map([], |row| row.try_into()).unwrap().map(Result::unwrap).collect()
}

fn read_cancellations(path: &Path) -> Vec<(i64, i64)> {
    query_pairs(path, "SELECT id, at FROM cancellations ORDER BY id")
}

#[test]
fn cancel_occurs_at_deadline_for_any_offset_from_loader_runs() {
    let (_directory, path) = create_database_path();
    let (clock, _engine, service) = open_service_at(&path, secs(0));
    clock.advance(secs(1));
    let delays = [1, 28, 29, 30, 59, 60, 61, 200];
    delays
        .into_iter()
        .for_each(|delay| assert!(service.place_order(delay, secs(delay as u64)).unwrap()));
    assert!(
        service.place_order(1000, secs(5)).unwrap()
            && service.place_order(1001, secs(100)).unwrap()
    );
    assert!(service.pay_order(1000).unwrap() && service.pay_order(1001).unwrap());
    assert!(!service.place_order(1000, secs(5)).unwrap() && !service.pay_order(1000).unwrap());
    assert_eq!(service.count_orders_and_timers().unwrap(), (8, 6));

    (0..220).for_each(|_| clock.advance(secs(1)));
    assert_eq!(read_cancellations(&path), delays.map(|delay| (delay, 1000 * (delay + 1))));
    assert!(!service.pay_order(1).unwrap() && !service.pay_order(12345).unwrap());
    assert_eq!(service.count_orders_and_timers().unwrap(), (0, 0));
}

#[test]
fn open_cancels_orders_that_expired_between_processes() {
    let (_directory, path) = create_database_path();
    let input = "\u{feff}place 1 1h\r\n\n  place 2 1year 10s\nplace 3 2h\npay 3\n";
    commands::serve_commands(&open_service_at(&path, secs(0)).2, input.as_bytes()).unwrap();

    let (clock, _engine, _service) = open_service_at(&path, YEAR);
    (0..20).for_each(|_| clock.advance(secs(1)));
    let year = YEAR.as_millis() as i64;
    assert_eq!(read_cancellations(&path), [(1, year), (2, year + 10_000)]);
}

#[test]
fn serve_commands_reports_invalid_line_and_changes_nothing() {
    let (_directory, path) = create_database_path();
    let (_clock, _engine, service) = open_service_at(&path, secs(0));
    let cases = [
        ("place one 1h", "integer"),
        ("place 1 10", "unit"),
        ("place 1 400000000years", "overflows"),
        ("refund 1", "unknown command"),
    ];
    for (line, expected_message) in cases {
        let error = commands::serve_commands(&service, format!("\n{line}").as_bytes())
            .unwrap_err()
            .to_string();
        assert!(error.starts_with("line 2") && error.contains(expected_message), "{error}");
    }
    assert_eq!(service.count_orders_and_timers().unwrap(), (0, 0));
}

#[test]
fn open_allocates_in_proportion_to_window_not_order_count() {
    let measure_peak_heap = |orders: u32| {
        let (_directory, path) = create_database_path();
        // One order a second.
        Store::open(&path)
            .unwrap()
            .insert_sample_orders(orders, 0, i64::from(orders) * 1000)
            .unwrap();
        let mut opened = None;
        let heap = allocation_counter::measure(|| opened = Some(open_service_at(&path, secs(0))));
        let (clock, engine, service) = opened.unwrap();
        assert_eq!(service.count_orders_and_timers().unwrap(), (orders.into(), 60));
        for _ in 0..10 {
            clock.advance(secs(10));
            // `len` includes the loader's repeating job.
            assert!((31..=61).contains(&engine.scheduler().len()));
        }
        heap.bytes_max
    };
    let (small_peak, large_peak) = (measure_peak_heap(500), measure_peak_heap(50_000));
    assert!(large_peak < 2 * small_peak, "peak heap grew from {small_peak} to {large_peak} bytes");
}

#[test]
fn open_cancels_overdue_orders_without_timers() {
    let (_directory, path) = create_database_path();
    Store::open(&path).unwrap().insert_sample_orders(2500, 0, 1000).unwrap();
    let (_clock, engine, service) = open_service_at(&path, HOUR);
    assert_eq!((service.count_orders_and_timers().unwrap(), engine.scheduler().len()), ((0, 0), 1));
    assert_eq!(read_cancellations(&path).len(), 2500);
}

#[test]
fn open_rejects_corrupt_or_foreign_database_without_modifying_it() {
    const PAGE_SIZE: usize = 4096;
    let (directory, path) = create_database_path();
    Store::open(&path).unwrap().insert_sample_orders(2000, 0, 2000).unwrap();
    let valid_bytes = fs::read(&path).unwrap();
    let corrupt_with = |mutate: fn(&mut Vec<u8>)| {
        let mut bytes = valid_bytes.clone();
        mutate(&mut bytes);
        bytes
    };
    let (_other_directory, other) = create_database_path();
    Connection::open(&other).unwrap().execute_batch("CREATE TABLE notes (text)").unwrap();
    let cases = [
        (b"id,due\n1,tomorrow\n".to_vec(), "not a database"),
        (corrupt_with(|bytes| bytes[..16].fill(0)), "not a database"),
        (corrupt_with(|bytes| bytes.truncate(bytes.len() - PAGE_SIZE)), "malformed"),
        (corrupt_with(|bytes| bytes[5 * PAGE_SIZE..6 * PAGE_SIZE].fill(0xFF)), "corrupt"),
        // The row remains well formed, but no longer matches the index.
        (
            corrupt_with(|bytes| {
                let last_state = bytes.windows(6).rposition(|word| word == b"unpaid").unwrap();
                bytes[last_state - 1] ^= 1;
            }),
            "corrupt",
        ),
        (fs::read(&other).unwrap(), "another application"),
    ];
    for (bytes, expected_message) in cases {
        fs::write(&path, &bytes).unwrap();
        let error = Store::open(&path).err().expect(expected_message).to_string();
        assert!(error.contains("orders.db") && error.contains(expected_message), "{error}");
        assert!(fs::read(&path).unwrap() == bytes, "{error}");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}
