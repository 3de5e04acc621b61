//! Tests that the checks report faulty servers and accept correct ones.

use std::pin::Pin;
use std::time::{Duration, Instant};

use super::event_loop::{Connections, Timeouts, start_without_syscall};
use super::loop_peers::{NoTimer, TimestampQueue};
use super::tasks::{Connection, TimerKind};
use super::{ServerCost, handlers, measure};
use crate::case::{Case, Faults};
use crate::contenders::server_trait::{Server, ServerConfig, ServerSpec};
use crate::task_server;

fn measure_faults(start: fn(ServerConfig) -> Box<dyn Server>) -> Faults {
    let starts = [start_without_syscall::<NoTimer>, start_without_syscall::<NoTimer>, start];
    let specs = starts.map(|start| ServerSpec { start, expected_message_cost: Duration::ZERO });
    measure(&Case::new_small(), &specs)[2].faults
}

/// Closes the first connection after every batch in which it had a message.
struct ClosesEarly(bool);

impl Timeouts for ClosesEarly {
    type Handle = ();

    fn new(_config: ServerConfig) -> Self {
        Self(false)
    }

    fn open(&mut self, id: u64, _now: Instant) {
        self.0 |= id == 0;
    }

    fn touch(&mut self, _id: u64, _handle: Pin<&mut ()>, _now: Instant) -> bool {
        true
    }

    fn poll(&mut self, _now: Instant, connections: &mut Connections<()>) {
        if std::mem::take(&mut self.0) {
            connections.close(0);
        }
    }
}

#[test]
fn measure_reports_no_faults_for_correct_servers() {
    assert_eq!(measure_faults(start_without_syscall::<TimestampQueue>), Faults::default());
    assert_eq!(
        measure_faults(task_server!(TimerKind::Other, handlers::run_tokio_reset)),
        Faults::default()
    );
}

#[test]
fn measure_detects_early_and_missing_timeouts() {
    let faults = measure_faults(start_without_syscall::<ClosesEarly>);
    assert!(faults.early > 0);
    assert!(faults.lost > 0);
}

#[test]
fn measure_detects_task_that_stops_reading() {
    async fn never_read(_connection: &mut Connection) {
        std::future::pending().await
    }
    assert!(
        measure_faults(task_server!(TimerKind::Other, never_read)).lost
            >= u64::from(Case::new_small().timers)
    );
}

#[test]
fn estimate_noise_covers_bias_and_variance() {
    let cost = |nanos: [u64; 4]| ServerCost {
        slices: nanos.map(|nanos| (Duration::from_nanos(nanos), 1)).into(),
        wall: Duration::ZERO,
    };
    assert_eq!(cost([100; 4]).estimate_noise(&cost([107; 4])), 7.0);
    assert_eq!(cost([100; 4]).estimate_noise(&cost([90, 110, 90, 110])), 10.0);
}
