//! `IdleStream`, on a manual clock. `stalls.rs` has it on real sockets.

use std::io::{self, ErrorKind, IoSlice};
use std::time::Duration;

use shardwheel::ManualClock;
use shardwheel::time::Engine;
use shardwheel::tokio::IdleStream;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter, DuplexStream, duplex};

use crate::support::{YEAR, ms, secs};
use crate::{poll_without_waiting, spawn_manual};

/// An `IdleStream` with a one-byte buffer in each direction, and its peer.
struct Fixture {
    stream: IdleStream<DuplexStream>,
    peer: DuplexStream,
    clock: ManualClock,
    engine: Engine,
}

impl Fixture {
    fn new(wrap: impl FnOnce(DuplexStream) -> IdleStream<DuplexStream>) -> Self {
        let ((engine, clock), (ours, peer)) = (spawn_manual(), duplex(1));
        Self { stream: wrap(ours).on(engine.handle()), peer, clock, engine }
    }

    fn read_after(&mut self, wait: Duration) -> Outcome {
        self.clock.advance(wait);
        poll_outcome(self.stream.read_u8())
    }

    fn write_after(&mut self, wait: Duration) -> Outcome {
        self.clock.advance(wait);
        poll_outcome(self.stream.write_u8(7))
    }
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Done,
    Pending,
    Failed(ErrorKind),
}
use Outcome::{Done, Failed, Pending};
const TIMED_OUT: Outcome = Failed(ErrorKind::TimedOut);
const NO_DELAY: Duration = Duration::ZERO;

fn poll_outcome<T>(operation: impl Future<Output = io::Result<T>>) -> Outcome {
    match poll_without_waiting(operation) {
        Some(Ok(_)) => Done,
        Some(Err(error)) => Failed(error.kind()),
        None => Pending,
    }
}

#[test]
fn read_times_out_at_limit_even_when_restarted() {
    let mut fixture = Fixture::new(|stream| IdleStream::new(stream, secs(10)));
    assert_eq!(fixture.read_after(YEAR), Pending, "the limit must start at the first read");
    for _ in 0..2 {
        assert_eq!(fixture.read_after(NO_DELAY), Pending);
        assert_eq!(fixture.read_after(secs(10) - ms(1)), Pending);
        assert_eq!(fixture.read_after(ms(1)), TIMED_OUT);
    }
}

#[test]
fn read_returns_buffered_data_and_restarts_limit() {
    let mut fixture = Fixture::new(|stream| IdleStream::new(stream, secs(10)));
    assert_eq!(fixture.read_after(NO_DELAY), Pending);
    assert_eq!(poll_outcome(fixture.peer.write_u8(1)), Done);
    assert_eq!(fixture.read_after(secs(60)), Done);
    assert_eq!(fixture.read_after(NO_DELAY), Pending);
    assert_eq!(fixture.read_after(secs(9)), Pending);
}

#[test]
fn write_progress_restarts_limit() {
    let mut fixture = Fixture::new(|stream| IdleStream::new(stream, secs(10)));
    let mut writing = Box::pin(fixture.stream.write_all(&[7; 100]));
    for _ in 0..20 {
        assert_eq!(poll_outcome(&mut writing), Pending);
        fixture.clock.advance(secs(9));
        assert_eq!(poll_outcome(&mut writing), Pending);
        assert_eq!(poll_outcome(fixture.peer.read_u8()), Done);
    }
    assert_eq!(poll_outcome(&mut writing), Pending);
    fixture.clock.advance(secs(10));
    assert_eq!(poll_outcome(&mut writing), TIMED_OUT);
}

#[test]
fn write_restarts_read_limit_unless_limits_are_separate() {
    let shared = Fixture::new(|stream| IdleStream::new(stream, secs(10)));
    let separate = Fixture::new(|stream| IdleStream::with_limits(stream, secs(10), secs(10)));
    for (mut fixture, expected) in [(shared, Pending), (separate, TIMED_OUT)] {
        assert_eq!(fixture.read_after(NO_DELAY), Pending);
        fixture.clock.advance(secs(6));
        assert_eq!(poll_outcome(fixture.stream.write_vectored(&[IoSlice::new(b"x")])), Done);
        assert_eq!(fixture.read_after(secs(6)), expected);
    }
}

#[test]
fn write_times_out_despite_read_or_empty_flush() {
    let mut fixture = Fixture::new(|stream| IdleStream::new(stream, secs(10)));
    assert_eq!([fixture.write_after(NO_DELAY), fixture.write_after(NO_DELAY)], [Done, Pending]);
    assert_eq!(poll_outcome(fixture.peer.write_u8(1)), Done);
    assert_eq!(fixture.read_after(secs(6)), Done);
    assert_eq!(poll_outcome(fixture.stream.flush()), Done);
    assert_eq!(fixture.write_after(secs(4)), TIMED_OUT);
}

#[test]
fn flush_and_shutdown_use_write_limit() {
    let ((engine, clock), (ours, _peer)) = (spawn_manual(), duplex(1));
    let stream = IdleStream::with_limits(BufWriter::new(ours), Duration::MAX, secs(10));
    let mut stream = stream.on(engine.handle());
    assert_eq!(poll_outcome(stream.write_all(b"buffered")), Done);
    assert_eq!(poll_outcome(stream.flush()), Pending);
    clock.advance(secs(10));
    assert_eq!(poll_outcome(stream.flush()), TIMED_OUT);
    assert_eq!(poll_outcome(stream.shutdown()), Pending);
    clock.advance(secs(10));
    assert_eq!(poll_outcome(stream.shutdown()), TIMED_OUT);
}

#[test]
fn set_limit_applies_to_pending_operation() {
    let mut fixture = Fixture::new(|stream| IdleStream::new(stream, Duration::MAX));
    assert_eq!([fixture.write_after(NO_DELAY), fixture.write_after(NO_DELAY)], [Done, Pending]);
    assert_eq!([fixture.read_after(NO_DELAY), fixture.read_after(YEAR)], [Pending, Pending]);
    fixture.stream.set_read_limit(secs(1));
    fixture.stream.set_write_limit(secs(2));
    assert_eq!([fixture.read_after(ms(999)), fixture.read_after(ms(1))], [Pending, TIMED_OUT]);
    assert_eq!([fixture.write_after(ms(999)), fixture.write_after(ms(1))], [Pending, TIMED_OUT]);
}

#[test]
fn read_error_names_stopped_engine() {
    let mut fixture = Fixture::new(|stream| IdleStream::new(stream, secs(10)));
    fixture.engine.stop();
    let error = poll_without_waiting(fixture.stream.read_u8()).unwrap().unwrap_err();
    assert_eq!(error.to_string(), "the timer engine has stopped");
}
