//! `TimeoutLayer` on a manual clock. `tests/http` tests it in an axum server.

use std::convert::Infallible;
use std::future::pending;
use std::io;

use shardwheel::Reason;
use shardwheel::time::Elapsed;
use shardwheel::tokio::TimeoutLayer;
use tower::{Layer, ServiceExt, service_fn};

use crate::support::{ms, secs};
use crate::{poll_without_waiting, spawn_manual};

#[test]
fn call_fails_on_timeout_inner_error_or_stopped_engine() {
    let (engine, clock) = spawn_manual();
    let layer = TimeoutLayer::new(secs(1)).on(engine.handle());
    let pending_service = layer.layer(service_fn(|()| pending::<Result<(), Infallible>>()));

    let mut call = Box::pin(pending_service.clone().oneshot(()));
    assert!(poll_without_waiting(&mut call).is_none());
    clock.advance(ms(999));
    assert!(poll_without_waiting(&mut call).is_none());
    clock.advance(ms(1));
    assert!(poll_without_waiting(call).unwrap().unwrap_err().is::<Elapsed>());

    let failing_service =
        layer.layer(service_fn(async |()| Err::<(), _>(io::Error::other("refused"))));
    assert_eq!(
        poll_without_waiting(failing_service.oneshot(())).unwrap().unwrap_err().to_string(),
        "refused"
    );

    engine.stop();
    let error = poll_without_waiting(pending_service.oneshot(())).unwrap().unwrap_err();
    assert_eq!(error.downcast_ref(), Some(&Reason::Stopped));
}
