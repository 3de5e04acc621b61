//! `TimeoutLayer` sets a deadline, which CPU load never defers.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use shardwheel::time::Elapsed;
use shardwheel::tokio::TimeoutLayer;
use tower::{Layer, ServiceExt, service_fn};

use crate::load::{build_runtime, lock_cpu, spin_in_slices};
use crate::support::{ms, secs};
use crate::{MAX_WAIT, assert_lateness};

/// Runs `call_count` concurrent calls on two workers. Each handler yields after every `slice`.
fn assert_calls_time_out(call_count: usize, slice: Duration, timeout: Duration) {
    let _cpu = lock_cpu();
    let runtime = build_runtime(2);
    let call_service = move || async move {
        let handler = service_fn(move |()| async move {
            spin_in_slices(slice).await;
            Ok::<_, Infallible>(())
        });
        let deadline = Instant::now() + timeout;
        let call = TimeoutLayer::new(timeout).layer(handler).oneshot(());
        let result = tokio::time::timeout(timeout + MAX_WAIT, call).await.ok();
        let is_elapsed = result.is_some_and(|result| result.unwrap_err().is::<Elapsed>());
        (is_elapsed.then(Instant::now), deadline)
    };
    let calls: Vec<_> = (0..call_count).map(|_| runtime.spawn(call_service())).collect();
    for call in calls {
        let (expired_at, deadline) = runtime.block_on(call).unwrap();
        assert_lateness(expired_at, deadline, secs(1));
    }
}

#[test]
fn call_times_out_while_handlers_saturate_every_worker() {
    assert_calls_time_out(16, ms(10), ms(500));
}

#[test]
fn call_times_out_while_its_handler_computes_in_long_slices() {
    assert_calls_time_out(1, ms(20), ms(100));
}
