//! Kills the service at random times, and compares its responses with the database's contents.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, UNIX_EPOCH};
use std::{env, thread};

use shardwheel::{Builder, Scheduler};

use crate::service::OrderService;
use crate::store::Store;
use crate::{
    HOUR, commands, create_database_path, open_service_at, query_pairs, read_cancellations,
};

/// The database path. It is set only in the child process, which runs this same test.
const DATABASE_ENV_VAR: &str = "DURABLE_ORDERS_DATABASE";
const ROUNDS: i64 = 25;
const ORDERS_PER_ROUND: i64 = 40;

#[test]
fn kill_preserves_orders_and_payments_and_cancels_each_unpaid_order_once() {
    if let Some(path) = env::var_os(DATABASE_ENV_VAR) {
        let engine = Scheduler::spawn(Builder::new().shards(1)).unwrap();
        let store = Store::open(path.as_ref()).unwrap();
        let service =
            OrderService::open(store, engine.scheduler(), Duration::from_millis(100)).unwrap();
        return commands::serve_commands(&service, io::stdin().lock()).unwrap();
    }
    let (_directory, path) = create_database_path();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut responses = Vec::new();
    for round in 0..ROUNDS {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args([thread::current().name().unwrap(), "--exact", "--nocapture", "--quiet"]);
        let child = child.env(DATABASE_ENV_VAR, &path).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = child.spawn().unwrap();
        let mut script = String::new();
        for id in round * ORDERS_PER_ROUND..(round + 1) * ORDERS_PER_ROUND {
            // Most payments race with their deadlines, and some are for orders from before a crash.
            let payment_timeout = [0, 2, 5, 20, 150, 600_000][rng.usize(..6)];
            script += &format!("place {id} {payment_timeout}ms\n");
            let id_offset = [0, 1, 3, ORDERS_PER_ROUND][rng.usize(..4)];
            script += &format!("pay {}\n", id - id_offset);
        }
        child.stdin.as_ref().unwrap().write_all(script.as_bytes()).unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        responses.extend(lines.by_ref().take(rng.usize(..2 * ORDERS_PER_ROUND as usize)));
        thread::sleep(Duration::from_micros(rng.u64(..3000)));
        assert!(child.try_wait().unwrap().is_none(), "the service exited before it was killed");
        // SIGKILL, on Unix.
        child.kill().unwrap();
        child.wait().unwrap();
        responses.extend(lines);
    }
    let cancellation_count = Store::open(&path).map(|_| read_cancellations(&path).len()).unwrap();
    drop(open_service_at(&path, UNIX_EPOCH.elapsed().unwrap() + HOUR));

    let ids_with_prefix = |prefix: &str| -> Vec<i64> {
        responses.iter().filter_map(|line| line.strip_prefix(prefix)?.parse().ok()).collect()
    };
    let query_orders_in_state = |state: &str| -> HashMap<i64, i64> {
        let sql = format!("SELECT id, due FROM orders WHERE state = '{state}'");
        query_pairs(&path, &sql).into_iter().collect()
    };
    let [unpaid, paid, cancelled] = ["unpaid", "paid", "cancelled"].map(query_orders_in_state);
    assert!(unpaid.is_empty(), "never cancelled: {unpaid:?}");
    for id in ids_with_prefix("placed ") {
        assert!(paid.contains_key(&id) || cancelled.contains_key(&id), "{id} was lost");
    }
    for id in ids_with_prefix("paid ") {
        assert!(paid.contains_key(&id), "the payment for {id} was lost");
    }
    let mut reported = HashSet::new();
    for id in ids_with_prefix("cancelled ") {
        assert!(
            cancelled.contains_key(&id) && reported.insert(id),
            "{id} was reported as cancelled twice, or is not cancelled"
        );
    }
    let mut unmatched = cancelled;
    for (id, cancelled_at) in read_cancellations(&path) {
        let deadline =
            unmatched.remove(&id).unwrap_or_else(|| panic!("{id} was paid, or cancelled twice"));
        assert!(cancelled_at >= deadline, "{id} was cancelled early");
    }
    assert!(unmatched.is_empty(), "no row in `cancellations` for: {unmatched:?}");
    assert!(
        ids_with_prefix("paid ").len() >= 10 && cancellation_count >= 50,
        "expected at least 10 payments and 50 cancellations"
    );
}
